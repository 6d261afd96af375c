"""Prepares and launches the `trace` kernel, for features of one column."""

import math
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device, Workspace
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest.trace import MOST_LANES, Tables, find_stretches, trace, trace_spilled
from gpu_pfi_kernels.forest.trees import Trees


class Layer(NamedTuple):
    """One launch."""

    tables: Tables
    size: int
    lanes: int


def plan_layers(
    packed: Packed, n_bins: HostArray, lookups: HostArray, device: Device
) -> list[Layer]:
    """`lookups` has a row for each variant: its number, its column or -1, and its source."""
    trees, ordinary = packed.trees, np.diff(packed.first_cut) + 1
    if (device, "stretches") not in packed.cache:
        nodes = packed.nodes
        stretches, parents = np.zeros((len(nodes), 2), np.int32), np.full(len(nodes), -1, np.int32)
        find_stretches(nodes, ordinary, parents, stretches)
        packed.cache[device, "stretches"] = device.put(stretches.view(np.int64)[:, 0])
    width = trees.values.shape[1]
    first_tree = np.searchsorted(trees.first_channel, np.arange(0, packed.n_channels + 1, width))
    n_trees = int(np.diff(first_tree).max())
    lanes = max(128, 32 * math.ceil(n_trees / math.ceil(n_trees / MOST_LANES) / 32))
    missing_bin = np.where(n_bins > ordinary, ordinary, -1)

    layers, left = [], np.unique(lookups[:, 1])
    while len(left):
        ends = np.cumsum(np.where(left < 0, 0, n_bins[left] + 1))
        # Layers of even size let more teams run at once than full ones and a remainder would.
        room = device.team_memory // width - 1
        even = min(room, ends[-1] / math.ceil(max(ends[-1], 1) / max(room, 1)) + n_bins.max())
        count = max(1, int(np.searchsorted(ends, even, "right")))
        mine, columns, left = np.isin(lookups[:, 1], left[:count]), left[:count], left[count:]
        starts = np.append(0, ends[:count][columns >= 0])
        first_slot = np.full(len(n_bins), -1)
        first_slot[columns[columns >= 0]] = starts[:-1]
        arrays = first_tree, first_slot, missing_bin, starts, *lookups[mine].T
        tables = Tables(
            packed.cache[device, "stretches"], *(device.put(a, np.int32) for a in arrays)
        )
        layers.append(Layer(tables, width * (int(starts[-1]) + 1), lanes))
    return layers


def run_layer(
    device: Device,
    workspace: Workspace,
    trees: Trees,
    layer: Layer,
    data: tuple[Array, int, Array, Array],
) -> None:
    """`data` is the kernel's bins, first row, donors and sums."""
    tables, xp, (bins, _, donors, sums) = layer.tables, device.xp, data
    fixed = xp.empty(0, np.int32)
    if donors.shape[1] == 1:
        slots = tables.first_slot[tables.columns] + bins[donors[tables.sources, 0], tables.columns]
        fixed = xp.where(tables.columns < 0, tables.starts[-1], slots)
    arguments = trees, tables, fixed, *data
    device.run_with_memory(
        (trace, trace_spilled), len(sums), arguments, layer.size, workspace, layer.lanes
    )


def tracing_bytes(packed: Packed, n_bins: HostArray, device: Device, n_rows: int) -> int:
    width = packed.trees.values.shape[1]
    largest, whole = width * (int(n_bins.max()) + 2), width * (int(n_bins.sum()) + len(n_bins) + 1)
    return device.memory_bytes(max(largest, min(whole, device.team_memory)), n_rows)
