"""The host's side of the three forest kernels: their memory and their launches.

`gpu_pfi_kernels.forest` says how each works. A plan is a list of launches that together fill the
sums of a tile's variants. `steps` and `trace` are given the variants as `lookups`, with a row for
each: its number, its column or -1 for the baseline, and its source.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device, Gpu, Workspace
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest import program as compiler
from gpu_pfi_kernels.forest.steps import ROWS, Program, steps
from gpu_pfi_kernels.forest.trace import MAX_LANES, Tables, find_bin_ranges, trace, trace_spilled
from gpu_pfi_kernels.forest.trees import Trees
from gpu_pfi_kernels.forest.walk import (
    MAX_BATCH,
    MAX_BUNDLES,
    MAX_VARIANTS,
    Bundles,
    RowMemory,
    lane_memory,
    row_memory,
    walk,
    walk_spilled,
)

Launch = Callable[[Trees, Array, int, Array, Array], None]
"""It takes the kernel's trees, bins, first row, donors and sums."""

WALK_BLOCK = 1 << 19
"""The most int32 in a block of `walk` on the CPU. Beyond 2 MiB, its rows fall out of the cache."""

WALKING_TEAMS = 1024
"""About as many as the largest cards run at once. Each needs its own lists."""


def plan_steps(
    packed: Packed, n_bins: HostArray, lookups: HostArray, workspace: Workspace
) -> list[Launch]:
    # Only looked-up columns get a table, since the kernel clears no other.
    n_bins = np.where(np.isin(np.arange(len(n_bins)), lookups[:, 1]), n_bins, 0)
    compiled = packed.cache.get("program")  # Another thread may replace it, so it is read once.
    if compiled is None or not np.array_equal(compiled.n_bins, n_bins):
        # A program can be large, so only the last is kept.
        compiled = packed.cache["program"] = _compile(packed, n_bins)
    by_column = lookups[np.argsort(lookups[:, 1], kind="stable")]
    program = compiled.program._replace(lookups=by_column.astype(np.int32, "C"))

    def launch(trees: Trees, bins: Array, first_row: int, donors: Array, sums: Array) -> None:
        slots = workspace.array("slots", (compiled.n_slots * ROWS,), np.int32)
        slots.fill(0)
        steps(slots, trees, program, bins, first_row, donors, sums)

    return [launch]


class _Compiled(NamedTuple):
    n_bins: HostArray
    program: Program
    n_slots: int
    nbytes: int


def _compile(packed: Packed, n_bins: HostArray) -> _Compiled:
    """The program for the step functions of the columns whose `n_bins` is not 0."""
    trees = packed.trees
    tables = np.cumsum([compiler.FIRST_BIN + len(n_bins), *n_bins]).astype(np.int32)
    notes = np.empty((np.diff(trees.roots).max(), compiler.N_NOTES), np.int64)
    ends = np.zeros(len(trees.roots), np.int64)
    room = _usual_operations(packed)
    while True:
        operations = np.zeros((room, compiler.N_FIELDS), np.int32)
        counts = np.array([0, 0, tables[-1] + n_bins.max()], np.int64)
        draft = compiler.Draft(packed.nodes, trees.sets, notes, operations, counts)
        compiler.compile_trees(draft, trees.roots, tables, ends[1:])
        if counts[compiler.WRITTEN] <= room:
            break
        room = int(counts[compiler.WRITTEN])
        del operations, draft  # The old buffer goes before the larger one is made.

    width, channel = trees.values.shape[1], np.arange(packed.n_channels)
    firsts, part = trees.first_channel, channel % width
    bounds = [ends[np.searchsorted(firsts, channel - part, side)] for side in ("left", "right")]
    channels = np.stack([*bounds, part], axis=1).astype(np.int32)
    program = Program(operations[: ends[-1]], channels, tables, None)
    return _Compiled(n_bins, program, int(counts[compiler.NEEDED]), operations.nbytes)


def _usual_operations(packed: Packed) -> int:
    return 2 * len(packed.nodes) + packed.category_jumps


def program_bytes(packed: Packed) -> int:
    """An estimate until a program has been made, since few columns in deep trees take more."""
    compiled = packed.cache.get("program")
    usual = 4 * compiler.N_FIELDS * _usual_operations(packed)
    return max(usual, compiled.nbytes if compiled else 0)


def steps_bytes(packed: Packed, n_bins: HostArray) -> int:
    """An upper bound on one launch's slots: tables, own bins, scratch and a few."""
    scratch = max(3 * int(np.diff(packed.trees.roots).max()), int(n_bins.max()))
    n_slots = int(n_bins.sum()) + len(n_bins) + scratch + 8
    return 4 * ROWS * n_slots


def plan_trace(
    packed: Packed, n_bins: HostArray, lookups: HostArray, device: Device, workspace: Workspace
) -> list[Launch]:
    """Each launch takes as many columns as have room for their tables in a team's memory."""
    trees, ordinary = packed.trees, np.diff(packed.first_cut) + 1
    if (device, "bin ranges") not in packed.cache:
        nodes = packed.nodes
        ranges, parents = np.zeros((len(nodes), 2), np.int32), np.full(len(nodes), -1, np.int32)
        find_bin_ranges(nodes, ordinary, parents, ranges)
        packed.cache[device, "bin ranges"] = device.put(ranges.view(np.int64)[:, 0])
    width = trees.values.shape[1]
    first_tree = np.searchsorted(trees.first_channel, np.arange(0, packed.n_channels + 1, width))
    n_trees = int(np.diff(first_tree).max())
    # The trees are shared evenly among whole warps. At least four serve the look-ups.
    lanes = max(128, 32 * math.ceil(n_trees / math.ceil(n_trees / MAX_LANES) / 32))
    missing_bin = np.where(n_bins > ordinary, ordinary, -1)

    def launch(
        tables: Tables, size: int, trees: Trees, bins: Array, first_row: int, donors: Array,
        sums: Array,
    ) -> None:  # fmt: skip
        fixed = device.xp.empty(0, np.int32)
        if donors.shape[1] == 1:
            donated = bins[donors[tables.sources, 0], tables.columns]
            slots = tables.first_slot[tables.columns] + donated
            fixed = device.xp.where(tables.columns < 0, tables.starts[-1], slots)
        arguments = trees, tables, fixed, bins, first_row, donors, sums
        device.run_with_memory((trace, trace_spilled), len(sums), arguments, size, workspace, lanes)

    launches: list[Launch] = []
    left = np.unique(lookups[:, 1])
    while len(left):
        ends = np.cumsum(np.where(left < 0, 0, n_bins[left] + 1))
        # Launches of even size let more teams run at once than full ones and a remainder would.
        room = device.team_memory // width - 1
        even = min(room, ends[-1] / math.ceil(max(ends[-1], 1) / max(room, 1)) + n_bins.max())
        count = max(1, int(np.searchsorted(ends, even, "right")))
        mine, columns, left = np.isin(lookups[:, 1], left[:count]), left[:count], left[count:]
        starts = np.append(0, ends[:count][columns >= 0])
        first_slot = np.full(len(n_bins), -1)
        first_slot[columns[columns >= 0]] = starts[:-1]
        arrays = first_tree, first_slot, missing_bin, starts, *lookups[mine].T
        tables = Tables(
            packed.cache[device, "bin ranges"], *(device.put(a, np.int32) for a in arrays)
        )
        launches.append(partial(launch, tables, width * (int(starts[-1]) + 1)))
    return launches


def trace_bytes(packed: Packed, n_bins: HostArray, device: Device, n_rows: int) -> int:
    width = packed.trees.values.shape[1]
    largest, whole = width * (int(n_bins.max()) + 2), width * (int(n_bins.sum()) + len(n_bins) + 1)
    return device.memory_bytes(max(largest, min(whole, device.team_memory)), n_rows)


class Bundle(NamedTuple):
    """A feature's columns in the bin table, and some of its variants."""

    columns: HostArray
    variants: HostArray


def plan_walk(
    packed: Packed, features: list[Bundle], sources: HostArray, by_variant: bool, device: Device,
    workspace: Workspace,
) -> list[Launch]:  # fmt: skip
    """Cut each feature's variants into even bundles, and launch those that fit together.

    `by_variant` says that the sums are shaped as `steps` has them.
    """
    numbered = [
        (number, Bundle(columns, variants[start : start + size]))
        for columns, variants in features
        for size in [math.ceil(len(variants) / math.ceil(len(variants) / MAX_VARIANTS))]
        for number, start in enumerate(range(0, len(variants), size))
    ]
    bundles = [bundle for _, bundle in sorted(numbered, key=lambda pair: pair[0])]
    if (device, "nodes") not in packed.cache:
        packed.cache[device, "nodes"] = device.put(packed.nodes.ravel())

    def launch(
        layout: Bundles, row: RowMemory, trees: Trees, bins: Array, first_row: int, donors: Array,
        sums: Array,
    ) -> None:  # fmt: skip
        order = slice(None, None, -1 if by_variant else 1)
        n_rows, strides = sums.shape[order][0], (math.prod(sums.shape[1:]), sums.shape[2], 1)[order]
        block = _walk_block(packed, row.size, n_rows, device)
        n_blocks = math.ceil(n_rows / block)
        n_bundles, width = layout.sources.shape
        batch, shape = _walk_lists(packed, n_bundles, width, block, n_blocks, device)
        lists = workspace.array("lists", shape, np.int32)
        data = bins, first_row, donors, n_rows, sums.reshape(-1), strides
        arguments = row, block, batch, lists, trees, layout, *data
        size = block * row.size + MAX_VARIANTS
        device.run_with_memory((walk, walk_spilled), len(lists), arguments, size, workspace)

    launches: list[Launch] = []
    for members in _disjoint(bundles, packed, _walk_room(packed, device)):
        width = max(len(bundle.variants) for bundle in members)
        variants = np.full((len(members), width), -1)
        for row, bundle in zip(variants, members, strict=True):
            row[: len(bundle.variants)] = bundle.variants
        columns = np.concatenate([bundle.columns for bundle in members])
        of_column, slot_of_column = np.zeros((2, len(packed.columns)), int)
        of_column[columns] = np.repeat(range(len(members)), [len(b.columns) for b in members]) + 1
        slot_of_column[columns] = np.arange(len(columns))
        stops = np.append(-1, of_column)
        stops[1 + packed.category_columns] = -1
        arrays = stops, of_column, slot_of_column, columns, variants.ravel(), sources[variants]
        layout = Bundles(packed.cache[device, "nodes"], *(device.put(a, np.int32) for a in arrays))
        memory = _row_memory(packed, len(columns), len(members), width)
        launches.append(partial(launch, layout, memory))
    return launches


def _row_memory(packed: Packed, n_slots: int, n_bundles: int, width: int) -> RowMemory:
    return row_memory(len(packed.columns), n_slots, n_bundles, width, packed.n_channels)


def _walk_room(packed: Packed, device: Device) -> int:
    """The int32 that a row may take in one launch."""
    room = device.team_memory - MAX_VARIANTS if isinstance(device, Gpu) else WALK_BLOCK // MAX_BATCH
    # Where the row's own bins take most of that, launches must not shrink to one bundle.
    return max(room, 2 * _row_memory(packed, 0, 0, 0).size)


def _walk_block(packed: Packed, row_size: int, n_rows: int, device: Device) -> int:
    """How many rows a team takes at a time."""
    if isinstance(device, Gpu):  # It wants several teams on each multiprocessor.
        return max(min(device.team_memory // 2 // row_size, n_rows, 256), 1)
    # A large tree is fetched once for many rows. With small trees, the rows stay in the cache.
    batches = math.ceil(len(packed.nodes) / len(packed.trees.first_channel) / 8 / MAX_BATCH)
    fitting = max(WALK_BLOCK // row_size, 1)
    return min(batches * MAX_BATCH, fitting // MAX_BATCH * MAX_BATCH or fitting, n_rows)


def _walk_lists(
    packed: Packed, n_bundles: int, width: int, block: int, n_blocks: int, device: Device
) -> tuple[int, tuple[int, int]]:
    """The size of a lane's batch, and the shape of all teams' lists."""
    vectors = min(MAX_VARIANTS * math.ceil(block / MAX_VARIANTS), MAX_BATCH)
    batch = 1 if isinstance(device, Gpu) else vectors
    size = device.lanes(walk) * lane_memory(batch, packed.depth, n_bundles, width)
    return batch, (device.teams(walk, min(n_blocks, WALKING_TEAMS)), size)


def _disjoint(bundles: list[Bundle], packed: Packed, room: int) -> Iterator[list[Bundle]]:
    """Sets of bundles that share no column and fit in `room` int32 for a row."""
    while bundles:
        taken = np.zeros(len(packed.columns), bool)
        members: list[Bundle] = []
        later, n_slots, width = [], 0, 0
        for number, bundle in enumerate(bundles):
            slots, wider = n_slots + len(bundle.columns), max(width, len(bundle.variants))
            size = _row_memory(packed, slots, len(members) + 1, wider).size
            if members and (size > room or len(members) == MAX_BUNDLES):
                later += bundles[number:]
                break
            if taken[bundle.columns].any():
                later.append(bundle)
                continue
            taken[bundle.columns] = True
            members.append(bundle)
            n_slots, width = slots, wider
        yield members
        bundles = later


def walk_bytes(
    packed: Packed, sizes: HostArray, n_variants: int, width: int, device: Device, n_rows: int
) -> int:
    """An upper bound, for features of these `sizes` with up to `width` variants each."""
    width, widest = min(width, n_variants, MAX_VARIANTS), int(sizes.max(initial=0))
    n_bundles = min(len(sizes) + 1, n_variants, MAX_BUNDLES)
    whole = _row_memory(packed, min(widest * n_bundles, len(packed.columns)), n_bundles, width).size
    row = max(_row_memory(packed, widest, 1, width).size, min(whole, _walk_room(packed, device)))
    block = _walk_block(packed, 1, n_rows, device)
    _, lists = _walk_lists(packed, n_bundles, width, block, n_rows, device)
    size = row if isinstance(device, Gpu) else max(min(row * block, WALK_BLOCK), row)
    return device.memory_bytes(size + MAX_VARIANTS, n_rows) + 4 * math.prod(lists)
