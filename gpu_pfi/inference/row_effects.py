"""Each row's part in a feature's importance, as a receiver and as a donor."""

import threading
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets
from gpu_pfi.metrics.base import Distances, RowLosses
from gpu_pfi.shuffles.donors import BASELINE, Variants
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
