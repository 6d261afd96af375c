"""libsvm's predictions from margins for pairs of classes, shaped (variants, pairs, rows).

The pairs run (0, 1), (0, 2), ..., (1, 2), ..., and a margin of 0 or more favours the second.
"""

import math
from itertools import combinations

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of

LEAST_PROBABILITY, TOLERANCE, MOST_SWEEPS = 1e-7, 0.005, 100
"""libsvm's own. Its iteration stops so early that the exact solution would not agree with it."""

ROWS_AT_ONCE = {"numpy": 1 << 12, "cupy": 1 << 20}


def _n_classes(margins: Array) -> int:
    return math.isqrt(2 * margins.shape[1]) + 1


def _tally(for_first: Array, for_second: Array) -> Array:
    """For each class, the sum over its pairs of what they give it."""
    n_classes = _n_classes(for_first)
    sums = namespace(for_first).zeros((len(for_first), n_classes, for_first.shape[2]))
    for pair, (first, second) in enumerate(combinations(range(n_classes), 2)):
        sums[:, first] += for_first[:, pair]
        sums[:, second] += for_second[:, pair]
    return sums


def decisions(margins: Array) -> Array:
    """Each class's votes, plus less than a third for its summed margins."""
    sums = _tally(-margins, margins)
    return _tally(margins <= 0, margins > 0) + sums / (3 * (abs(sums) + 1))


def labels(margins: Array, break_ties: bool) -> Array:
    scores = decisions(margins) if break_ties else _tally(margins < 0, margins >= 0)
    return scores.argmax(axis=1)[:, None].astype(np.int32)


def probabilities(margins: Array, slopes: HostArray, offsets: HostArray) -> Array:
    """From each pair's sigmoid, which is the chance of its first class.

    It rounds where libsvm does. Rows far from all support vectors differ only in their last bits,
    and those then decide their ranks.
    """
    xp, (n_variants, n_pairs, n_rows) = namespace(margins), margins.shape
    margins *= to_device_of(slopes[:, None], margins)
    margins += to_device_of(offsets[:, None], margins)
    odds = xp.exp(-abs(margins))
    chances = (xp.where(margins > 0, 1, odds) / (1 + odds)).swapaxes(0, 1).reshape(n_pairs, -1)
    xp.clip(chances, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY, out=chances)
    coupled = xp.empty((_n_classes(margins), n_variants * n_rows))
    step = ROWS_AT_ONCE["numpy" if xp is np else "cupy"]
    for start in range(0, chances.shape[1], step):
        _couple(chances[:, start : start + step], coupled[:, start : start + step])
    return xp.ascontiguousarray(coupled.reshape(-1, n_variants, n_rows).swapaxes(0, 1))


def _couple(chances: Array, out: Array) -> None:
    """Wu, Lin and Weng's second method: the probabilities p that minimise p'Qp, found one class
    at a time. Sums over classes are Python's, so that equal rows get equal bits."""
    xp, (n_classes, n_rows) = namespace(out), out.shape
    matrix = xp.zeros((n_classes, n_classes, n_rows))
    for chance, (first, second) in zip(chances, combinations(range(n_classes), 2), strict=True):
        matrix[first, first] += (1 - chance) ** 2
        matrix[second, second] += chance**2
        matrix[first, second] = matrix[second, first] = chance * (chance - 1)
    rows, shares = xp.arange(n_rows), xp.full(out.shape, 1 / n_classes)
    for _ in range(max(MOST_SWEEPS, n_classes)):
        slopes: Array = sum(matrix[at] * shares[at] for at in range(n_classes))
        level: Array = sum(slopes * shares)
        going = xp.flatnonzero(abs(slopes - level).max(axis=0) >= TOLERANCE / n_classes)
        if len(going) < len(rows):
            out[:, rows] = shares
            parts = rows, matrix, shares, slopes, level
            rows, matrix, shares, slopes, level = (part.take(going, axis=-1) for part in parts)
        if not len(rows):
            return
        for at in range(n_classes):
            move = (level - slopes[at]) / matrix[at, at]
            total = 1 + move
            level = (level + move * (move * matrix[at, at] + 2 * slopes[at])) / total / total
            slopes = (slopes + move * matrix[at]) / total
            shares[at] += move
            shares /= total
    out[:, rows] = shares
