"""A forest's sums for shuffled rows, by walking again from where a donor leaves the row's path.

Shuffling a feature changes a tree's answer only if the row's path tests one of its columns. From
the first such node, the feature's variants go down together as the bits of a mask, which splits
where their donors disagree. This is the only kernel that serves a feature of several columns.

A bundle is up to 32 variants of one feature. One launch serves bundles that share no column.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.forest.trees import Trees, goes_right, in_range, read_node
from gpu_pfi_kernels.kernel import Array, Team, kernel, portable

MAX_BUNDLES = 128
"""The bundles that a path has met are the bits of two uint64."""

MAX_VARIANTS = 32
"""A bundle's variants are the bits of one uint32."""


class Bundles(NamedTuple):
    """The layout of one launch, in int32 arrays. A slot is a shuffled column."""

    of_column: Array
    slot_of_column: Array
    """(columns,): its bundle and its slot, or -1 for a column that is left alone."""

    slot_columns: Array
    """(slots,): the column of each."""

    variants: Array
    sources: Array
    """(bundles, width): each variant's row of the result, or -1 for padding, and its source."""


def memory_for_a_row(n_slots: int, n_bundles: int, width: int, n_channels: int) -> int:
    """The int32 for a row's own sums, its donors' bins and each variant's change, in that order.

    The count is made odd, so that neighbouring rows use different banks of shared memory.
    """
    return (n_channels + n_slots * width + n_bundles * width * n_channels) | 1


@portable
def _going_right(sets: Array, low: Any, span: Any, memory: Array, at: Any, width: Any) -> Any:
    """The mask of the variants whose donors' bins, from `memory[at]` on, go right."""
    mask = np.uint32(0)
    if span < 0:
        for bit in range(width):
            right = sets[np.uint32(low + memory[np.uint32(at + bit)])]
            mask = np.uint32(mask | np.uint32(np.uint32(right) << np.uint32(bit)))
    else:
        for bit in range(width):
            right = in_range(memory[np.uint32(at + bit)], low, span)
            mask = np.uint32(mask | np.uint32(np.uint32(right) << np.uint32(bit)))
    return mask


@portable
def _mark_seen(bundle: Any, seen_low: Any, seen_high: Any) -> tuple[Any, Any, Any]:
    """Add a bundle to a set of 128 bits. Return its bit if it was there already, and the set."""
    bit = np.uint64(1) << np.uint64(bundle & 63)
    if bundle < 64:
        return seen_low & bit, seen_low | bit, seen_high
    return seen_high & bit, seen_low, seen_high | bit


@portable
def _walk_tree(
    team: Team, trees: Trees, tree: Any, own: Array, bundles: Bundles, memory: Array, start: Any,
    n_channels: Any,
) -> None:  # fmt: skip
    """Add one tree's share for the row `own`, whose part of `memory` begins at `start`.

    The first loop finds the row's own leaf, and in `twice` the bundles that its path may test more
    than once. The second follows the same path, and sends each bundle down from the first node that
    tests it. Each variant gets the difference between the leaf that it reaches and the row's own.
    """
    width = bundles.variants.shape[1]
    everyone = np.uint32((1 << width) - 1)
    donors_at = start + n_channels
    channel = trees.first_channel[np.uint32(tree)]
    changes_at = donors_at + len(bundles.slot_columns) * width
    nothing = np.uint64(0)

    node, twice, seen_low, seen_high = trees.roots[np.uint32(tree)], nothing, nothing, nothing
    while True:
        column, own_leaf, low, span = read_node(trees, node)
        if column < 0:
            break
        bundle = bundles.of_column[np.uint32(column)]
        if bundle >= 0:
            again, seen_low, seen_high = _mark_seen(bundle, seen_low, seen_high)
            twice |= again
        right = goes_right(trees.sets, low, span, own[np.uint32(column)])
        node = own_leaf if right else np.int32(node + 1)
    for part in range(trees.values.shape[1]):
        value = trees.values[np.uint32(own_leaf), part]
        team.add(memory, np.uint32(start + channel + part), value)

    following, seen_low, seen_high = trees.roots[np.uint32(tree)], nothing, nothing
    while True:
        fork = following
        column, child, low, span = read_node(trees, fork)
        if column < 0:
            return
        right = goes_right(trees.sets, low, span, own[np.uint32(column)])
        following = child if right else np.int32(fork + 1)
        bundle = bundles.of_column[np.uint32(column)]
        if bundle < 0:
            continue
        again, seen_low, seen_high = _mark_seen(bundle, seen_low, seen_high)
        if again:
            continue
        waiting = everyone
        if not (twice >> np.uint64(bundle & 63)) & np.uint64(1):
            # No later node tests the bundle, so donors that go the row's way reach its leaf.
            at = donors_at + bundles.slot_of_column[np.uint32(column)] * width
            waiting = _going_right(trees.sets, low, span, memory, at, width)
            waiting = np.uint32(waiting ^ everyone) if right else waiting
            fork = np.int32(fork + 1) if right else child

        # Where a mask splits, one side waits and restarts at the first split. That needs no stack.
        while waiting:
            node, mask, waiting = fork, waiting, np.uint32(0)
            while True:
                column, child, low, span = read_node(trees, node)
                if column < 0:
                    break
                if bundles.of_column[np.uint32(column)] == bundle:
                    at = donors_at + bundles.slot_of_column[np.uint32(column)] * width
                    rights = np.uint32(
                        mask & _going_right(trees.sets, low, span, memory, at, width)
                    )
                    right = rights == mask
                    if rights and not right:
                        fork = fork if waiting else node
                        waiting, mask = np.uint32(waiting | rights), np.uint32(mask ^ rights)
                else:
                    right = goes_right(trees.sets, low, span, own[np.uint32(column)])
                node = child if right else np.int32(node + 1)
            for part in range(trees.values.shape[1]):
                reached = trees.values[np.uint32(child), part]
                change = np.int32(reached - trees.values[np.uint32(own_leaf), part])
                if change:
                    at = changes_at + (bundle * n_channels + channel + part) * width
                    for bit in range(width):
                        present = np.int32(np.uint32(mask >> np.uint32(bit)) & np.uint32(1))
                        team.add(memory, np.uint32(at + bit), np.int32(change * present))


@portable
def _walk_rows(
    team: Team, memory: Array, stride: int, block_bits: int, trees: Trees, bundles: Bundles,
    bins: Array, first_row: int, donors: Array, sums: Array,
) -> None:  # fmt: skip
    """For each block of rows, fetch the donors' bins, walk the trees and write the sums."""
    n_rows, n_channels, _ = sums.shape
    n_bundles, width = bundles.variants.shape
    n_slots, block = len(bundles.slot_columns), 1 << block_bits
    changes_at = n_channels + n_slots * width
    donor_step = 1 if donors.shape[1] > 1 else 0
    for first in range(team.number * block, n_rows, team.size * block):
        count = min(block, n_rows - first)
        for position in range(team.lane, count * stride, team.lanes):
            memory[np.uint32(position)] = 0
        team.wait()
        for row in range(count):
            for slot in range(team.lane, n_slots, team.lanes):
                column = np.uint32(bundles.slot_columns[np.uint32(slot)])
                bundle = np.uint32(bundles.of_column[column])
                at = row * stride + n_channels + slot * width
                for bit in range(width):
                    source = np.uint32(bundles.sources[bundle, bit])
                    donor = donors[source, np.uint64((first + row) * donor_step)]
                    memory[np.uint32(at + bit)] = bins[np.uint64(donor), column]
        team.wait()

        # Rows vary fastest, so that a tree stays in the cache and neighbouring lanes share it.
        for work in range(team.lane, len(trees.first_channel) << block_bits, team.lanes):
            tree, row = work >> block_bits, work & (block - 1)
            if row < count:
                own = bins[np.uint64(first_row + first + row)]
                _walk_tree(team, trees, tree, own, bundles, memory, row * stride, n_channels)
        team.wait()

        for work in range(team.lane, n_bundles << block_bits, team.lanes):
            number, row = work >> block_bits, work & (block - 1)
            for bit in range(width if row < count else 0):
                variant = bundles.variants[np.uint32(number), bit]
                for channel in range(n_channels if variant >= 0 else 0):
                    at = row * stride + changes_at + (number * n_channels + channel) * width + bit
                    total = memory[np.uint32(row * stride + channel)] + memory[np.uint32(at)]
                    sums[np.uint64(first + row), channel, np.uint32(variant)] = total
        team.wait()


@kernel(lanes=128)
def walk(team: Team, arguments: tuple[Any, ...]) -> None:
    """Fill `sums[i, channel, variant]` for the rows `bins[first_row + i]`.

    `arguments` are those of `_walk_rows` after `memory`. A team takes `1 << block_bits` rows at a
    time, with `stride` int32 of shared memory for each.
    """
    _walk_rows(team, team.shared, *arguments)


@kernel(lanes=128)
def walk_spilled(team: Team, spill: Array, arguments: tuple[Any, ...]) -> None:
    """`walk`, for a bundle too large for shared memory: each team has a row of `spill`."""
    _walk_rows(team, spill[team.number], *arguments)
