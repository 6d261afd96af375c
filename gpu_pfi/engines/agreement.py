"""Whether two predictions of the same rows differ by no more than a model's rounding."""

from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, namespace

DIGITS_KEPT = 0.55
"""The share of a dtype's digits that must agree. Sums of thousands of terms lose the others."""

LAST_BITS = 256
"""In units of the last place: how far the order of such a sum can move it."""


def agree(first: Array, second: Array, precision: Any = None, by_size: bool = False) -> bool:
    """Both are shaped (rows, outputs). `precision` is the dtype that the model computes in.

    An error is judged against the spread of its output, since that is what importances are made
    of. Against the predictions' size, a large constant in them would excuse any error.
    `by_size` allows that, to tell a model's own rounding from a fault.
    """
    xp = namespace(first)
    if first.shape != second.shape or first.dtype.kind != "f":
        return bool(xp.array_equal(first, second))
    epsilon = max(
        float(np.finfo(each).eps) for each in (first.dtype, second.dtype, precision or float)
    )
    finite = xp.isfinite(first)
    same = (first == second) | (xp.isnan(first) & xp.isnan(second))
    with np.errstate(invalid="ignore", over="ignore"):
        values = xp.where(finite, first, 0)
        allowed = _allowed_errors(values, epsilon) + by_size * LAST_BITS * epsilon * abs(values)
        return bool((same | (finite & (abs(first - second) <= allowed))).all())


def _allowed_errors(values: Array, epsilon: float) -> Array:
    xp, lowest, highest = namespace(values), values.min(axis=0), values.max(axis=0)
    away = abs(values - xp.sort(values, axis=0)[len(values) // 2])
    # The median of the distances that are not 0, so that a few huge values excuse no others.
    middle = (len(values) + (away == 0).sum(axis=0) - 1) // 2
    usual = xp.take_along_axis(xp.sort(away, axis=0), middle[None], axis=0)
    # Rounding grows with the terms of a sum, which may be far larger than its result.
    share, last_bits = epsilon**DIGITS_KEPT, LAST_BITS * epsilon * abs(values)
    allowed = xp.maximum(share * xp.maximum(away, 100 * usual), last_bits)
    # Probabilities may nearly all be tiny, and then their usual distance is no measure.
    allowed = xp.where((lowest >= 0) & (highest <= 1), np.inf, allowed)
    # An output with no spread at all has only its last bits to differ in.
    return xp.where(highest > lowest, xp.minimum(allowed, share * (highest - lowest)), last_bits)
