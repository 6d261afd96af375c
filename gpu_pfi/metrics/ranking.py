"""Metrics of how the rows are ranked. With no positive class, the mean of each against the rest."""

import math
from functools import cached_property
from typing import final

import numpy as np

from gpu_pfi.backend.arrays import Array
from gpu_pfi.data.targets import Targets, Unscorable
from gpu_pfi.metrics.base import Definition, Distances, RowLosses, Unsuited, WholeScorer
from gpu_pfi.models import Output
from gpu_pfi_kernels.ranking import CHUNK, Sorted, place_rows, sum_areas


class Ranking(WholeScorer):
    """Sorts each variant's positive and negative rows, and sums the area under a curve."""

    roc: bool
    """The curve is the ROC curve, or else that of precision over recall."""

    # The scores, their sorted copy, their order, and the weights in that order and summed.
    bytes_per_prediction = 40

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self.check_one_target()
        present = np.flatnonzero(targets.class_weights).tolist()
        if len(present) < 2:
            raise Unscorable(
                f"metric {definition.name!r} needs rows of two classes, but all are of class "
                f"{targets.classes[present[0]]!r}. Pass more rows, or use a metric that ranks "
                'nothing, such as "logloss" or "accuracy".'
            )
        if self.positive not in (None, *present):
            raise Unscorable(
                f"metric {definition.name!r} needs rows of pos_label={definition.pos_label!r}, and "
                'there are none. Pass more rows or, with probabilities, use metric="brier".'
            )
        self._ranked: list[int] = present if self.positive is None else [self.positive]
        # Each class's rows are one stretch of this order, and the rest are the two around it.
        self._by_class = self.device.xp.argsort(targets.truth[0], kind="stable")
        counts = self.device.xp.bincount(targets.truth[0], None, len(targets.classes))
        self.resident_bytes = 8 * targets.n_rows
        if self.device.xp is np and not len(targets.weights):
            # NumPy sorts in place, and equal weights need no order. With two classes, the other
            # rows are a stretch of `_by_class` and need no copy.
            self.bytes_per_prediction = 16 if len(present) == 2 else 24
        self._edges = [0, *counts.cumsum().tolist()]

    def scores(self, predictions: Array) -> Array:
        device, weights = self.device, self.targets.class_weights
        total = device.xp.zeros(len(predictions))
        for position in self._ranked:
            positives, negatives = self._sorted(self.of_class(predictions, position), position)
            n_chunks = math.ceil(positives.scores.shape[1] / CHUNK)
            partial = device.xp.empty((len(predictions), n_chunks, device.lanes(sum_areas)))
            device.run(sum_areas, len(partial) * n_chunks, positives, negatives, self.roc, partial)
            pairs = weights[position] * (np.delete(weights, position).sum() if self.roc else 1)
            total += partial.reshape(len(partial), -1).sum(axis=1) / pairs
        return total / len(self._ranked)

    def _sorted(self, scores: Array, position: int) -> tuple[Sorted, Sorted]:
        start, stop = self._edges[position : position + 2]
        order = self._by_class
        before, own, after = order[:start], order[start:stop], order[stop:]
        others = after if not start else before
        if len(before) and len(after):
            others = self.device.xp.concatenate([before, after])
        return self._sorted_rows(scores, own), self._sorted_rows(scores, others)

    def _sorted_rows(self, scores: Array, rows: Array) -> Sorted:
        xp, weights = self.device.xp, self.targets.weights
        own = self.device.put(xp.take(scores, rows, axis=1))
        if not len(weights):
            return Sorted(self.device.sort_rows(own), xp.empty((0, 0)))
        order = xp.argsort(own, axis=1)
        running = xp.zeros((len(own), len(rows) + 1))
        running[:, 1:] = weights[rows][order].cumsum(axis=1)
        return Sorted(self.device.put(xp.take_along_axis(own, order, axis=1)), running)


class AveragePrecision(Ranking):
    roc = False


@final
class RocAuc(Ranking, RowLosses):
    """The area under the ROC curve.

    A positive row's loss is the share of the negative rows that are ranked above it, and the
    reverse for a negative row. Each side's mean loss is then 1 - AUC. The losses are scaled by
    `centre`, so that each side weighs as much as all rows and their mean is twice 1 - AUC.
    """

    roc = True
    largest_loss = 1.0
    pairwise = True

    def check_rows(self, option: str) -> None:
        if self.positive is None:
            raise Unsuited(
                f"{option} serves metric {self.definition.name!r} for one class against the rest. "
                'Pass pos_label, or use a metric such as "logloss" or "accuracy".'
            )

    @cached_property
    def centre(self) -> Array:  # type: ignore[override]
        weights = self.targets.class_weights
        is_positive = np.arange(len(weights)) == self.positive
        sides = np.where(is_positive, weights, weights[~is_positive].sum())
        return self.device.put(self.targets.total_weight / sides)[self.targets.truth[0]]

    def distances(self, predictions: Array, rows: slice) -> Distances:
        assert self.positive is not None
        device = self.device
        scores = device.put(self.of_class(predictions, self.positive))
        lost = device.xp.empty((len(scores), 1, scores.shape[1]))
        positive = self.targets.truth[0] == self.positive
        sides = self._sorted(scores, self.positive)
        device.run(place_rows, len(scores), scores, positive, *sides, lost)
        lost *= self.centre
        return Distances(lost, device.xp.zeros(lost.shape[1:]), squared=False)

    def mean_change(self, weighted_mean: float) -> float:
        return weighted_mean / 2
