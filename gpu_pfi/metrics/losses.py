"""Metrics made from the weighted mean of a loss for each row."""

import math
from abc import abstractmethod
from typing import final

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets
from gpu_pfi.errors import NotFinite
from gpu_pfi.metrics.base import Definition, Distances, RowLosses, Slopes, SumScorer, Unsuited
from gpu_pfi.models import Output
from gpu_pfi_kernels.sums import CHUNK, TOGETHER, sum_distances

# Adapters pass an infinite logit on as a huge one, which lifts a mean over any rows above this.
_INFINITE_LOSS = 1e20


class MeanLoss(SumScorer, RowLosses):
    """Sums the `distances` that a subclass gives. `of_means` turns their means into the metric."""

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        width = max(len(targets.classes), targets.n_targets)
        self.n_sums = width
        self.bytes_per_variant = 8 * width * self.device.lanes(sum_distances)
        self._truth = targets.truth

    def sums(self, predictions: Array, rows: slice) -> Array:
        values, targets, squared, _ = self.distances(predictions, rows)
        n_variants, width, n_rows = values.shape
        shape = n_variants, width, math.ceil(n_rows / CHUNK), self.device.lanes(sum_distances)
        partial = self.device.xp.empty(shape)
        n_items = math.ceil(n_variants / TOGETHER) * width * shape[2]
        arguments = self.device.put(values), targets, self.targets.weights, rows.start, squared
        self.device.run(sum_distances, n_items, *arguments, partial)
        return partial.reshape(n_variants, width, -1).sum(axis=2)

    def finish(self, sums: HostArray) -> HostArray:
        return self.of_means(sums / self.targets.total_weight)

    def of_means(self, means: HostArray) -> HostArray:
        return np.asarray(means.mean(axis=1))

    def _check_width(self, predictions: Array) -> None:
        n_predicted, n_targets = predictions.shape[1], self.targets.n_targets
        if n_predicted != n_targets and self.output in ("value", "label"):
            advice = ", as it was fitted" if self.output == "label" else ""
            raise ValueError(
                f"The model predicts {n_predicted} {self.output}s a row, but y has {n_targets}. "
                f"Pass a column of y for each{advice}."
            )
        if len(self.targets.shape) > 1:
            self.check_shape()


class LossFunction(MeanLoss):
    """The weighted mean of any loss for each row. A subclass needs only `losses`."""

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self._zeros = self.device.xp.zeros((1, targets.n_rows))

    @abstractmethod
    def losses(self, predictions: Array, truth: Array) -> Array:
        """Return floats of shape (variants, rows), made with `self.device.xp`.

        `predictions` is (variants, outputs, rows) and `truth` is (targets, rows), so several
        targets are averaged here. Other metrics share `predictions`, which must not be changed.

        The kernels drop the sign, so a loss is measured from its least value, as a deviance is. For
        a prediction outside its domain it is NaN, which ends the run with an error. Targets outside
        it are refused in `__init__`, with `Unsuited`.
        """

    def distances(self, predictions: Array, rows: slice) -> Distances:
        self._check_width(predictions)
        losses = self.losses(predictions, self._truth[:, rows])
        if losses.ndim != 2:
            raise ValueError(f"losses must return the shape (variants, rows), not {losses.shape}.")
        return Distances(losses[:, None], self._zeros, squared=False)

    def finish(self, sums: HostArray) -> HostArray:
        if np.isnan(sums).any():
            raise NotFinite(
                f"metric {self.definition.name!r} is NaN, as the model predicts values for which "
                "it is not defined. Choose another metric."
            )
        return super().finish(sums)


class SquaredError(MeanLoss):
    squared = True
    bytes_per_prediction = 0

    def distances(self, predictions: Array, rows: slice) -> Distances:
        self._check_width(predictions)
        return Distances(predictions, self._truth, self.squared, 1 / self.targets.n_targets)


class AbsoluteError(SquaredError):
    squared = False


class _CurvedError(SquaredError):
    """A function of each target's mean squared error that is not its plain mean."""

    def check_rows(self, option: str) -> None:
        if self.targets.n_targets > 1:
            raise Unsuited(
                f"{option} does not serve metric {self.definition.name!r} with several targets. "
                'Use metric="mse".'
            )


class RootSquaredError(_CurvedError):
    def of_means(self, means: HostArray) -> HostArray:
        return np.asarray(np.sqrt(means).mean(axis=1))

    def slopes(self, baseline: Array, change: float) -> Slopes:
        before = float(self.targets.mean(baseline))
        at_before, at_after = (
            0.5 / mse**0.5 if mse > 0 else 0.0 for mse in (before, before + change)
        )
        return Slopes(at_after, (at_after - at_before) * (baseline - before))


class R2(_CurvedError):
    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self._variance = to_host(targets.mean(self._deviations()))

    def _deviations(self) -> Array:
        # One of y's own values is subtracted first, so that a constant has a variance of exactly 0.
        truth, weights = self.targets.truth, self.targets.weights
        values = truth - truth[:, int(weights.argmax()) if len(weights) else 0, None]
        values -= self.targets.mean(values)[:, None]
        values *= values
        return values

    def of_means(self, means: HostArray) -> HostArray:
        # A constant target scores 1 if it is met and 0 if not, as in scikit-learn.
        lost = np.divide(means, self._variance, out=1.0 * (means > 0), where=self._variance > 0)
        return np.asarray((1 - lost).mean(axis=1))

    def slopes(self, baseline: Array, change: float) -> Slopes:
        variance = float(self._variance[0])
        if not variance:
            return Slopes(0.0)
        return Slopes(1 / variance, change / variance**2 * (variance - self._deviations()[0]))


class LogLoss(LossFunction):
    """Probabilities are clipped, as in scikit-learn. Logits need no clipping."""

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self.check_one_target()
        if output != "probability":
            self.bytes_per_prediction = 24

    def losses(self, predictions: Array, truth: Array) -> Array:
        losses = self._of_probabilities if self.output == "probability" else self._of_logits
        return losses(predictions, truth[0])

    def of_means(self, means: HostArray) -> HostArray:
        if (means > _INFINITE_LOSS).any():
            raise ValueError(
                "The model's logits give some row's own class a probability of exactly 0, so the "
                'log loss is infinite. Use metric="brier", or "neg_log_loss", which clips it.'
            )
        return super().of_means(means)

    def _own_class(self, predictions: Array, truth: Array) -> Array:
        xp, (n_variants, _, n_rows) = self.device.xp, predictions.shape
        at = truth.astype(np.int64) * n_rows + xp.arange(n_rows)
        return xp.take(predictions.reshape(n_variants, -1), at, axis=1)

    def _of_probabilities(self, probabilities: Array, truth: Array) -> Array:
        """Return minus the losses, which saves a pass, since the kernels drop the sign."""
        xp = self.device.xp
        if len(self.targets.classes) == 2:
            own = self.of_class(probabilities, 1) - (1 - truth).astype(probabilities.dtype)
            xp.abs(own, out=own)
        else:
            own = self._own_class(probabilities, truth)
        epsilon = np.finfo(own.dtype).eps
        return xp.log(xp.clip(own, epsilon, 1 - epsilon, out=own), out=own)

    def _of_logits(self, logits: Array, truth: Array) -> Array:
        """No exponent is positive, and `log1p` keeps the small loss of a confident row."""
        xp = self.device.xp
        if logits.shape[1] == 1:
            against = logits[:, 0] * (1 - 2 * truth).astype(logits.dtype)
            rest = xp.exp(-xp.abs(against))
            return xp.maximum(against, 0, out=against) + xp.log1p(rest, out=rest)
        shifted = logits - logits.max(axis=1, keepdims=True)
        own = self._own_class(shifted, truth)
        xp.exp(shifted, out=shifted)
        shifted *= xp.arange(logits.shape[1])[:, None] != truth
        return xp.log1p(shifted.sum(axis=1) + xp.expm1(own)) - own


@final
class Brier(MeanLoss):
    """The squared error of the positive class's probability, or else its sum over all classes."""

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self.check_one_target()
        self.largest_loss = 2.0 if self.positive is None else 1.0
        xp = self.device.xp
        scored = range(len(targets.classes)) if self.positive is None else [self.positive]
        self._indicators = xp.stack([targets.truth[0] == number for number in scored]).astype(float)
        self.resident_bytes = self._indicators.nbytes + self._indicators.size

    def distances(self, predictions: Array, rows: slice) -> Distances:
        if self.positive is not None:
            predictions = self.of_class(predictions, self.positive)[:, None]
        return Distances(predictions, self._indicators, squared=True)

    def of_means(self, means: HostArray) -> HostArray:
        return np.asarray(means.sum(axis=1))


@final
class Accuracy(LossFunction):
    """With several targets, a row counts only if all of them are right."""

    largest_loss = 1.0
    zero_one = True

    def losses(self, predictions: Array, truth: Array) -> Array:
        wrong = predictions != truth
        return (wrong.any(axis=1) if len(truth) > 1 else wrong[:, 0]).astype(np.float32)

    def of_means(self, means: HostArray) -> HostArray:
        return np.asarray(1 - means[:, 0])
