"""A forest's sums for shuffled rows, from step functions traced in one visit to each tree.

At each node on the row's path, the side not taken holds some bins of that node's column. A descent
from there, which follows the row except on that column, finds the leaf for each range of those
bins. The changes go into a table of differences, whose running sum is the step function; a variant
is then one look-up. The work is about depth² / 2 for a tree, however large it is.

A team takes one row, and its lanes take the trees. Only single columns have step functions.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.forest.trees import COLUMN, LOW, RIGHT, SPAN, Trees, goes_right, read_node
from gpu_pfi_kernels.kernel import Array, Team, host_function, kernel, portable, wide

MAX_LANES = 384
"""A team has a lane for each tree, up to twelve warps. More trees take several even turns."""

LONGEST_RUN = 16
"""The most categories that share a descent. Each node on the way compares them all."""


class Tables(NamedTuple):
    """The layout of one launch. A column's table has a slot for each of its bins, and one more.

    All arrays but `bin_ranges` are int32.
    """

    bin_ranges: Array
    """int64 (nodes,): two int32 from `find_bin_ranges`."""

    first_tree: Array
    """(runs + 1,): where each run of trees that add to the same channels starts."""

    first_slot: Array
    missing_bin: Array
    """(columns,): where its table starts, or -1; and its missing bin, or -1 if that is empty."""

    starts: Array
    """(tables + 1,): each table's first slot, in order, and then the number of slots."""

    variants: Array
    columns: Array
    sources: Array
    """(look-ups,): the variant, its column or -1 for the baseline, and its source."""


@host_function
def find_bin_ranges(nodes: Array, n_bins: Array, parents: Array, bin_ranges: Array) -> None:
    """Write for each node the bins `[first, abs(end))` of its column that can get to it.

    `end` is negative unless the missing bin can too. A node below a category node on its column
    gets no bins, since the descents from that node cover them all.
    """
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
        bin_ranges[node, 0], bin_ranges[node, 1] = first, end if missing else -end


@portable
def _end_of_run(sets: Array, low: Any, bin_: Any, stop: Any) -> Any:
    """The end, at `stop` at most, of bins from this one on that a category node sends alike."""
    side, end = sets[np.uint32(low + bin_)], np.int32(bin_ + 1)
    while end < stop and end - bin_ < LONGEST_RUN and sets[np.uint32(low + end)] == side:
        end = np.int32(end + 1)
    return end


@portable
def _trace_tree(
    team: Team, trees: Trees, tables: Tables, tree: Any, own: Array, memory: Array, stride: Any
) -> None:
    """Add one tree's share to the tables of the row `own`.

    `memory` holds `stride` int32 for each channel of the tree: the slots, then the row's total.
    The first loop finds the row's own leaf. The second follows the same path, and from each `fork`
    descends for the bins `[bin_, end)` and then for the `missing` bin. A descent's leaf serves all
    bins up to `stop`, the lowest at which it might have gone another way.
    """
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
        table, bin_range = (
            tables.first_slot[np.uint32(shuffled)],
            tables.bin_ranges[np.uint32(fork)],
        )
        bin_, end, missing = np.int32(bin_range), np.int32(abs(bin_range >> 32)), np.int32(-1)
        if bin_range > 0:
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

        # All descents share one flat loop, which keeps the lanes of a warp together.
        node, stop = top, end
        while bin_ < end:
            column, child, low, span = read_node(trees, node)
            if column >= 0:
                value = own[np.uint32(column)]
                if column == shuffled:
                    value = bin_
                    if span < 0:
                        stop = _end_of_run(trees.sets, low, bin_, stop)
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
    """For each row, clear the tables, trace the trees, take running sums and look up."""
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


@kernel(lanes=MAX_LANES)
def trace(team: Team, arguments: tuple[Any, ...]) -> None:
    """Fill `sums[i, channel, variant]` for the rows `bins[first_row + i]`.

    `arguments` are those of `_trace_rows` after `memory`. Where all rows have the same donors,
    `fixed` holds each look-up's slot; else it is empty.
    """
    _trace_rows(team, team.shared, *arguments)


@kernel(lanes=MAX_LANES)
def trace_spilled(team: Team, spill: Array, arguments: tuple[Any, ...]) -> None:
    """`trace`, for a table too large for shared memory: each team has a row of `spill`."""
    _trace_rows(team, spill[team.number], *arguments)
