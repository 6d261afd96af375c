"""Prepares and launches the `walk` kernel, for any features."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpu_pfi.arrays import Array, HostArray
from gpu_pfi.devices import Device, Gpu, Workspace
from gpu_pfi.engines.packing import Packed
from gpu_pfi_kernels.trees import Trees
from gpu_pfi_kernels.walk import (
    MAX_BUNDLES,
    MAX_VARIANTS,
    Bundles,
    memory_for_a_row,
    walk,
    walk_spilled,
)

SHARED_ON_GPU = 48 * 1024 // 4
"""In int32: what every CUDA card gives a block without being asked."""
CACHED_ON_CPU = 256 * 1024 // 4
SPILLING_TEAMS = 256


class Bundle(NamedTuple):
    columns: HostArray
    variants: HostArray


class Layer(NamedTuple):
    """One launch."""

    bundles: Bundles
    stride: int


def _room(device: Device) -> int:
    return SHARED_ON_GPU if isinstance(device, Gpu) else CACHED_ON_CPU


def _disjoint(bundles: list[Bundle], packed: Packed, room: int) -> Iterator[list[Bundle]]:
    """Sets of bundles that share no column and fit a team's memory."""
    while bundles:
        taken = np.zeros(len(packed.columns), bool)
        layer: list[Bundle] = []
        later, n_slots, width = [], 0, 0
        for number, bundle in enumerate(bundles):
            slots, wider = n_slots + len(bundle.columns), max(width, len(bundle.variants))
            size = memory_for_a_row(slots, len(layer) + 1, wider, packed.n_channels)
            if layer and (size > room or len(layer) == MAX_BUNDLES):
                later += bundles[number:]
                break
            if taken[bundle.columns].any():
                later.append(bundle)
                continue
            taken[bundle.columns] = True
            layer.append(bundle)
            n_slots, width = slots, wider
        yield layer
        bundles = later


def plan_layers(
    packed: Packed, features: list[Bundle], sources: HostArray, device: Device
) -> list[Layer]:
    """`features` may have any number of variants each."""
    numbered = [
        (number, Bundle(columns, variants[start : start + size]))
        for columns, variants in features
        for size in [math.ceil(len(variants) / math.ceil(len(variants) / MAX_VARIANTS))]
        for number, start in enumerate(range(0, len(variants), size))
    ]
    bundles = [bundle for _, bundle in sorted(numbered, key=lambda pair: pair[0])]
    layers = []
    for members in _disjoint(bundles, packed, _room(device)):
        width = max(len(bundle.variants) for bundle in members)
        variants = np.full((len(members), width), -1)
        for row, bundle in zip(variants, members, strict=True):
            row[: len(bundle.variants)] = bundle.variants
        columns = np.concatenate([bundle.columns for bundle in members])
        of_column, slot_of_column = np.full((2, len(packed.columns)), -1)
        of_column[columns] = np.repeat(range(len(members)), [len(b.columns) for b in members])
        slot_of_column[columns] = np.arange(len(columns))
        arrays = of_column, slot_of_column, columns, variants, sources[variants]
        stride = memory_for_a_row(len(columns), len(members), width, packed.n_channels)
        layers.append(Layer(Bundles(*(device.put(a, np.int32) for a in arrays)), stride))
    return layers


def run_layer(
    device: Device, workspace: Workspace, trees: Trees, layer: Layer, *data: Array | int
) -> None:
    """`data` is the kernel's bins, first row, donors and sums."""
    n_rows, gpu = data[-1].shape[2], isinstance(device, Gpu)  # type: ignore[union-attr]
    # A GPU wants several blocks on each multiprocessor, and the CPU many rows for each tree.
    fitting = _room(device) // (2 if gpu else 1) // layer.stride
    bits = min(max(fitting, 1).bit_length(), n_rows.bit_length(), 9) - 1
    n_blocks = math.ceil(n_rows / (1 << bits))
    arguments = layer.stride, bits, trees, layer.bundles, *data
    if gpu and layer.stride > SHARED_ON_GPU:
        teams = min(n_blocks, SPILLING_TEAMS)
        spill = workspace.array("spill", (teams, layer.stride), np.int32)
        device.run(walk_spilled, teams, spill, arguments)
    else:
        device.run(walk, n_blocks, arguments, shared=layer.stride << bits)


def walking_bytes(
    packed: Packed, n_columns: int, n_variants: int, device: Device, rows: int
) -> int:
    """An upper bound, where the widest feature has `n_columns`."""
    largest = memory_for_a_row(n_columns, 1, min(n_variants, MAX_VARIANTS), packed.n_channels)
    if isinstance(device, Gpu):
        return 4 * largest * min(rows, SPILLING_TEAMS) if largest > SHARED_ON_GPU else 0
    all_of_them = memory_for_a_row(n_columns * n_variants, n_variants, 2, packed.n_channels)
    return 4 * max(largest, min(CACHED_ON_CPU, all_of_them * rows))
