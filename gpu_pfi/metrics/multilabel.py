"""Several labels at once: y has a column of two classes for each of a model's scores.

Each label is a question of two classes, and a metric is the mean over labels. A row is accurate
only if all of its labels are right. Both are as in scikit-learn.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.data.targets import Targets, Unscorable
from gpu_pfi.metrics.base import (
    Definition,
    Distances,
    RowLosses,
    Scorer,
    SumScorer,
    Unsuited,
    WholeScorer,
)
from gpu_pfi.metrics.catalogue import BY_NAME
from gpu_pfi.metrics.confusion import TRACE, Confusion
from gpu_pfi.models import Model, Output, links
from gpu_pfi.models.adapters.outputs import check_probabilities

_ONE_HOT = (
    "y has exactly one 1 in each row, so its columns may be the classes of one label or several "
    "labels. For one label, pass y.argmax(1). For several, pass a loss of your own as the metric, "
    "such as torch.nn.BCEWithLogitsLoss()."
)


def is_multilabel(model: Model, targets: Targets) -> bool:
    """Whether y says so of a function, which unlike an estimator does not say it itself."""
    if not model.raw_scores or targets.n_targets == 1 or targets.classes[:2] != [0, 1]:
        return False
    return set(targets.row_data.labels().tolist()) <= {0, 1}


def takes_each_label(definition: Definition, model: Model, targets: Targets) -> bool:
    """A metric of the user's own may read an estimator's labels, or a function's one-hot rows, and
    a torch loss any."""
    if definition.outputs[:1] in ((), ("raw",)):
        return False
    if model.multilabel:
        if not (served := model.outputs & set(definition.outputs)):
            return False
        return _built_in(definition) is not None or served != {"label"}
    if not is_multilabel(model, targets):
        return False
    return _built_in(definition) is not None or bool((targets.numbers.sum(axis=1) != 1).any())


def _built_in(definition: Definition) -> Definition | None:
    """The metric of classes whose mean over the labels this one is."""
    for each in BY_NAME.values():
        # These two scorers take that mean too. One that has a fallback has no other options.
        is_scorer = each.name in ("auc", "pr_auc") and definition.fallback is not None
        is_same = each.sklearn_function == definition.sklearn_function
        if is_same and (is_scorer or each.build is definition.build):
            return each if each.task == "classification" else None
    return None


def bind_multilabel(definition: Definition, model: Model, targets: Targets) -> Scorer:
    if definition.pos_label is not None:
        raise Unsuited("pos_label does not go with several labels at once. Leave it out.")
    if model.multilabel and definition.masks:  # A `Metric` gets a column for each label.
        plain = replace(definition, has_positive=False)
        return definition.build(plain, targets, definition.outputs[0])
    if (built_in := _built_in(definition)) is None:
        own = (
            "a gpu_pfi.Metric with needs='probability'"
            if model.multilabel
            else "output='value' and a gpu_pfi.Metric"
        )
        served = [name for name, each in BY_NAME.items() if each.task == model.task]
        raise Unsuited(
            f"metric {definition.name!r} does not serve several labels at once. Choose from "
            f"{served}, or pass {own}, which gets the model's scores."
        )
    definition = replace(definition, build=built_in.build)
    output = next((each for each in definition.outputs if each in model.outputs), None)
    if output is None:
        raise Unsuited(f"metric {definition.name!r} needs a decision, and model has probabilities.")
    kind: Any = definition.build
    wrapper = _Whole if issubclass(kind, WholeScorer) else _Sums
    if issubclass(kind, SumScorer) and issubclass(kind, RowLosses):
        wrapper = _Losses
    return wrapper(definition, targets, output, model)


def from_raw_scores(scores: Array, model: Model, output: Output) -> Array:
    """Each label's predictions, from the logits or probabilities of a function."""
    logits = model.raw_scores == "logit"
    if not logits:
        check_probabilities(scores, sums=False, function="model")
    if output == "label":
        return (scores > (0.0 if logits else 0.5)).astype(np.int32)
    return links.sigmoid(scores.copy()) if output == "probability" and logits else scores


class _EachLabel(Scorer):
    def __init__(self, definition: Definition, targets: Targets, output: Output, model: Model):
        taken = output if model.multilabel else "raw"
        super().__init__(replace(definition, has_positive=False), targets, taken)
        self._model, self._parts = model, []
        together = definition.name == "accuracy"
        for label in range(1 if together else targets.n_targets):
            columns = slice(None) if together else slice(label, label + 1)
            row_data = replace(targets.row_data, y=targets.row_data.y[:, columns], shape=None)
            own = Targets(row_data, np.asarray(targets.classes[:2]), self.device)
            try:
                self._parts.append((definition.build(definition, own, output), columns))
            except Unscorable as reason:
                raise Unscorable(f"In column {label} of y: {reason}") from None
        scorers = [scorer for scorer, _ in self._parts]
        self.bytes_per_prediction = 16 + max(each.bytes_per_prediction for each in scorers)
        self.bytes_per_variant = max(each.bytes_per_variant for each in scorers)
        self.resident_bytes = sum(each.resident_bytes + each.targets.nbytes for each in scorers)
        self._several = self.device.xp.ones(targets.n_rows)
        """1 for each row that shows y to be no single label in one-hot form."""
        if not model.multilabel:
            self._several *= self.device.put(targets.numbers).sum(axis=1) != 1
        self.n_sums = 1 + sum(each.n_sums for each in scorers)

    def _each(self, scores: Array) -> Iterator[tuple[Any, Array]]:
        """Each label's scorer, with its predictions."""
        self.check_shape(size=scores.shape[1])
        for scorer, columns in self._parts:
            own, is_raw = scores[:, columns], self.output == "raw"
            yield scorer, from_raw_scores(own, self._model, scorer.output) if is_raw else own


class _Whole(_EachLabel, WholeScorer):
    def scores(self, predictions: Array) -> Array:
        if not self._several.any():
            raise Unscorable(_ONE_HOT)
        return sum(scorer.scores(own) for scorer, own in self._each(predictions)) / len(self._parts)


class _Sums(_EachLabel, SumScorer):
    """The last sum counts the rows without exactly one label, which may be on other machines."""

    def sums(self, predictions: Array, rows: slice) -> Array:
        xp, sums = self.device.xp, [each.sums(own, rows) for each, own in self._each(predictions)]
        return xp.concatenate(
            [*sums, xp.zeros((len(predictions), 1)) + self._several[rows].sum()], 1
        )

    def finish(self, sums: HostArray) -> HostArray:
        if not sums[0, -1]:
            raise Unscorable(_ONE_HOT)
        each = zip(self._parts, np.split(sums[:, :-1], len(self._parts), axis=1), strict=True)
        return np.asarray(np.mean([_finished(scorer, own) for (scorer, _), own in each], axis=0))


def _finished(scorer: Any, sums: HostArray) -> Any:
    """A cluster's summary of y has only the first label's classes, so the sums give each one's."""
    if not isinstance(scorer, Confusion):
        return scorer.finish(sums)
    wrong, right = sums[:, ::2], sums[:, 1::2]
    actual = right[0] + wrong[0, ::-1]
    return scorer.of_counts(right, right + wrong, actual * (actual > TRACE**0.9))


class _Losses(_Sums, RowLosses):
    def __init__(self, definition: Definition, targets: Targets, output: Output, model: Model):
        super().__init__(definition, targets, output, model)
        first: Any = self._parts[0][0]
        self.largest_loss, self.zero_one = first.largest_loss, first.zero_one

    def distances(self, predictions: Array, rows: slice) -> Distances:
        xp, each = self.device.xp, [s.distances(own, rows) for s, own in self._each(predictions)]
        values = xp.concatenate([one.values for one in each], 1)
        targets = xp.concatenate([one.targets for one in each])
        return Distances(values, targets, each[0].squared, 1 / len(each))
