"""Metrics made from the weight of each class's right and wrong predictions."""

import math
from abc import abstractmethod

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets
from gpu_pfi.metrics.base import Definition, SumScorer
from gpu_pfi.models import Output
from gpu_pfi_kernels.sums import CHUNK, count_labels

# A class takes part in a macro mean if any row has it or is given it, even a row of weight 0.
# Such rows are counted with this weight, which no real sum notices.
TRACE = 1e-300


def _ratio(part: HostArray, whole: HostArray) -> HostArray:
    """Divide, with 0 where the whole is only traces. No number of those reaches `TRACE**0.9`."""
    return np.asarray(np.divide(part, whole, out=np.zeros(part.shape), where=whole > TRACE**0.9))


class Confusion(SumScorer):
    """Sums the weights of the wrong and of the right predictions of each class."""

    bytes_per_prediction = 0

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self.check_one_target()
        self._n_labels = len(targets.class_weights)
        self._weights = self.device.xp.maximum(targets.weights, TRACE)
        self.n_sums = 2 * self._n_labels
        self.bytes_per_variant = 16 * self._n_labels * self.device.lanes(count_labels)

    def sums(self, predictions: Array, rows: slice) -> Array:
        n_variants, _, n_rows = predictions.shape
        n_chunks, lanes = math.ceil(n_rows / CHUNK), self.device.lanes(count_labels)
        partial = self.device.xp.zeros((n_variants, self._n_labels, 2, n_chunks, lanes))
        arguments = self.device.put(predictions), self.targets.truth[0], self._weights, rows.start
        self.device.run(count_labels, n_variants * n_chunks, *arguments, partial)
        return partial.reshape(n_variants, 2 * self._n_labels, -1).sum(axis=2)

    def finish(self, sums: HostArray) -> HostArray:
        right = sums[:, 1::2]
        return self.of_counts(right, right + sums[:, ::2], self.targets.class_weights)

    @abstractmethod
    def of_counts(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray:
        """The metric of each variant. The counts are (variants, classes), `actual` (classes,)."""


class BalancedAccuracy(Confusion):
    def of_counts(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray:
        return np.asarray(_ratio(right, actual)[:, actual > 0].mean(axis=1))


class MeanPerClassError(BalancedAccuracy):
    def of_counts(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray:
        return 1 - super().of_counts(right, predicted, actual)


class PerClass(Confusion):
    """The positive class's figure if there is one, else the mean of all classes' figures."""

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self._in_y = to_host(self.device.xp.bincount(targets.truth[0], None, self._n_labels)) > 0

    def of_counts(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray:
        figures = self.by_class(right, predicted, actual)
        if self.positive is not None:
            return figures[:, self.positive]
        return np.asarray(figures.sum(axis=1) / (self._in_y | (predicted > 0)).sum(axis=1))

    @abstractmethod
    def by_class(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray: ...


class Precision(PerClass):
    def by_class(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray:
        return _ratio(right, predicted)


class Recall(PerClass):
    def by_class(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray:
        return _ratio(right, actual)


class F1(PerClass):
    def by_class(self, right: HostArray, predicted: HostArray, actual: HostArray) -> HostArray:
        return _ratio(2 * right, predicted + actual)
