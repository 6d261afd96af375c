"""The host's side of the three forest kernels: their time, their memory and their launches.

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
    MAX_BUNDLES,
    MAX_VARIANTS,
    Bundles,
    memory_for_a_row,
    walk,
    walk_spilled,
)

Launch = Callable[[Trees, Array, int, Array, Array], None]
"""It takes the kernel's trees, bins, first row, donors and sums."""

CPU_CACHE_BYTES = 1 << 24
"""About a last-level cache. `steps` takes twice as long once its tables outgrow that."""


def kernel_nanoseconds(packed: Packed) -> dict[str, float]:
    """Each kernel's rough time for one row on one core.

    The factors are empirical, and only have to rank the kernels.
    """
    trees = packed.trees
    n_trees, (n_leaves, width) = len(trees.first_channel), trees.values.shape
    depth = 1.2 * math.log2(n_leaves / n_trees)  # Real trees are deeper than balanced ones.
    slots = len(packed.cuts) * packed.n_channels
    # At a category node, `trace` descends once for each bin.
    descents = 1 + len(trees.sets) / n_leaves
    operations = (len(packed.nodes) * (1 + depth / 8) + 2 * packed.category_jumps) * width
    slowdown = 1 if 4 * ROWS * len(packed.cuts) < CPU_CACHE_BYTES else 2
    return {
        "walk": n_trees * (3 * depth**2 + depth * (25 + 3 * width) + 5),
        "trace": n_trees * (3 * depth**2 + depth * (10 + width) + 5) * descents + slots,
        "steps": slowdown * (0.13 * operations + 0.25 * slots),
    }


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
        counts = np.array([0, 0, tables[-1]], np.int64)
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
    """An upper bound on one launch's slots: tables, own bins, three for each node, and a few."""
    n_slots = int(n_bins.sum()) + len(n_bins) + 3 * int(np.diff(packed.trees.roots).max()) + 8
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
    packed: Packed, features: list[Bundle], sources: HostArray, device: Device, workspace: Workspace
) -> list[Launch]:
    """Cut each feature's variants into even bundles, and launch those that fit together."""
    numbered = [
        (number, Bundle(columns, variants[start : start + size]))
        for columns, variants in features
        for size in [math.ceil(len(variants) / math.ceil(len(variants) / MAX_VARIANTS))]
        for number, start in enumerate(range(0, len(variants), size))
    ]
    bundles = [bundle for _, bundle in sorted(numbered, key=lambda pair: pair[0])]

    def launch(
        layout: Bundles, stride: int, trees: Trees, bins: Array, first_row: int, donors: Array,
        sums: Array,
    ) -> None:  # fmt: skip
        # A GPU wants several blocks on each multiprocessor, and the CPU many rows for each tree.
        fitting = device.team_memory // (2 if isinstance(device, Gpu) else 1) // stride
        # A team takes the largest power of two of rows that fits, up to 256.
        bits = min(max(fitting, 1).bit_length(), len(sums).bit_length(), 9) - 1
        arguments = stride, bits, trees, layout, bins, first_row, donors, sums
        n_blocks = math.ceil(len(sums) / (1 << bits))
        device.run_with_memory((walk, walk_spilled), n_blocks, arguments, stride << bits, workspace)

    launches: list[Launch] = []
    for members in _disjoint(bundles, packed, device.team_memory):
        width = max(len(bundle.variants) for bundle in members)
        variants = np.full((len(members), width), -1)
        for row, bundle in zip(variants, members, strict=True):
            row[: len(bundle.variants)] = bundle.variants
        columns = np.concatenate([bundle.columns for bundle in members])
        of_column, slot_of_column = np.full((2, len(packed.columns)), -1)
        of_column[columns] = np.repeat(range(len(members)), [len(b.columns) for b in members])
        slot_of_column[columns] = np.arange(len(columns))
        arrays = of_column, slot_of_column, columns, variants, sources[variants]
        layout = Bundles(*(device.put(a, np.int32) for a in arrays))
        stride = memory_for_a_row(len(columns), len(members), width, packed.n_channels)
        launches.append(partial(launch, layout, stride))
    return launches


def _disjoint(bundles: list[Bundle], packed: Packed, room: int) -> Iterator[list[Bundle]]:
    """Sets of bundles that share no column and fit in `room` int32 for a row."""
    while bundles:
        taken = np.zeros(len(packed.columns), bool)
        members: list[Bundle] = []
        later, n_slots, width = [], 0, 0
        for number, bundle in enumerate(bundles):
            slots, wider = n_slots + len(bundle.columns), max(width, len(bundle.variants))
            size = memory_for_a_row(slots, len(members) + 1, wider, packed.n_channels)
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


def walk_bytes(packed: Packed, n_columns: int, n_variants: int, device: Device, n_rows: int) -> int:
    """An upper bound, where the widest feature has `n_columns`."""
    largest = memory_for_a_row(n_columns, 1, min(n_variants, MAX_VARIANTS), packed.n_channels)
    whole = memory_for_a_row(n_columns * n_variants, n_variants, 2, packed.n_channels) * n_rows
    return device.memory_bytes(max(largest, min(whole, device.team_memory)), n_rows)
