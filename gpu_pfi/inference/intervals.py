"""Intervals and p-values that allow for skewed, heavy-tailed and rare effects, or are withheld.

Each end is the furthest of three: Student's t with Hall's correction for skewness, Student's t
for the few rows of a rare class or of great weight, and room for rows that the sample missed.
A p-value inverts the lower end, so it is the largest of three.
The constants come from the simulations of `benchmarks/coverage.py`.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.inference.evidence import Evidence, gather_evidence
from gpu_pfi.inference.row_effects import Influence
from gpu_pfi.metrics.base import Scorer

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

    p_values: HostArray

    reasons: dict[int, str]
    """The reason for each feature whose interval is withheld."""

    evidence: Evidence

    def as_fields(self, features: Sequence[Hashable]) -> dict[str, Any]:
        """Return them under the names that a `Result` has for them."""
        return {
            "interval": self.difference,
            "ratio_interval": self.ratio,
            "interval_reasons": {features[at]: why for at, why in self.reasons.items()},
            "_p_values": self.p_values,
            "_evidence": np.array(self.evidence),
        }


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
    evidence, reason = gather_evidence(scorer, importances, influences)
    withheld = dict.fromkeys(influences, reason) if reason else {}
    return intervals_of(evidence, importances, loss, confidence, withheld)


def intervals_of(
    evidence: Evidence,
    importances: HostArray,
    loss: float,
    confidence: float,
    withheld: Mapping[int, str],
) -> Intervals:
    """`withheld` has the reasons that are already known."""
    difference, ratio = np.zeros((len(importances), 2)), np.ones((len(importances), 2))
    p_values, reasons = np.ones(len(importances)), dict(withheld)
    run = [at for at in np.flatnonzero(evidence.used).tolist() if at not in reasons]
    if run:
        of_run = Evidence(*np.array(evidence)[:, run])
        with np.errstate(all="ignore"):  # What is not finite is withheld.
            difference[run], ratio[run] = _bounds(of_run, importances[run], loss, confidence)
            p_values[run] = _p_values(of_run, importances[run])
    for at in run:
        bounded = evidence.largest_loss[at] < math.inf
        if reason := _no_evidence(evidence.n_changed[at], bounded, *difference[at].tolist()):
            reasons[at] = reason
    difference[list(reasons)] = ratio[list(reasons)] = p_values[list(reasons)] = np.nan
    return Intervals(difference, ratio if loss > 0 else None, p_values, reasons, evidence)


def _bounds(
    evidence: Evidence, importances: HostArray, loss: float, confidence: float
) -> tuple[HostArray, HostArray]:
    """Return the intervals of the differences and of the ratios, each (features, 2).

    An interval reaches a multiple of the standard error from the estimate, but at least as far as
    a few missed rows could move it. A bounded loss then limits it.
    """
    # A kind of row that is absent from a sample may be this common, in rows: 3 at 95%.
    least = -math.log1p(-confidence) * _one_missed_row(evidence)

    def ends(error: HostArray, skewness: HostArray, freedom: HostArray) -> HostArray:
        quantiles = _quantiles(skewness, freedom, evidence.rows, evidence.few, confidence)
        quantiles[:, 1] *= evidence.stretch
        reach = np.maximum(error[:, None] * quantiles, least)
        return np.asarray(importances[:, None] + reach * [-1, 1])

    limit = np.maximum(evidence.largest_loss, abs(importances))[:, None]
    difference = ends(evidence.error, evidence.skewness, evidence.freedom).clip(-limit, limit)
    changes = ends(evidence.ratio_error, evidence.ratio_skewness, evidence.ratio_freedom)
    ratio = np.maximum(1 + changes / (loss if loss > 0 else 1), 0)
    # A ratio is above 1 just when the difference is above 0, so the two ends must agree on that.
    return difference, np.where(difference > 0, np.maximum(ratio, 1), np.minimum(ratio, 1))


def _one_missed_row(evidence: Evidence) -> HostArray:
    """(features, 2): the room below and above the estimate for each row that may be missed."""
    unknown = np.maximum(evidence.zero_one, evidence.n_changed < FEWEST_CHANGED)
    seen = MISSED_ROWS * np.column_stack([evidence.fall, evidence.rise])
    return np.asarray(np.maximum(seen, (unknown * evidence.largest_effect)[:, None]))


def _quantiles(
    skewness: HostArray, freedom: HostArray, n_rows: HostArray, few: HostArray, confidence: float
) -> HostArray:
    """(features, 2): how many standard errors an interval reaches below and above the estimate."""
    from scipy.special import stdtrit

    level = 0.5 + confidence / 2
    t = stdtrit(np.minimum(freedom, n_rows - 1), level)[:, None]
    # Noise in y can hide a weak feature's skewness, but not the weight of its tails. So the upper
    # end allows for the skewness that would explain any kurtosis beyond the usual.
    hidden = np.sqrt(np.maximum(2 / freedom - (USUAL_KURTOSIS - 1) / n_rows, 0))
    towards = np.column_stack([-skewness, np.maximum(skewness, hidden)])
    product = np.minimum(_widened(towards) * t, HALL_PEAK)
    # This is the inverse of Hall's cubic, 3 (1 - root) / skewness, in a form that holds at 0 too.
    root = np.cbrt(1 - product)
    return np.asarray(np.maximum(3 * t / (1 + root + root * root), stdtrit(few, level)[..., None]))


def _widened(skewness: HostArray) -> HostArray:
    return np.asarray(np.where(skewness > 0, SKEWNESS_FACTOR, 1) * skewness)


def _p_values(evidence: Evidence, importances: HostArray) -> HostArray:
    """Half of one minus the confidence at which `_bounds` puts the lower end on 0."""
    from scipy.special import stdtr

    z = np.where(importances == 0, 0, importances / evidence.error)
    # Hall's cubic, whose factor stays at 1/4 from `HALL_PEAK` on.
    third = np.minimum(np.nan_to_num(_widened(-evidence.skewness) * z / 3), 4 * HALL_PEAK / 3)
    t = z * (1 - third + third * third / 3)
    skewed = stdtr(np.minimum(evidence.freedom, evidence.rows - 1), -t)
    missed = np.where(importances > 0, np.exp(-importances / _one_missed_row(evidence)[:, 0]), 1)
    return np.asarray(np.maximum.reduce([skewed, stdtr(evidence.few, -z), missed / 2]))


def _no_evidence(n_changed: float, bounded: bool, lower: float, upper: float) -> str | None:
    """Return the reason why this feature has no interval, or None."""
    if not math.isfinite(upper - lower):
        return "Its changes in loss are too large or too small to square. Rescale y or the weights."
    if not bounded and not n_changed:
        return (
            "No shuffle changed any row's loss: the model ignores the feature, or uses it only in "
            "rows that are too rare to be among these. Pass more rows to look for them."
        )
    if not bounded and n_changed < FEWEST_CHANGED:
        return (
            f"The shuffles changed the loss of fewer than {FEWEST_CHANGED} rows or clusters. Pass "
            "more rows, or more n_repeats."
        )
    if lower == upper:
        return "The metric does not vary with these rows, as when y is constant. Pass other rows."
    return None
