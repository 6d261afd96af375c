"""A metric of one column of y, from the predictions that a model makes for all of them."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.data.targets import Targets
from gpu_pfi.metrics.base import (
    Definition,
    Distances,
    RowLosses,
    Scorer,
    Slopes,
    SumScorer,
    Unsuited,
    WholeScorer,
)
from gpu_pfi.metrics.multilabel import from_raw_scores, is_multilabel
from gpu_pfi.models import Model


def bind_one_target(
    definition: Definition,
    model: Model,
    targets: Targets,
    bind: Callable[[Definition, Model, Targets], Scorer],
) -> Scorer:
    """`bind` builds the scorer that a model of `definition.target` alone would get."""
    assert definition.target is not None
    column, raw = slice(definition.target, definition.target + 1), is_multilabel(model, targets)
    alone = copy.copy(model)
    vars(alone).update(multilabel=False, raw_scores=None, output_shape=None)
    row_data = replace(targets.row_data, y=targets.row_data.y[:, column], shape=None)
    own = Targets(row_data, None, targets.device)
    own.classes = targets.classes[:2] if raw else targets.classes
    inner = bind(replace(definition, target=None), alone, own)
    if inner.output not in ("value", "label") and not (raw or model.multilabel):
        raise Unsuited(
            f"y has {targets.n_targets} columns, but the model scores the classes of one label. "
            "Pass that label as one column, such as y.argmax(1) for indicators."
        )
    whole = Scorer(replace(definition, has_positive=False), targets, inner.output)
    whole.output_shape = lambda: model.output_shape

    def pick(predictions: Array) -> Array:
        whole.check_shape(size=predictions.shape[1])
        values = targets.device.put(predictions[:, column])
        return from_raw_scores(values, model, inner.output) if raw else values

    kinds = (_Sums, _SumsOfRows) if isinstance(inner, SumScorer) else (_Whole, _WholeOfRows)
    scorer: Scorer = kinds[isinstance(inner, RowLosses)](inner, pick)
    scorer.output = "raw" if raw else inner.output
    return scorer


class _OneTarget(Scorer):
    """Stands for the `inner` scorer, which gets what `pick` takes from the predictions."""

    def __init__(self, inner: Any, pick: Callable[[Array], Array]) -> None:
        # An engine would sum a declared loss for all targets.
        super().__init__(replace(inner.definition, loss=None), inner.targets, inner.output)
        self._inner, self._pick = inner, pick
        self.bytes_per_prediction = 16 + inner.bytes_per_prediction
        self.resident_bytes = inner.resident_bytes + inner.targets.nbytes
        self.bytes_per_variant, self.n_sums = inner.bytes_per_variant, inner.n_sums
        self.thread_safe, self.grows_with_rows = inner.thread_safe, inner.grows_with_rows
        self.positive, self.row_advice = inner.positive, inner.row_advice
        self.has_alternatives = inner.has_alternatives


class _Sums(_OneTarget, SumScorer):
    def sums(self, predictions: Array, rows: slice) -> Array:
        return self._inner.sums(self._pick(predictions), rows)

    def finish(self, sums: HostArray) -> HostArray:
        finished: HostArray = self._inner.finish(sums)
        return finished


class _Whole(_OneTarget, WholeScorer):
    def scores(self, predictions: Array) -> Array:
        return self._inner.scores(self._pick(predictions))


class _OfRows(_OneTarget, RowLosses):
    _inner: RowLosses

    def check_rows(self, option: str) -> None:
        """Every use of the rows' losses begins here."""
        inner = self._inner
        inner.check_rows(option)
        self.centre, self.largest_loss = inner.centre, inner.largest_loss
        self.zero_one, self.pairwise = inner.zero_one, inner.pairwise

    def distances(self, predictions: Array, rows: slice) -> Distances:
        return self._inner.distances(self._pick(predictions), rows)

    def mean_change(self, weighted_mean: float) -> float:
        return self._inner.mean_change(weighted_mean)

    def slopes(self, baseline: Array, change: float) -> Slopes:
        return self._inner.slopes(baseline, change)


class _SumsOfRows(_Sums, _OfRows):
    pass


class _WholeOfRows(_Whole, _OfRows):
    pass
