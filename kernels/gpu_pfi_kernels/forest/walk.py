"""A forest's sums for shuffled rows, by walking on from where a donor leaves the row's path.

A bundle is up to 16 variants of one feature, which may have several columns. They go down a tree
together as the bits of a mask, which splits where their donors disagree. Each variant then gets the
difference between the leaf that it reaches and the row's own.

A walker is a row at a node, with some variants of one bundle or with none. One walker's steps wait
for each other, and the way that it turns cannot be predicted. So a lane moves a batch of walkers a
level at a time, with no branch. Most just go the way of their row. The few that are at a leaf, or
at a fork, where donors or categories have a say, are noted as bits of a number and served after.

On the CPU a batch is a few vectors. A GPU has many lanes instead, each with a batch of one, and
their lists are interleaved in memory.

One launch serves bundles that share no column.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels import simd
from gpu_pfi_kernels.forest.trees import COLUMN, LOW, RIGHT, SPAN, Trees, goes_right, in_range
from gpu_pfi_kernels.kernel import Array, Integer, Team, kernel, portable, wide

MAX_BUNDLES = 255
MAX_VARIANTS = simd.WIDTH
MAX_BATCH = 64
"""A set of a batch's walkers is the bits of an int64."""

LANES = 128

PREFETCHED_NODES = 200
"""With more nodes than this for each row of a block, most of a tree goes unread."""

BUNDLE, ROW = 16, 24
"""A walker is a node and a tag. From its lowest bit the tag holds the mask of its variants; its
bundle, which counts from 1, or 0 for the row itself; and its row in the batch."""


class Bundles(NamedTuple):
    """The layout of one launch, in int32 arrays. A slot is a shuffled column."""

    nodes: Array
    """(4 * nodes,), as `trees` describes them."""

    stops: Array
    """(1 + columns,): for a leaf and then each column, which walkers must stop there: -1 for all,
    else those of this bundle and the rows themselves, or 0 for none."""

    of_column: Array
    slot_of_column: Array
    """(columns,): its bundle, or 0 for a column that is left alone; and its slot."""

    slot_columns: Array
    """(slots,): the column of each."""

    variants: Array
    """(bundles * width,): each variant's row of the result, or -1 for padding."""

    sources: Array
    """(bundles, width): each variant's source."""


class RowMemory(NamedTuple):
    """Where a row's int32 are in the team's memory.

    First come two for a leaf and for each column: the row's own bin, and the entry of `stops`.
    """

    totals: int
    """Its own sum for each channel."""

    donated: int
    """(slots, width): its donors' bins."""

    changes: int
    """(channels, bundles, width): each variant's difference from the totals. A leaf's channels are
    far apart, since a vector's load would stall on the store of one that overlaps it."""

    size: int


def row_memory(
    n_columns: int, n_slots: int, n_bundles: int, width: int, channels: int
) -> RowMemory:
    totals = 2 + 2 * n_columns
    donated = totals + channels
    changes = donated + n_slots * width
    # An odd size puts neighbouring rows in different banks of shared memory.
    return RowMemory(totals, donated, changes, (changes + n_bundles * channels * width) | 1)


def lane_memory(batch: int, depth: int, n_bundles: int, width: int) -> int:
    """The int32 of a lane's lists, for trees of this depth.

    Each row leaves at most `depth` walkers on the stack. A step adds one batch at most, and
    only walkers that are deeper can be piled on those.
    """
    return batch * (3 + n_bundles + 2 * min(2 * depth, n_bundles * width)) + 2 + simd.WIDTH


class _Lane(NamedTuple):
    """What a lane works on: a batch of rows in one tree."""

    team: Team
    trees: Trees
    bundles: Bundles
    row: RowMemory

    memory: Array
    """The team's, from the batch's first row on."""

    lists: Array
    """A batch each of the walkers' nodes, of their tags and of the rows' own leaves. Then one for
    each bundle, of the variants that have left the rows' paths. Then a stack of waiting walkers."""

    batch: int
    channel: int


@portable
def _all_bits_if(condition: Any) -> Integer:
    return -wide(condition)


@simd.on_cpu(_all_bits_if)
def _hidden_mask(condition: Any) -> Integer:
    """The compiler would turn a mask that it can see into a branch."""
    return simd.opaque(-wide(condition))


@portable
def _first(count: Integer) -> Integer:
    """The lowest 1 to 64 bits."""
    return ~(wide(-2) << count - 1)


@portable
def _lowest(bits: Integer) -> tuple[Integer, Integer]:
    """The position of the lowest bit that is set, and the other bits."""
    position = 0
    while not bits >> position & 1:
        position += 1
    return position, bits ^ 1 << position


@simd.on_cpu(_lowest)
def _lowest_at_once(bits: Integer) -> tuple[Integer, Integer]:
    return simd.trailing_zeros(bits), bits & wide(np.uint64(bits) - np.uint64(1))


@portable
def _bits_in_range(memory: Array, at: Integer, width: int, low: Any, span: Any) -> Integer:
    """A bit for each bin from `memory[at]` on. Those beyond `width` mean nothing."""
    mask = 0
    for bit in range(width):
        mask |= wide(in_range(memory[np.uint32(at + bit)], low, span)) << bit
    return mask


@simd.on_cpu(_bits_in_range)
def _compare_vector(memory: Array, at: Integer, width: int, low: Any, span: Any) -> Integer:
    shifted = simd.load(memory, at) + simd.filled(simd.INT32_MIN - low)
    return simd.less_bits(shifted, simd.filled(simd.INT32_MIN + span))


@portable
def _add_where(team: Team, memory: Array, at: Integer, mask: Integer, value: Any) -> None:
    """Add the value to `memory[at + bit]` for each bit of the mask."""
    while mask:
        team.add(memory, np.uint32(at), np.int32(value * (mask & 1)))
        at, mask = at + 1, mask >> 1


@simd.on_cpu(_add_where)
def _add_vector(team: Team, memory: Array, at: Integer, mask: Integer, value: Any) -> None:
    simd.store(memory, at, simd.load(memory, at) + simd.where_bits(mask, simd.filled(value)))


@portable
def _at(lane: _Lane, position: Integer) -> Any:
    """The index of a position in this lane's lists."""
    return np.uint64(position * lane.team.lanes + lane.team.lane)


@portable
def _note(lane: _Lane, bundle: Integer, row: Integer) -> Any:
    """The index of the bundle's variants that have left the row, or for 0 of the row's leaf."""
    return _at(lane, (2 + bundle) * lane.batch + row)


@portable
def _walker(lane: _Lane, place: Integer) -> tuple[Integer, Integer]:
    return wide(lane.lists[_at(lane, place)]), wide(lane.lists[_at(lane, lane.batch + place)])


@portable
def _place(lane: _Lane, place: Integer, node: Integer, tag: Integer) -> None:
    lane.lists[_at(lane, place)], lane.lists[_at(lane, lane.batch + place)] = node, tag


@portable
def _push(lane: _Lane, top: Integer, node: Integer, tag: Integer, is_wanted: Any) -> Integer:
    """Return the stack's new end. Writing a walker that is not wanted spares a branch."""
    lane.lists[_at(lane, top)], lane.lists[_at(lane, top + 1)] = node, tag
    return top + (2 & _all_bits_if(is_wanted))


@portable
def _unpack(tag: Integer) -> tuple[Integer, Integer, Integer]:
    """The mask, the bundle and the row."""
    return tag & 0xFFFF, tag >> BUNDLE & 0xFF, tag >> ROW


@portable
def _read_node(lane: _Lane, node: Integer) -> tuple[Any, Any, Any, Any]:
    nodes, at = lane.bundles.nodes, np.uint64(4 * node)
    column, right = nodes[at + np.uint64(COLUMN)], nodes[at + np.uint64(RIGHT)]
    return wide(column), wide(right), nodes[at + np.uint64(LOW)], nodes[at + np.uint64(SPAN)]


@portable
def _own_bin(lane: _Lane, row: Integer, column: Integer) -> Any:
    return lane.memory[np.uint64(row * lane.row.size + 2 + 2 * column)]


@portable
def _step(lane: _Lane, walkers: Integer, own: bool) -> tuple[Integer, Integer]:
    """Move these walkers one level down, the way that their rows go. Others may move too.

    It returns those that stayed at a fork, and those at a leaf. `own` says that they are the rows.
    """
    stopped = leaves = wide(0)
    while walkers:
        place, walkers = _lowest(walkers)
        node, tag = _walker(lane, place)
        _, bundle, row = _unpack(tag)
        column, child, low, span = _read_node(lane, node)
        stop = lane.bundles.stops[np.uint32(column + 1)]
        if stop != 0 if own else stop ^ bundle <= 0:
            stopped |= 1 << place
            leaves |= wide(column < 0) << place
        else:
            right = in_range(_own_bin(lane, row, column), low, span)
            lane.lists[_at(lane, place)] = child if right else node + 1
    return stopped ^ leaves, leaves


@portable
def _gather(lane: _Lane, table: Array, positions: Any) -> Any:
    """The positions pass through memory, which is faster than taking a vector apart."""
    spare = len(lane.lists) - simd.WIDTH
    simd.store(lane.lists, spare, positions)
    return simd.gather_fours(table, lane.lists, simd.opaque(spare))


@simd.on_cpu(_step)
def _step_vectors(lane: _Lane, walkers: Integer, own: bool) -> tuple[Integer, Integer]:
    lists, filled, moved, leaves = lane.lists, simd.filled, wide(0), wide(0)
    zero, one, least = filled(0), filled(1), filled(simd.INT32_MIN)
    for first in range(0, lane.batch, simd.WIDTH):
        if not walkers >> first & (1 << simd.WIDTH) - 1:
            continue
        node, tag = simd.load(lists, first), simd.load(lists, lane.batch + first)
        column, child, low, span = _gather(lane, lane.bundles.nodes, node * filled(4))
        before = simd.shift_down(tag, filled(ROW)) * filled(lane.row.size) + filled(2)
        bin_, stop, _, _ = _gather(lane, lane.memory, before + column + column)
        following = simd.if_less(bin_ - low + least, span + least, child, node + one)
        bundle = simd.shift_down(tag, filled(BUNDLE)) & filled(0xFF)
        moves = one - (stop & filled(0xFF)) if own else stop ^ bundle
        simd.store(lists, first, simd.if_less(zero, moves, following, node))
        moved |= simd.less_bits(zero, moves) << first
        leaves |= simd.less_bits(column, zero) << first
    return walkers & ~(moved | leaves), walkers & leaves


@portable
def _donors_going_right(lane: _Lane, row: Integer, column: Any, low: Any, span: Any) -> Integer:
    width = lane.bundles.sources.shape[1]
    slot = lane.bundles.slot_of_column[np.uint64(column)]
    at = row * lane.row.size + lane.row.donated + slot * width
    if span >= 0:
        return _bits_in_range(lane.memory, at, width, low, span)
    mask = 0
    for bit in range(width):
        mask |= wide(lane.trees.sets[np.uint32(low + lane.memory[np.uint32(at + bit)])]) << bit
    return mask


@portable
def _walk_rows(lane: _Lane, root: Integer, n_rows: Integer, bottom: Integer) -> Integer:
    """Take the rows to their own leaves, and stack the variants that leave their paths.

    It returns the stack's end.
    """
    lists, values, everyone = (
        lane.lists,
        lane.trees.values,
        (1 << lane.bundles.sources.shape[1]) - 1,
    )
    for row in range(lane.batch):
        _place(lane, row, root, min(row, n_rows - 1) << ROW)
    rows, top = _first(n_rows), bottom
    while rows:
        forks, leaves = _step(lane, rows, True)
        rows ^= leaves
        while forks:
            row, forks = _lowest(forks)
            node = wide(lists[_at(lane, row)])
            column, child, low, span = _read_node(lane, node)
            right = _all_bits_if(
                goes_right(lane.trees.sets, low, span, _own_bin(lane, row, column))
            )
            skipped = child - node - 1 & right
            lists[_at(lane, row)] = node + 1 + skipped
            bundle = wide(lane.bundles.of_column[np.uint64(column)])
            if bundle:
                note = _note(lane, bundle, row)
                mask = _donors_going_right(lane, row, column, low, span) ^ right
                mask &= everyone ^ lists[note]
                lists[note] |= mask
                tag = row << ROW | bundle << BUNDLE | mask
                top = _push(lane, top, child - skipped, tag, mask != 0)
    for row in range(n_rows):
        leaf = lists[_note(lane, 0, row)] = _read_node(lane, wide(lists[_at(lane, row)]))[1]
        totals = row * lane.row.size + lane.row.totals + lane.channel
        for part in range(values.shape[1]):
            lane.team.add(lane.memory, np.uint64(totals + part), values[np.uint64(leaf), part])
    for position in range(bottom + 1, top, 2):
        _, bundle, row = _unpack(wide(lists[_at(lane, position)]))
        lists[_note(lane, bundle, row)] = 0
    return top


@portable
def _split(lane: _Lane, forks: Integer, top: Integer) -> Integer:
    """Move these walkers past their forks. Where a mask splits, its right side is stacked."""
    while forks:
        place, forks = _lowest(forks)
        node, tag = _walker(lane, place)
        mask, bundle, row = _unpack(tag)
        column, child, low, span = _read_node(lane, node)
        if lane.bundles.of_column[np.uint64(column)] != bundle:  # It is a column of categories.
            rights = mask * goes_right(lane.trees.sets, low, span, _own_bin(lane, row, column))
        else:
            rights = mask & _donors_going_right(lane, row, column, low, span)
        all_right = _all_bits_if(rights == mask)
        parting = rights & ~all_right
        _place(lane, place, node + 1 + (child - node - 1 & all_right), tag ^ parting)
        top = _push(lane, top, child, tag ^ mask ^ parting, parting != 0)
    return top


@portable
def _add_changes(lane: _Lane, leaves: Integer) -> None:
    """Give these walkers' variants the difference between their leaf and the row's own."""
    values, width = lane.trees.values, lane.bundles.sources.shape[1]
    n_parts, stride = values.shape[1], len(lane.bundles.variants)
    first = lane.row.changes + lane.channel * stride - width
    while leaves:
        place, leaves = _lowest(leaves)
        node, tag = _walker(lane, place)
        mask, bundle, row = _unpack(tag)
        leaf, own = np.uint32(_read_node(lane, node)[1]), np.uint32(lane.lists[_note(lane, 0, row)])
        at = first + row * lane.row.size + bundle * width
        for part in range(n_parts):
            change = np.int32(values[leaf, part] - values[own, part])
            # Among many classes most shares stay 0. Among few, a branch costs more than it saves.
            if _all_bits_if((n_parts <= 2) | (change != 0)):
                _add_where(lane.team, lane.memory, at + part * stride, mask, change)


@portable
def _walk_variants(lane: _Lane, bottom: Integer, top: Integer) -> None:
    """Take the stack's walkers to their leaves. Each that ends gives its place to a waiting one."""
    free = places = _first(lane.batch)
    while True:
        while free and top > bottom:
            place, free = _lowest(free)
            top -= 2
            _place(lane, place, lane.lists[_at(lane, top)], lane.lists[_at(lane, top + 1)])
        if free == places:
            return
        forks, leaves = _step(lane, places ^ free, False)
        top = _split(lane, forks, top)
        _add_changes(lane, leaves)
        free |= leaves


@portable
def _prefetch_next(lane: _Lane, tree: Integer, part: Integer, n_parts: Integer) -> None:
    """Start to fetch a part of the next tree. A GPU has no need to."""


@simd.on_cpu(_prefetch_next)
def _prefetch_lines(lane: _Lane, tree: Integer, part: Integer, n_parts: Integer) -> None:
    roots, values = lane.trees.roots, lane.trees.values
    tree = (tree + 1) % (len(roots) - 1)
    size = (roots[tree + 1] - roots[tree]) // n_parts + 1
    if size < PREFETCHED_NODES * lane.batch:
        first = roots[tree] + part * size
        for at in range(4 * first, 4 * (first + size), simd.WIDTH):
            simd.prefetch(lane.bundles.nodes, at)
        # A tree has one leaf more than it has splits.
        for leaf in range((first + tree) // 2, (first + size + tree) // 2 + 1, simd.WIDTH // 2):
            simd.prefetch(values, leaf * values.shape[1])


@portable
def _walk_blocks(
    team: Team, memory: Array, layout: RowMemory, block: int, batch: int, lists: Array,
    trees: Trees, bundles: Bundles, bins: Array, first_row: int, donors: Array,
    n_rows: int, sums: Array, strides: tuple[int, int, int],
) -> None:  # fmt: skip
    """For each block of rows, fetch their bins and their donors', walk the trees and write sums."""
    n_channels = layout.donated - layout.totals
    n_bundles, width = bundles.sources.shape
    own_lists, bottom = lists[team.number], batch * (3 + n_bundles)
    for position in range(team.lane, bottom * team.lanes, team.lanes):
        own_lists[position] = 0
    donor_step = 1 if donors.shape[1] > 1 else 0
    for first in range(team.number * block, n_rows, team.size * block):
        count = min(block, n_rows - first)
        for position in range(team.lane, count * layout.size, team.lanes):
            memory[np.uint32(position)] = 0
        team.wait()
        for row in range(count):
            own = bins[np.uint64(first_row + first + row)]
            for entry in range(team.lane, len(bundles.stops), team.lanes):
                at = row * layout.size + 2 * entry
                memory[np.uint32(at)] = own[np.uint32(max(entry - 1, 0))]
                memory[np.uint32(at + 1)] = bundles.stops[np.uint32(entry)]
            for slot in range(team.lane, len(bundles.slot_columns), team.lanes):
                shuffled = np.uint32(bundles.slot_columns[np.uint32(slot)])
                bundle = np.uint32(bundles.of_column[shuffled] - 1)
                at = row * layout.size + layout.donated + slot * width
                for bit in range(width):
                    source = np.uint32(bundles.sources[bundle, bit])
                    donor = donors[source, np.uint64((first + row) * donor_step)]
                    memory[np.uint32(at + bit)] = bins[np.uint64(donor), shuffled]
        team.wait()

        # Rows vary fastest, so that a tree stays in the cache and neighbouring lanes share it.
        n_batches = (count + batch - 1) // batch
        for work in range(team.lane, len(trees.first_channel) * n_batches, team.lanes):
            tree, start = work // n_batches, work % n_batches * batch
            rows, channel = memory[start * layout.size :], wide(trees.first_channel[tree])
            lane = _Lane(team, trees, bundles, layout, rows, own_lists, batch, channel)
            _prefetch_next(lane, tree, work % n_batches, n_batches)
            top = _walk_rows(lane, wide(trees.roots[tree]), min(batch, count - start), bottom)
            _walk_variants(lane, bottom, top)
        team.wait()

        for row in range(count):
            totals, changes = row * layout.size + layout.totals, row * layout.size + layout.changes
            for channel in range(n_channels):
                total = memory[np.uint32(totals + channel)]
                at = changes + channel * len(bundles.variants)
                out = (first + row) * strides[0] + channel * strides[1]
                for cell in range(team.lane, len(bundles.variants), team.lanes):
                    variant, change = (
                        bundles.variants[np.uint32(cell)],
                        memory[np.uint32(at + cell)],
                    )
                    if variant >= 0:
                        sums[np.uint64(out + variant * strides[2])] = np.int32(total + change)
        team.wait()


@kernel(lanes=LANES)
def walk(team: Team, arguments: tuple[Any, ...]) -> None:
    """Fill the flat `sums`, with `strides` for (i, channel, variant), for `bins[first_row + i]`.

    `arguments` are those of `_walk_blocks` after `memory`. A team takes `block` rows at a time, and
    needs their `RowMemory` and `MAX_VARIANTS` int32 more, which a vector may overlap. `lists` has a
    row for each team, with the `lane_memory` of all its lanes. The CPU's `batch` is whole vectors.
    """
    _walk_blocks(team, team.shared, *arguments)


@kernel(lanes=LANES)
def walk_spilled(team: Team, spill: Array, arguments: tuple[Any, ...]) -> None:
    """`walk`, for a bundle too large for shared memory: each team has a row of `spill`."""
    _walk_blocks(team, spill[team.number], *arguments)
