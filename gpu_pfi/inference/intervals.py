"""Confidence intervals that allow for skewed, heavy-tailed and rare effects, or are withheld.

Each end is the furthest of three: Student's t with Hall's correction for skewness, Student's t
for the few rows of a rare class or of great weight, and room for rows that the sample missed.
The constants come from the simulations of `benchmarks/coverage.py`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.inference.row_effects import Influence, Moments
from gpu_pfi.inference.sample_size import SampleSize, sample_size, too_few_rows
from gpu_pfi.metrics.base import RowLosses, Scorer

FEWEST_CHANGED = 5
"""Fewer changes in loss say nothing of how large a change can be."""

SKEWNESS_FACTOR = 1.3
"""The samples whose estimate falls short lack the tail, and so understate the skewness too."""

USUAL_KURTOSIS = 9
"""The kurtosis of a product of two normal variables, such as a feature and an error."""

HALL_PEAK = 9 / 8
"""Hall's quantile is furthest out where skewness times t is this, and comes back beyond it."""

MISSED_ROWS = np.array([1, 5 / 3])
"""The room for missed rows below and above the estimate, as multiples of the rule of three.
Losses have a floor and no ceiling, so missed rows more often raise an importance."""


class Intervals(NamedTuple):
    difference: HostArray
    """(features, 2); NaN where withheld."""

    ratio: HostArray | None
    """The same for shuffled loss over baseline loss, if there is a baseline loss."""

    reasons: dict[int, str]
    """The reason for each feature whose interval is withheld."""


def confidence_intervals(
    scorer: Scorer,
    importances: HostArray,
    influences: Mapping[int, Influence],
    loss: float,
    confidence: float,
) -> Intervals:
    """Return each feature's interval, or the reason why the rows bear none.

    `influences` lacks the features that cannot change a prediction, whose interval is [0, 0].
    `loss` is the baseline's distance from the metric's best value.
    """
    assert isinstance(scorer, RowLosses)
    difference, ratio = np.zeros((len(importances), 2)), np.ones((len(importances), 2))
    size, reasons = sample_size(scorer), {}
    run = list(influences)
    if reason := too_few_rows(scorer, size):
        reasons = dict.fromkeys(run, reason)
    elif run:
        with np.errstate(invalid="ignore", over="ignore"):  # What is not finite is withheld.
            difference[run], ratio[run] = _bounds(
                scorer, size, importances[run], list(influences.values()), loss, confidence
            )
        bounded = scorer.largest_loss is not None
        for feature, influence in influences.items():
            if reason := _no_evidence(influence, bounded, *difference[feature].tolist()):
                reasons[feature] = reason
    difference[list(reasons)] = ratio[list(reasons)] = np.nan
    return Intervals(difference, ratio if loss > 0 else None, reasons)


def _bounds(
    losses: RowLosses,
    size: SampleSize,
    importances: HostArray,
    influences: list[Influence],
    loss: float,
    confidence: float,
) -> tuple[HostArray, HostArray]:
    """Return the intervals of the differences and of the ratios, each (features, 2).

    An interval reaches a multiple of the standard error from the estimate, but at least as far as
    a few missed rows could move it. A bounded loss then limits it.
    """
    of_differences, of_ratios, falls, rises, n_changed = zip(*influences, strict=True)
    # A kind of row that is absent from a sample may be this common, in rows: 3 at 95%.
    missed = -math.log1p(-confidence)
    # Rows that all have the same effect have no spread, yet one with none may have been missed.
    one_row = np.maximum(np.column_stack([falls, rises]), abs(importances)[:, None] / size.rows)
    least = missed * MISSED_ROWS * one_row
    if losses.largest_loss is not None:
        # One more row moves the importance once as a receiver and once as a donor.
        receivers = size.rare_rows if losses.pairwise else size.rows
        largest_effect = losses.largest_loss * (1 / receivers + 1 / size.rows)
        unknown = losses.zero_one | (np.array(n_changed) < FEWEST_CHANGED)
        least[unknown] = np.maximum(least[unknown], missed * largest_effect)

    # Every pair holds a row of the rarer class, so those rows are a pairwise metric's sample.
    n_rows = min(size.rows, size.rare_rows) if losses.pairwise else size.rows
    # The squared errors have the correction n / (n - 1) of all rows, and need that of these.
    correction = math.sqrt(n_rows / (n_rows - 1) * (1 - 1 / size.n_rows))
    # The spread among a few rows may be small by chance, and then the kurtosis does not show them.
    few = min(size.heavy_rows + 1, size.rows - 1)
    if not losses.zero_one:
        few = min(few, max(size.rare_rows - 1, 1))

    def ends(moments: tuple[Moments, ...]) -> HostArray:
        error, skewness, freedom = np.array(moments).T
        quantiles = _quantiles(skewness, freedom, size.rows, few, confidence)
        reach = np.maximum(correction * error[:, None] * quantiles, least)
        return np.asarray(importances[:, None] + reach * [-1, 1])

    difference = ends(of_differences)
    if losses.largest_loss is not None:
        limit = np.maximum(losses.largest_loss, abs(importances))[:, None]
        difference = difference.clip(-limit, limit)
    ratio = np.maximum(1 + ends(of_ratios) / (loss if loss > 0 else 1), 0)
    # A ratio is above 1 just when the difference is above 0, so the two ends must agree on that.
    return difference, np.where(difference > 0, np.maximum(ratio, 1), np.minimum(ratio, 1))


def _quantiles(
    skewness: HostArray, freedom: HostArray, n_rows: float, few: float, confidence: float
) -> HostArray:
    """(features, 2): how many standard errors an interval reaches below and above the estimate."""
    from scipy.special import stdtrit

    level = 0.5 + confidence / 2
    t = stdtrit(np.minimum(freedom, n_rows - 1), level)[:, None]
    # Noise in y can hide a weak feature's skewness, but not the weight of its tails. So the upper
    # end allows for the skewness that would explain any kurtosis beyond the usual.
    hidden = np.sqrt(np.maximum(2 / freedom - (USUAL_KURTOSIS - 1) / n_rows, 0))
    towards = np.column_stack([-skewness, np.maximum(skewness, hidden)])
    product = np.minimum(np.where(towards > 0, SKEWNESS_FACTOR, 1) * towards * t, HALL_PEAK)
    # This is the inverse of Hall's cubic, 3 (1 - root) / skewness, in a form that holds at 0 too.
    root = np.cbrt(1 - product)
    return np.asarray(np.maximum(3 * t / (1 + root + root * root), stdtrit(few, level)))


def _no_evidence(influence: Influence, bounded: bool, lower: float, upper: float) -> str | None:
    """Return the reason why this feature has no interval, or None."""
    if not math.isfinite(upper - lower):
        return "Its changes in loss are too large or too small to square. Rescale y or the weights."
    if not bounded and not influence.n_changed:
        return (
            "No shuffle changed any row's loss: the model ignores the feature, or uses it only in "
            "rows that are too rare to be among these. Pass more rows to look for them."
        )
    if not bounded and influence.n_changed < FEWEST_CHANGED:
        return (
            f"The shuffles changed the loss of fewer than {FEWEST_CHANGED} rows. Pass more rows, "
            "or more n_repeats."
        )
    if lower == upper:
        return "The metric does not vary with these rows, as when y is constant. Pass other rows."
    return None
