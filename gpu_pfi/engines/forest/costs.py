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
from gpu_pfi_kernels.forest.trace import LONGEST_RUN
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
    width, slots = trees.values.shape[1], len(packed.cuts) * packed.n_channels
    # A path that tests a column again needs more operations, and more descents.
    again = 0 if gpu else depth / (len(packed.columns) + 2)
    operations = len(packed.nodes) * (0.8 + again * depth / 7) + 2 * packed.category_jumps
    slowdown = 1 if 4 * ROWS * len(packed.cuts) < CPU_CACHE_BYTES else 2
    # At a category node, `trace` descends once for each run of bins that go the same way.
    runs = packed.category_jumps + len(trees.sets) / LONGEST_RUN
    descents = (1 + 2 * again**2) * (1 + runs / len(trees.values))

    groups = _walk(packed, [columns for columns in features if len(columns) > 1], n_repeats, gpu)
    times = {
        "walk": _walk(packed, features, n_repeats, gpu),
        "trace": groups + _trace(packed) * descents + 1.3 * slots,
    }
    if not gpu:
        times["steps"] = groups + slowdown * (OPERATION * operations * width + 0.5 * slots)
    return times


def most_jumps(
    packed: Packed, features: Sequence[HostArray], n_repeats: int, gpu: bool
) -> list[float]:
    """For each feature, the jumps of its step function that take as long as walking it."""
    own_path = _walk(packed, [packed.columns[:0]], n_repeats, gpu)
    shared = own_path * (1 - 1 / max(sum(len(columns) > 1 for columns in features), 1))
    n_leaves, width = packed.trees.values.shape
    jump = _trace(packed) / n_leaves if gpu else 2 * OPERATION * width
    return [(_walk(packed, [columns], n_repeats, gpu) - shared) / jump for columns in features]


def lopsidedness(packed: Packed) -> float:
    """How many times longer than estimated `trace` and `walk` may take, in trees like chains."""
    return max(packed.depth / 2 / max(_usual_depth(packed), 1), 1) ** 2


def _trace(packed: Packed) -> float:
    """With one descent from each node of the rows' own paths."""
    depth, trees = _usual_depth(packed), packed.trees
    return float(len(trees.first_channel) * (4 * depth**2 + depth * trees.values.shape[1] + 5))


def _usual_depth(packed: Packed) -> float:
    """Real trees are deeper than balanced ones."""
    return 1.2 * math.log2(len(packed.trees.values) / len(packed.trees.first_channel))


def _walk(packed: Packed, features: Sequence[HostArray], n_repeats: int, gpu: bool) -> float:
    """The rows' own paths, and the descents from that share of their nodes that test a feature."""
    if not features:
        return 0.0
    if gpu:
        return GPU_WALK * _walk(packed, features, max(n_repeats, 10), False)
    depth, width = _usual_depth(packed), packed.trees.values.shape[1]
    tested = int(packed.splits_on[np.concatenate(features)].sum())
    share = tested / max(len(packed.nodes) - len(packed.trees.values) + 1, 1)
    launches = math.ceil(n_repeats / MAX_VARIANTS)
    # Donors share most of their ways, so ten cost about two and a half times as much as one.
    descents = (2 * depth**2 + depth * (2 + width)) * (n_repeats / launches / 10) ** 0.4
    return float(launches * len(packed.trees.first_channel) * (10 + 4 * depth + share * descents))
