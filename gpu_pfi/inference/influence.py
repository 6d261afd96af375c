"""How much each row moves a feature's importance, summarised for an interval.

A row counts twice: it receives donors' values, and it gives its own. The estimate's variance is
that of the sum of a row's mean effects in both roles. With few repeats that sum holds each pair's
own noise twice, so the variance of one pair over the number of repeats is taken off again.
"""

import math
from typing import NamedTuple

from gpu_pfi.backend.arrays import Array
from gpu_pfi.data.targets import Targets
from gpu_pfi.inference.row_effects import RowEffects
from gpu_pfi.metrics.base import RowLosses

ROUNDING = 1e-10
"""Changes below this share of the mean loss are what sums in another order leave behind."""

SMALLEST = 1e-140
"""The squares of smaller effects lose their digits in float64."""


class Moments(NamedTuple):
    """The distribution of an estimate, as that of a sum of the rows' influences."""

    error: float
    """The standard error."""

    skewness: float

    degrees_of_freedom: float
    """Of the squared error: 2n / (kurtosis - 1), which is few when a few rows carry it."""


class Influence(NamedTuple):
    """What the rows say about one feature, in the metric's units."""

    difference: Moments

    ratio: Moments
    """Of the importance over the baseline loss, times that loss."""

    largest_fall: float
    """The most that one row takes from the importance as a receiver, plus the most as a donor."""

    largest_rise: float

    n_changed: int
    """How many rows' losses changed."""


class RowInfluences:
    """Summarises features' `RowEffects` against one baseline, in a few passes over the rows."""

    def __init__(self, losses: RowLosses, targets: Targets, baseline: Array, loss: float) -> None:
        """`baseline` has each row's loss, and `loss` is the metric's distance from its best."""
        self._losses, self._targets, self._baseline = losses, targets, baseline
        self._centre = self._weighted(losses.centre)
        mean = losses.mean_change(float(targets.mean(baseline)))
        self._rounding = ROUNDING * abs(mean) * targets.total_weight / targets.n_rows
        # The baseline loss is minus the importance of a change that takes away every row's loss.
        slope, own = losses.slopes(baseline, -mean)
        # The rows' losses of several targets may be their sum, where the metric is their mean.
        unit = mean if targets.n_targets > 1 else loss
        self._on_loss = self._weighted(slope * (baseline - mean * losses.centre) - own)
        """Each row's influence on the baseline loss, as a share of it."""
        self._on_loss *= 1 / unit if unit > 0 else 0.0

    def summarise(self, effects: RowEffects, importance: float, n_repeats: int) -> Influence:
        losses, targets, n_rows = self._losses, self._targets, self._targets.n_rows
        received = self._weighted(effects.received)
        change = losses.mean_change(float(received.sum()) / targets.total_weight)
        slope, own = losses.slopes(self._baseline, change)
        n_changed = int(targets.device.xp.count_nonzero(abs(received) > self._rounding))

        # Each role's part in a row's influence, times the total weight. Their means are 0.
        receiving = received - change * self._centre
        noise = floor = 0.0
        if effects.squares is not None:
            spread = slope * slope * (effects.squares - _dot(received, received))
            noise = (spread + slope * slope * _dot(receiving, receiving)) / n_repeats
            # What the shuffles alone leave uncertain is a floor: the noise is itself an estimate.
            floor = spread / (n_repeats - 1) / 2
        giving = effects.donated - change * effects.donated_centre
        if slope != 1:
            receiving *= slope
            giving *= slope
        if not isinstance(own, float):
            receiving += self._weighted(own)
        fall = -float(receiving.min()) - float(giving.min())
        rise = float(receiving.max()) + float(giving.max())
        if 0 < rise < SMALLEST:
            rise = math.nan

        def moments(influences: Array) -> Moments:
            squares = influences * influences
            second = float(squares.sum())
            variance = max(second * n_rows / max(n_rows - 1, 1) - noise, floor, 0.0)
            error = math.sqrt(variance) / targets.total_weight
            if not SMALLEST**2 < second < math.inf:
                return Moments(error, 0.0, math.inf)
            squares *= 1 / second  # so that fourth powers neither overflow nor vanish
            skewness = _dot(squares, influences) / math.sqrt(second)
            excess = _dot(squares, squares) - 1 / n_rows
            return Moments(error, skewness, 2 / excess if excess > 0 else math.inf)

        giving += receiving
        del receiving
        difference = moments(giving)
        giving -= importance * self._on_loss
        fall, rise = fall / targets.total_weight, rise / targets.total_weight
        return Influence(difference, moments(giving), fall, rise, n_changed)

    def _weighted(self, values: Array) -> Array:
        return self._targets.weights * values if len(self._targets.weights) else values


def _dot(first: Array, second: Array) -> float:
    # BLAS would wake its threads for this, and its sum would depend on their number.
    return float((first * second).sum())
