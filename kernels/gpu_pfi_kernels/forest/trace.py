"""A row's step functions, from one visit to each tree.

At each node on the row's path, the side not taken holds some bins of that node's column. A descent
from there, which follows the row except on that column, finds the leaf for each stretch of those
bins. The changes go into a table of differences, whose running sum is the step function; a variant
is then one look-up. The work is about depth² / 2 for a tree, however large it is.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.forest.trees import COLUMN, LOW, RIGHT, SPAN, Trees, goes_right, read_node
from gpu_pfi_kernels.kernel import Array, Team, host_function, kernel, portable, wide

MOST_LANES = 384


class Tables(NamedTuple):
    """All int32 but `stretches`. A table has a slot for each bin of its column, and one more."""

    stretches: Array
    """int64 (nodes,): two int32 from `find_stretches`."""

    first_tree: Array
    """(outputs of different trees + 1,): trees that add to the same channels are neighbours."""

    first_slot: Array
    missing_bin: Array
    """(columns,): where its table starts, or -1; and its missing bin, or -1 if that is empty."""

    starts: Array
    """(tables + 1,): the same slots, in order, then their number."""

    variants: Array
    columns: Array
    sources: Array
    """(look-ups,): the result's variant, its column or -1 for the baseline, its row of donors."""


@host_function
def find_stretches(nodes: Array, n_bins: Array, parents: Array, stretches: Array) -> None:
    """For each node, the bins `[first, abs(end))` of its column that can get to it, with `end`
    negative unless the missing bin can too. Of category nodes, only the first on a path has any."""
    for node in range(len(nodes)):
        column = nodes[node, COLUMN]
        if column < 0:
            continue
        parents[node + 1] = parents[nodes[node, RIGHT]] = node
        first, end, missing, child = 0, wide(n_bins[column]), True, node
        while parents[child] >= 0:
            above = wide(parents[child])
            if nodes[above, COLUMN] == column:
                low, span, right = nodes[above, LOW], nodes[above, SPAN], child != above + 1
                if span < 0:
                    end, missing = 0, False
                    break
                first, end = (max(first, low), end) if right else (first, min(end, low))
                missing = missing and right == (low + span > n_bins[column])
            child = above
        stretches[node, 0], stretches[node, 1] = first, end if missing else -end


@portable
def _trace_tree(
    team: Team, trees: Trees, tables: Tables, tree: Any, own: Array, memory: Array, stride: Any
) -> None:
    """`memory` holds `stride` int32 for each channel of the tree: the slots, then the total."""
    node = root = trees.roots[np.uint32(tree)]
    while True:
        column, own_leaf, low, span = read_node(trees, node)
        if column < 0:
            break
        right = goes_right(trees.sets, low, span, own[np.uint32(column)])
        node = own_leaf if right else np.int32(node + 1)
    for part in range(trees.values.shape[1]):
        value = trees.values[np.uint32(own_leaf), part]
        team.add(memory, np.uint32((part + 1) * stride - 1), value)

    fork = root
    shuffled, child, low, span = read_node(trees, fork)
    while shuffled >= 0:
        right = goes_right(trees.sets, low, span, own[np.uint32(shuffled)])
        following = child if right else np.int32(fork + 1)
        table, stretch = tables.first_slot[np.uint32(shuffled)], tables.stretches[np.uint32(fork)]
        bin_, end, missing = np.int32(stretch), np.int32(abs(stretch >> 32)), np.int32(-1)
        if stretch > 0:
            missing = tables.missing_bin[np.uint32(shuffled)]
        top = fork
        if span >= 0:
            top = np.int32(fork + 1) if right else child
            bin_, end = (bin_, min(end, low)) if right else (max(bin_, low), end)
            if right == (missing < low + span):
                missing = np.int32(-1)
        if table < 0:
            end, missing = np.int32(0), np.int32(-1)
        if bin_ >= end and missing >= 0:
            bin_, end, missing = missing, np.int32(missing + 1), np.int32(-1)

        # One flat loop for all of the descents, which keeps the lanes of a warp together.
        node, stop = top, end
        while bin_ < end:
            column, child, low, span = read_node(trees, node)
            if column >= 0:
                value = own[np.uint32(column)]
                if column == shuffled:
                    value = bin_
                    if span < 0:
                        stop = np.int32(bin_ + 1)
                    elif bin_ < low:
                        stop = min(stop, low)
                node = child if goes_right(trees.sets, low, span, value) else np.int32(node + 1)
            else:
                for part in range(trees.values.shape[1]):
                    reached = trees.values[np.uint32(child), part]
                    change = np.int32(reached - trees.values[np.uint32(own_leaf), part])
                    team.add(memory, np.uint32(part * stride + table + bin_), change)
                    team.add(memory, np.uint32(part * stride + table + stop), np.int32(-change))
                node, bin_, stop = top, stop, end
                if bin_ >= end and missing >= 0:
                    bin_, end, missing = missing, np.int32(missing + 1), np.int32(-1)
                    stop = end
        fork = following
        shuffled, child, low, span = read_node(trees, fork)


@portable
def _trace_rows(
    team: Team, memory: Array, trees: Trees, tables: Tables, fixed: Array, bins: Array,
    first_row: int, donors: Array, sums: Array,
) -> None:  # fmt: skip
    width, n_tables = trees.values.shape[1], len(tables.starts) - 1
    stride = tables.starts[n_tables] + 1
    for row in range(team.number, len(sums), team.size):
        own, out = bins[np.uint64(first_row + row)], sums[np.uint64(row)]
        for outputs in range(len(tables.first_tree) - 1):
            for position in range(team.lane, width * stride, team.lanes):
                memory[np.uint32(position)] = 0
            team.wait()
            end = tables.first_tree[outputs + 1]
            for tree in range(tables.first_tree[outputs] + team.lane, end, team.lanes):
                _trace_tree(team, trees, tables, tree, own, memory, stride)
            team.wait()
            for part in range(width):
                for table in range(team.lane, n_tables, team.lanes):
                    total = memory[np.uint32((part + 1) * stride - 1)]
                    for slot in range(tables.starts[table], tables.starts[table + 1]):
                        total = np.int32(total + memory[np.uint32(part * stride + slot)])
                        memory[np.uint32(part * stride + slot)] = total
            team.wait()
            for lookup in range(team.lane, len(tables.variants), team.lanes):
                number = np.uint32(lookup)
                if len(fixed):
                    slot = wide(fixed[number])
                elif tables.columns[number] < 0:
                    slot = stride - 1
                else:
                    column = np.uint32(tables.columns[number])
                    donor = donors[np.uint32(tables.sources[number]), np.uint64(row)]
                    slot = tables.first_slot[column] + bins[np.uint64(donor), column]
                for part in range(width):
                    variant, channel = np.uint32(tables.variants[number]), outputs * width + part
                    out[np.uint32(channel), variant] = memory[np.uint32(part * stride + slot)]
            team.wait()


@kernel(lanes=MOST_LANES)
def trace(team: Team, arguments: tuple[Any, ...]) -> None:
    """Fill `sums[row, channel, variant]`. `arguments` are those of `_trace_rows` after `memory`.

    Rows and donors are as for `walk`. Where all rows have the same donors, `fixed` holds each
    look-up's slot; else it is empty.
    """
    _trace_rows(team, team.shared, *arguments)


@kernel(lanes=MOST_LANES)
def trace_spilled(team: Team, spill: Array, arguments: tuple[Any, ...]) -> None:
    """`trace`, for a table too large for shared memory: each team has a row of `spill`."""
    _trace_rows(team, spill[team.number], *arguments)
