"""Each row's part in a feature's importance, and the standard error that follows from it.

A row counts twice: it receives donors' values, and it gives its own. The estimate's variance is
that of the sum of a row's mean effects in both roles. With few repeats that sum holds each pair's
own noise twice, so the variance of one pair over the number of repeats is taken off again.
"""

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

    squares: Array | None
    """The mean square of the changes received; None when the donors were all rows."""


class RowTally:
    """Adds up the `RowEffects` of some features, tile by tile."""

    BYTES_PER_ROW = 24
    """For each feature."""

    def __init__(self, targets: Targets, features: HostArray) -> None:
        xp, shape = targets.device.xp, (max(len(features), 1), targets.n_rows)
        self.sums = RowSums(xp.zeros(shape[1]), xp.zeros(shape), xp.zeros(shape), xp.zeros(shape))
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
        with self._lock:  # tiles share donors
            self.scale = losses.scale
            device.run_threads(sum_rows, values.shape[2], *arguments, donors, self.sums)


def standard_error(
    losses: RowLosses, targets: Targets, baseline: Array, effects: RowEffects, n_repeats: int
) -> float:
    mean_weight = targets.total_weight / targets.n_rows
    weights = targets.weights / mean_weight if len(targets.weights) else 1.0
    change = losses.mean_change(float(targets.mean(effects.received)))
    expected = change * losses.centre
    slope, own = losses.slopes(baseline, change)
    receiving = weights * (effects.received - expected)
    giving = (effects.donated - change * effects.donated_centre) / mean_weight
    variance = float((slope * (receiving + giving) + weights * own).var(ddof=1))
    if effects.squares is not None:
        spread = weights**2 * (effects.squares - effects.received**2)
        pairs = slope**2 * float((spread + receiving**2).mean())
        # What the shuffles alone leave uncertain is a floor: the difference is itself an estimate.
        floor = slope**2 * float(spread.mean()) / (n_repeats - 1) / 2
        variance = max(variance - pairs / n_repeats, floor, 0.0)
    return float(np.sqrt(variance / targets.n_rows))


def row_importances(targets: Targets, received: Array, importance: float) -> HostArray:
    """The rows' changes in loss, in the metric's units: their weighted mean is the importance."""
    mean = float(targets.mean(received))
    cancelled = abs(mean) <= 1e-9 * float(targets.mean(abs(received)))
    return to_host(received if cancelled else received * (importance / mean))
