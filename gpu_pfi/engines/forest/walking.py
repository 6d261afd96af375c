"""Prepares and launches the `walk` kernel, for any features."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device, Gpu, Workspace
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest.trees import Trees
from gpu_pfi_kernels.forest.walk import (
    MAX_BUNDLES,
    MAX_VARIANTS,
    Bundles,
    memory_for_a_row,
    walk,
    walk_spilled,
)


class Bundle(NamedTuple):
    columns: HostArray
    variants: HostArray


class Layer(NamedTuple):
    """One launch."""

    bundles: Bundles
    stride: int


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
        stride = memory_for_a_row(len(columns), len(members), width, packed.n_channels)
        layers.append(Layer(Bundles(*(device.put(a, np.int32) for a in arrays)), stride))
    return layers


def run_layer(
    device: Device,
    workspace: Workspace,
    trees: Trees,
    layer: Layer,
    data: tuple[Array, int, Array, Array],
) -> None:
    """`data` is the kernel's bins, first row, donors and sums."""
    n_rows = len(data[-1])
    # A GPU wants several blocks on each multiprocessor, and the CPU many rows for each tree.
    fitting = device.team_memory // (2 if isinstance(device, Gpu) else 1) // layer.stride
    bits = min(max(fitting, 1).bit_length(), n_rows.bit_length(), 9) - 1
    arguments = layer.stride, bits, trees, layer.bundles, *data
    n_blocks, size = math.ceil(n_rows / (1 << bits)), layer.stride << bits
    device.run_with_memory((walk, walk_spilled), n_blocks, arguments, size, workspace)


def walking_bytes(
    packed: Packed, n_columns: int, n_variants: int, device: Device, n_rows: int
) -> int:
    """An upper bound, where the widest feature has `n_columns`."""
    largest = memory_for_a_row(n_columns, 1, min(n_variants, MAX_VARIANTS), packed.n_channels)
    whole = memory_for_a_row(n_columns * n_variants, n_variants, 2, packed.n_channels) * n_rows
    return device.memory_bytes(max(largest, min(whole, device.team_memory)), n_rows)
