"""Each forest kernel's rough time for one row on one core, in nanoseconds.

The factors were fitted to boosters of depth 6 to 12 and to unpruned forests, on 9 to 100 columns.
They only have to rank the kernels.
"""

import math
from collections.abc import Sequence

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest.steps import ROWS
from gpu_pfi_kernels.forest.walk import MAX_VARIANTS

CPU_CACHE_BYTES = 1 << 24
"""About a last-level cache. `steps` takes twice as long once its tables outgrow that."""

OPERATION = 0.2
"""One operation of `steps`, for one channel."""

GPU_WALK = 9
"""On a GPU `walk` must win by this factor, since its lanes diverge and its lists are in memory."""


def kernel_nanoseconds(
    packed: Packed, features: Sequence[HostArray], n_repeats: int, gpu: bool
) -> dict[str, float]:
    """The time with each kernel for the single columns, and `walk` for the features of several."""
    trees, depth = packed.trees, _usual_depth(packed)
    n_trees, (n_leaves, width) = len(trees.first_channel), trees.values.shape
    slots = len(packed.cuts) * packed.n_channels
    # A path that tests a column again needs more operations, and more descents.
    again = 0 if gpu else depth / (len(packed.columns) + 2)
    operations = len(packed.nodes) * (0.8 + again * depth / 7) + 2 * packed.category_jumps
    slowdown = 1 if 4 * ROWS * len(packed.cuts) < CPU_CACHE_BYTES else 2
    # At a category node, `trace` descends once for each bin.
    descents = (1 + 2 * again**2) * (1 + len(trees.sets) / n_leaves)

    def walking(some: Sequence[HostArray]) -> float:
        if gpu:
            return GPU_WALK * _walk(packed, some, max(n_repeats, 10))
        return _walk(packed, some, n_repeats)

    groups = walking([columns for columns in features if len(columns) > 1])
    return {
        "walk": walking(features),
        "trace": groups + n_trees * (4 * depth**2 + depth * width + 5) * descents + 1.3 * slots,
        "steps": groups + slowdown * (OPERATION * operations * width + 0.5 * slots),
    }


def most_jumps(packed: Packed, features: Sequence[HostArray], n_repeats: int) -> list[float]:
    """For each feature, the jumps of `steps` that would take as long as walking it as a group."""
    own_path = _walk(packed, [packed.columns[:0]], n_repeats)
    shared = own_path * (1 - 1 / max(sum(len(columns) > 1 for columns in features), 1))
    jump = 2 * OPERATION * packed.trees.values.shape[1]
    return [(_walk(packed, [columns], n_repeats) - shared) / jump for columns in features]


def _usual_depth(packed: Packed) -> float:
    """Real trees are deeper than balanced ones."""
    return 1.2 * math.log2(len(packed.trees.values) / len(packed.trees.first_channel))


def _walk(packed: Packed, features: Sequence[HostArray], n_repeats: int) -> float:
    """The rows' own paths, and the descents from that share of their nodes that test a feature."""
    if not features:
        return 0.0
    depth, width = _usual_depth(packed), packed.trees.values.shape[1]
    tested = int(packed.splits_on[np.concatenate(features)].sum())
    share = tested / max(len(packed.nodes) - len(packed.trees.values) + 1, 1)
    launches = math.ceil(n_repeats / MAX_VARIANTS)
    # Donors share most of their ways, so ten cost about two and a half times as much as one.
    descents = (2 * depth**2 + depth * (2 + width)) * (n_repeats / launches / 10) ** 0.4
    return float(launches * len(packed.trees.first_channel) * (10 + 4 * depth + share * descents))
