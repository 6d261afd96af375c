"""Users' own losses for each row. They run on the device, on many variants in one call."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.data.conversion import as_array
from gpu_pfi.data.targets import Targets, Unscorable
from gpu_pfi.errors import NotFinite
from gpu_pfi.metrics.base import Definition, Distances, RowLosses, Slopes, SumScorer
from gpu_pfi.models import Output


class OwnLosses(SumScorer, RowLosses):
    """The weighted sum of the rows' losses, over that of their `counts`.

    Both are summed, so that rows on other machines count too. A score is summed as minus itself.
    """

    n_sums = 2

    y: Array
    """All rows' targets on the device, as `losses` takes them."""

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self._lock = threading.Lock()
        self.resident_bytes = 24 * targets.n_rows

    @property
    def bytes_per_prediction(self) -> int:  # type: ignore[override]
        """We copy y and the predictions, and allow the loss twice as much again."""
        width = max(len(self.targets.classes), self.targets.n_targets)
        return 48 * math.ceil(max(math.prod(self.output_shape() or ()), width) / width)

    @abstractmethod
    def losses(self, predicted: Array, y: Array) -> Array:
        """Return a loss for each row. Both arguments are private, and shaped (rows, ...)."""

    def counts(self, rows: slice) -> Array | float:
        """What each of these rows adds to the mean's denominator."""
        return 1.0

    def _losses(self, predictions: Array, rows: slice) -> Array:
        """float64 (variants, rows)."""
        n_variants, _, n_rows = predictions.shape
        predicted, y = self.as_rows(predictions), self.y[rows]
        y = self.device.xp.concatenate([y] * n_variants)
        with self._lock:  # A user's function may not be safe in threads.
            losses = self.device.put(self.losses(predicted, y), np.float64)
        losses = losses.reshape(n_variants, n_rows)
        return -losses if self.definition.greater_is_better else losses

    def sums(self, predictions: Array, rows: slice) -> Array:
        losses, counts = self._losses(predictions, rows), self.counts(rows)
        weights = self.targets.weights[rows] if len(self.targets.weights) else None
        sums = self.device.xp.empty((len(losses), 2))
        with np.errstate(invalid="ignore"):
            sums[:, 0] = (losses if weights is None else losses * weights).sum(axis=1)
        sums[:, 1] = (
            (self.device.xp.ones(losses.shape[1]) if weights is None else weights) * counts
        ).sum()
        return sums

    def finish(self, sums: HostArray) -> HostArray:
        name = self.definition.name
        if not np.isfinite(sums).all():
            gaps = self.targets.row_data.gaps
            raise NotFinite(
                f"metric {name!r} is NaN or infinite for some rows. It must give each a number"
                + (", such as 0 where y is missing." if gaps else ", with any feature shuffled.")
            )
        if self.grows_with_rows:
            return sums[:, 0]
        if not sums[0, 1]:
            raise Unscorable(f"metric {name!r} ignores all of these rows. Pass others.")
        return np.asarray(
            (-1 if self.definition.greater_is_better else 1) * sums[:, 0] / sums[:, 1]
        )

    @cached_property
    def _counts(self) -> tuple[Array | float, float]:
        """All rows' counts, and their mean."""
        counts = self.counts(slice(0, self.targets.n_rows))
        return counts, counts if isinstance(counts, float) else float(self.targets.mean(counts))

    @cached_property
    def centre(self) -> Array | float:  # type: ignore[override]
        counts, mean = self._counts
        return counts / mean

    @cached_property
    def _factors(self) -> tuple[float, float]:
        """The `scale` and the slope, whose product turns the rows' mean loss into the metric.

        Intervals take the losses of several targets for a sum that is yet to be scaled.
        """
        if not self._counts[1]:
            raise Unscorable(f"metric {self.definition.name!r} ignores all of these rows.")
        factor = self.targets.total_weight if self.grows_with_rows else 1 / self._counts[1]
        return (factor, 1.0) if self.targets.n_targets > 1 else (1.0, factor)

    def distances(self, predictions: Array, rows: slice) -> Distances:
        losses, no_targets = self._losses(predictions, rows), self.device.xp.empty((1, 0))
        return Distances(losses[:, None], no_targets, False, self._factors[0])

    def slopes(self, baseline: Array, change: float) -> Slopes:
        return Slopes(self._factors[1])

    def one_for_each_row(self, returned: Any, n_rows: int) -> Array:
        losses = as_array(returned)
        if losses.shape not in ((n_rows,), (n_rows, 1)) or losses.dtype.kind not in "biuf":
            raise ValueError(
                f"metric {self.definition.name!r} has per_row=True, so it must return a number for "
                f"each row, but it returned {losses.dtype} of shape {losses.shape} for {n_rows} "
                "rows. Take the mean or the sum over any other axes, and not over the first."
            )
        return losses


class RowFunction(OwnLosses):
    """A `Metric` with `per_row=True`."""

    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(definition, targets, output)
        self._function = function
        classes = np.asarray(targets.classes)
        # A GPU holds no text, so other labels go by their positions on both devices.
        numbers = targets.classes and classes.dtype.kind in "biuf"
        self._labels = self.device.put(classes) if numbers else None

    @cached_property
    def y(self) -> Array:
        if not self.targets.classes:
            return self.device.put(self.targets.numbers).reshape(-1, *self._shape)
        positions = self.targets.truth.T.reshape(-1, *self._shape)
        if self.positive is not None and (len(self.targets.classes) > 2 or self._labels is None):
            return (positions == self.positive).astype(np.int64)
        return positions if self._labels is None else self._labels[positions]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.targets.shape if self.targets.n_targets > 1 else ()

    def as_rows(self, predictions: Array) -> Array:
        if self.positive is not None:
            predictions = self.of_class(predictions, self.positive)[:, None]
        predicted = super().as_rows(predictions)
        if self.output == "label" and self._labels is not None:
            predicted = self._labels[predicted]
        return predicted

    def losses(self, predicted: Array, y: Array) -> Array:
        return self.one_for_each_row(self._function(y, predicted), len(y))
