"""Each row's part in a feature's importance, and the standard error that follows from it.

A row counts twice: it receives donors' values, and it gives its own. The estimate's variance is
that of the sum of a row's mean effects in both roles. With few repeats that sum holds each pair's
own noise twice, so the variance of one pair over the number of repeats is taken off again.
"""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.arrays import Array, HostArray, to_host
from gpu_pfi.donors import BASELINE, Variants
from gpu_pfi.metrics.base import Distances, RowLosses
from gpu_pfi.targets import Targets
from gpu_pfi_kernels.sums import RowSums, sum_rows


class RowEffects(NamedTuple):
    """One feature's mean changes in loss, for each row."""

    received: Array
    donated: Array
    """The weighted changes of the rows that it gave to."""

    donated_centre: Array | float
    """The weighted `centre` of those same rows."""

    squares: float | None
    """The weighted changes' squares, summed over rows; None when the donors were all rows."""


class RowTally:
    """Adds up the `RowEffects` of some features, tile by tile."""

    BYTES_PER_ROW = 16
    """For each feature."""

    def __init__(self, targets: Targets, features: HostArray) -> None:
        xp, shape = targets.device.xp, (max(len(features), 1), targets.n_rows)
        squares = xp.zeros((shape[0], targets.device.lanes(sum_rows)))
        self.sums = RowSums(xp.zeros(shape[1]), xp.zeros(shape), xp.zeros(shape), squares)
        self._targets, self._features = targets, features
        self._lock = threading.Lock()
        self.scale = 1.0
        """That of the distances added."""

    def add(
        self, losses: Distances, variants: Variants, rows: slice, sources: HostArray, donors: Array
    ) -> None:
        """A row's baseline must have been added before, or be the first of these variants."""
        device, values = self._targets.device, self._targets.device.put(losses.values)
        slots = np.searchsorted(self._features, variants.feature).astype(np.int32)
        slots[variants.feature == BASELINE] = BASELINE
        arguments: Any = (
            *(values, losses.targets, self._targets.weights, rows.start),
            *(losses.squared, losses.scale),
            *map(device.put, (slots, variants.share, sources)),
        )
        scratch = device.xp.empty(values.shape[2])
        with self._lock:  # tiles share donors
            self.scale = losses.scale
            device.run_threads(sum_rows, values.shape[2], *arguments, donors, self.sums, scratch)


def standard_error(
    losses: RowLosses, targets: Targets, baseline: Array, effects: RowEffects, n_repeats: int
) -> float:
    n_rows, weighted = targets.n_rows, len(targets.weights) > 0
    mean_weight = targets.total_weight / n_rows
    received = targets.weights * effects.received if weighted else effects.received
    change = losses.mean_change(float(received.sum()) / targets.total_weight)
    slope, own = losses.slopes(baseline, change)
    receiving = received - change * (targets.weights * losses.centre if weighted else losses.centre)
    # A row's whole effect, times the mean weight. Its mean is 0, as that of each part is.
    effect = effects.donated - change * effects.donated_centre
    effect += receiving
    effect *= slope
    effect += targets.weights * own if weighted else own
    variance = _sum_of_squares(effect) / (n_rows - 1)
    if effects.squares is not None:
        spread = slope**2 * (effects.squares - _sum_of_squares(received)) / n_rows
        pairs = spread + slope**2 * _sum_of_squares(receiving) / n_rows
        # What the shuffles alone leave uncertain is a floor: the difference is itself an estimate.
        variance = max(variance - pairs / n_repeats, spread / (n_repeats - 1) / 2, 0.0)
    return math.sqrt(variance / n_rows) / float(mean_weight)


def _sum_of_squares(values: Array) -> float:
    return float((values * values).sum())


def row_importances(targets: Targets, received: Array, importance: float) -> HostArray:
    """The rows' changes in loss, in the metric's units: their weighted mean is the importance."""
    mean = float(targets.mean(received))
    cancelled = abs(mean) <= 1e-9 * float(targets.mean(abs(received)))
    return to_host(received if cancelled else received * (importance / mean))
