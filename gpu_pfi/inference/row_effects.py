"""Each row's part in a feature's importance, and its summary for an interval.

A row counts twice: it receives donors' values, and it gives its own. The estimate's variance is
that of the sum of a row's mean effects in both roles. With few repeats that sum holds each pair's
own noise twice, so the variance of one pair over the number of repeats is taken off again.
"""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets
from gpu_pfi.inference.dependence import Dependence
from gpu_pfi.metrics.base import Distances, RowLosses
from gpu_pfi.shuffles.donors import BASELINE, Variants
from gpu_pfi_kernels.sums import RowSums, sum_rows

ROUNDING = 1e-10
"""Changes below this share of the mean loss are what sums in another order leave behind."""

SMALLEST = 1e-140
"""The squares of smaller effects lose their digits in float64."""


class RowEffects(NamedTuple):
    """One feature's mean changes in loss, for each row."""

    received: Array
    """The change in the row's own loss when it receives a donor's value."""

    donated: Array
    """The weighted changes of the rows that received its value."""

    donated_centre: Array | float
    """The weighted `centre` of those same rows."""

    squares: float | None
    """The weighted changes' squares, summed over rows; None when the donors were all rows."""


class RowTally:
    """Adds up the `RowEffects` of some features, tile by tile."""

    BYTES_PER_ROW = 16
    """Each feature keeps a float64 of `received` and one of `donated`."""

    def __init__(self, targets: Targets, features: HostArray) -> None:
        xp, shape = targets.device.xp, (max(len(features), 1), targets.n_rows)
        squares = xp.zeros((shape[0], targets.device.lanes(sum_rows)))
        self.sums = RowSums(xp.zeros(shape[1]), xp.zeros(shape), xp.zeros(shape), squares)
        self._targets, self._features = targets, features
        self._lock = threading.Lock()
        self.scale = 1.0
        """The `scale` of the distances that were added."""

    def add(
        self, losses: Distances, variants: Variants, rows: slice, sources: HostArray, donors: Array
    ) -> None:
        """Add a tile. Its rows' baseline must have been added, or be the first variant."""
        device, values = self._targets.device, self._targets.device.put(losses.values)
        slots = np.searchsorted(self._features, variants.feature).astype(np.int32)
        slots[variants.feature == BASELINE] = BASELINE
        arguments: Any = (
            *(values, losses.targets, self._targets.weights, rows.start),
            *(losses.squared, losses.scale),
            *map(device.put, (slots, variants.share, sources)),
        )
        scratch = device.xp.empty(values.shape[2])
        with self._lock:  # Tiles of different rows add to the same donors.
            self.scale = losses.scale
            device.run_threads(sum_rows, values.shape[2], *arguments, donors, self.sums, scratch)


def row_importances(
    losses: RowLosses, targets: Targets, baseline: Array, received: Array, importance: float
) -> HostArray:
    """The rows' changes in loss, in the metric's units: their weighted mean is the importance."""
    mean = float(targets.mean(received))
    slopes = [
        losses.mean_change(losses.slopes(baseline, change).of_change)
        for change in (0.0, losses.mean_change(mean))
    ]
    # A curved metric's scale lies between its slopes. Where the changes nearly cancel, the
    # quotient may be of any size or sign, so the slope is used and the rest is shared equally.
    least, most = min(slopes) / 2, 2 * max(slopes) if all(slopes) else np.inf
    if mean and least <= importance / mean <= most:
        return to_host(received * (importance / mean))
    return to_host((received - mean) * slopes[0] + importance)


class Moments(NamedTuple):
    """The distribution of an estimate, as that of a sum of the rows' influences."""

    error: float
    """The standard error."""

    skewness: float

    degrees_of_freedom: float
    """The squared error has 2n / (kurtosis - 1), which is small when a few rows carry it."""


class Influence(NamedTuple):
    """What the rows say about one feature, in the metric's units. Under `clusters`, the fields
    take each cluster for one row."""

    difference: Moments
    """The moments of the importance."""

    ratio: Moments
    """The moments of the importance over the baseline loss, times that loss."""

    largest_fall: float
    """The most that one row takes from the importance as a receiver, plus the most as a donor."""

    largest_rise: float
    """The same for what one row adds."""

    n_changed: int
    """How many rows' losses changed."""


class RowInfluences:
    """Summarises features' `RowEffects` against one baseline, in a few passes over the rows."""

    def __init__(self, losses: RowLosses, targets: Targets, baseline: Array, loss: float) -> None:
        """`baseline` has each row's loss, and `loss` is the metric's distance from its best."""
        self._losses, self._targets, self._baseline = losses, targets, baseline
        self._centre, self._dependence = self._weighted(losses.centre), Dependence(targets)
        mean = losses.mean_change(float(targets.mean(baseline)))
        self._rounding = ROUNDING * abs(mean) * targets.total_weight / targets.n_rows
        # The baseline loss is minus the importance of a change that takes away every row's loss.
        slope, own = losses.slopes(baseline, -mean)
        # The rows' losses of several targets may be their sum, where the metric is their mean.
        unit = mean if targets.n_targets > 1 else loss
        on_loss = self._weighted(slope * (baseline - mean * losses.centre) - own)
        self._on_loss = self._dependence.by_unit(on_loss)
        """Each row's or cluster's influence on the baseline loss, as a share of it."""
        self._on_loss *= 1 / unit if unit > 0 else 0.0

    def summarise(self, effects: RowEffects, importance: float, n_repeats: int) -> Influence:
        """Estimate how one feature's importance would vary over other samples of rows.

        A row's influence is its effect as a receiver plus its effect as a donor, each less its
        expected value and times the metric's slope. The variance is the influences' sum of
        squares, less the noise of the shuffles that it counts twice. A cluster's influence is the
        sum of its rows'.
        """
        losses, targets, dependence = self._losses, self._targets, self._dependence
        received = self._weighted(effects.received)
        change = losses.mean_change(float(received.sum()) / targets.total_weight)
        slope, own = losses.slopes(self._baseline, change)
        changed = dependence.by_unit(abs(received) > self._rounding)
        n_units, n_changed = len(changed), int(targets.device.xp.count_nonzero(changed))

        # `receiving` and `giving` are the two parts of each influence, times the total weight.
        receiving = received - change * self._centre
        noise = floor = 0.0
        if effects.squares is not None:
            spread = effects.squares - _dot(received, received)
            noise = slope * slope * dependence.twice_counted(receiving, spread) / n_repeats
            # What the shuffles alone leave uncertain is a floor: the noise is itself an estimate.
            # One repeat cannot tell it from the rows' own spread, so it takes both.
            floor = slope * slope * spread / (n_repeats - 1) / 2 if n_repeats > 1 else noise / 2
        giving = effects.donated - change * effects.donated_centre
        receiving, giving = dependence.within_strata(receiving, giving)
        if slope != 1:
            receiving *= slope
            giving *= slope
        if not isinstance(own, float):
            receiving += self._weighted(own)
        receiving, giving = dependence.by_unit(receiving), dependence.by_unit(giving)
        fall = -float(receiving.min()) - float(giving.min())
        rise = float(receiving.max()) + float(giving.max())
        if 0 < rise < SMALLEST:
            rise = math.nan  # This withholds the interval.

        def moments(influences: Array) -> Moments:
            squares = influences * influences
            second = float(squares.sum())
            variance = max(second * n_units / max(n_units - 1, 1) - noise, floor, 0.0)
            error = math.sqrt(variance) / targets.total_weight
            if not SMALLEST**2 < second < math.inf:
                return Moments(error, 0.0, math.inf)
            squares *= 1 / second  # Fourth powers then neither overflow nor vanish.
            skewness = _dot(squares, influences) / math.sqrt(second)
            excess = _dot(squares, squares) - 1 / n_units
            return Moments(error, skewness, 2 / excess if excess > 0 else math.inf)

        # The sums are made in place, since each array is as long as the data.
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
