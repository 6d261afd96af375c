"""The evidence of several held-out folds, as that of their weighted mean."""

from collections.abc import Sequence

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.inference.evidence import Evidence

SHARED_TRAINING = 1.4, 2.0
"""The variance for an interval's lower and upper end, over that of independent folds.

Each fold's rows train the other folds' models, which doubles the variance of a useless feature's
importance. But its mistakes lean below 0, since what is chance in one fold is opposed in the rest.
So the lower end, which decides a selection, needs less. `benchmarks/selection.py` checks both.
"""


def overlap(units: Sequence[HostArray], weights: Sequence[HostArray]) -> float:
    """How many times the variance of disjoint folds these have: r for r repeats of k folds.

    For each fold, `units` has its rows' numbers, or their clusters', and `weights` their weights.
    A unit is taken to have the same effect in each of its folds, which is the worst case.
    """
    total, squares = np.zeros(max(int(each.max()) for each in units) + 1), 0.0
    largest = max(each.max() for each in weights)
    for own_units, own_weights in zip(units, weights, strict=True):
        own = np.bincount(own_units, own_weights / largest, len(total))
        total, squares = total + own, squares + float((own * own).sum())
    return float((total * total).sum()) / squares


def pooled_evidence(folds: Sequence[Evidence], shares: HostArray, repeats: float) -> Evidence:
    """`shares` are the folds' weights in the mean, and `repeats` is their `overlap`."""
    each, weights = Evidence(*np.stack(folds, axis=1)), shares[:, None]
    below, above = SHARED_TRAINING if len(folds) > 1 else (1, 1)

    def moments(
        errors: HostArray, skewness: HostArray, freedom: HostArray
    ) -> tuple[HostArray, HostArray, HostArray]:
        """Cumulants add. Satterthwaite's formula gives the degrees of freedom."""
        error = np.hypot.reduce(weights * errors)
        parts = weights * errors / np.where(error > 0, error, 1)
        return (
            error * (below * repeats) ** 0.5,
            (parts**3 * skewness).sum(axis=0) * repeats**0.5,
            1 / (parts**4 / freedom).sum(axis=0) / repeats,
        )

    def of_one_row(effects: HostArray) -> HostArray:
        return np.asarray((weights * effects).max(axis=0) * repeats)

    with np.errstate(divide="ignore", invalid="ignore"):  # What is not finite is withheld.
        variances = weights * weights / each.rows
        rows = 1 / variances.sum(axis=0)
        few = 1 / ((variances * rows) ** 2 / each.few).sum(axis=0)
        difference = moments(each.error, each.skewness, each.freedom)
        ratio = moments(each.ratio_error, each.ratio_skewness, each.ratio_freedom)
    return Evidence(
        each.used.max(axis=0),
        *difference,
        *ratio,
        stretch=each.stretch[0] * (above / below) ** 0.5,
        fall=of_one_row(each.fall),
        rise=of_one_row(each.rise),
        n_changed=each.n_changed.sum(axis=0) / repeats,
        rows=rows / repeats,
        few=np.maximum(few / repeats, 1),
        largest_loss=each.largest_loss.max(axis=0),
        largest_effect=of_one_row(each.largest_effect),
        zero_one=each.zero_one.max(axis=0),
    )
