"""Rough times of the forest kernels, on one core for one row. They only rank the kernels."""

import math

from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest.steps import ROWS

CACHED_BYTES = 1 << 24


def _usual_depth(packed: Packed) -> float:
    return 1.2 * math.log2(len(packed.trees.values) / len(packed.trees.first_channel))


def descent_nanoseconds(packed: Packed) -> dict[str, float]:
    """Of `walk` and `trace`."""
    trees = packed.trees
    n_trees, width = len(trees.first_channel), trees.values.shape[1]
    depth = _usual_depth(packed)
    # At a category node, `trace` descends once for each bin.
    descents = 1 + len(trees.sets) / len(trees.values)
    slots = len(packed.cuts) * packed.n_channels
    return {
        "walk": n_trees * (3 * depth**2 + depth * (25 + 3 * width) + 5),
        "trace": n_trees * (3 * depth**2 + depth * (10 + width) + 5) * descents + slots,
    }


def steps_nanoseconds(packed: Packed) -> float:
    operations = len(packed.nodes) * (1 + _usual_depth(packed) / 8) + 2 * packed.category_jumps
    operations *= packed.trees.values.shape[1]
    cached = 0.13 * operations + 0.25 * len(packed.cuts) * packed.n_channels
    return float(cached if 4 * ROWS * len(packed.cuts) < CACHED_BYTES else 2 * cached)
