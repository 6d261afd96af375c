"""Inferring the task and the classes of a model that does not declare them."""

import copy
from abc import abstractmethod
from collections.abc import Collection
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, on_gpu, to_host
from gpu_pfi.models.adapters.outputs import (
    as_numbers,
    check_probabilities,
    check_width,
    listing,
    positions_in,
)
from gpu_pfi.models.base import Model, Output


class InferringModel(Model):
    """A model whose task may have to come from the metrics, and its classes from y."""

    _in_messages: str
    """How an error's advice writes the first argument of `Predictor` for this model."""

    sums_to_one = False
    """Whether its probabilities must. One-vs-rest models do not all scale theirs."""

    _checked_on_gpu = False

    def _as_output(self, columns: Array, output: str, source: str) -> Array:
        """Check and convert values, labels or scores of classes. Errors name their `source`."""
        if output == "value":
            return as_numbers(columns, copy=not self.rowwise)
        assert self.classes is not None, "infer_task() comes before predict()"
        if output == "label":
            return positions_in(self.classes, columns, _label_remedy(source))
        scores = as_numbers(columns, copy=not self.rowwise)
        if not self.multilabel:
            check_width(scores, self.classes)
        if output == "probability" and not (on_gpu(scores) and self._checked_on_gpu):
            check_probabilities(scores, sums=self.sums_to_one, function=source)
            self._checked_on_gpu = on_gpu(scores)  # A check waits for the GPU, so run one only.
        return scores

    def _declared_classes(self) -> HostArray | None:
        """The classes, if something other than y tells them."""
        return None

    def infer_task(self, needs: Collection[Output] | None, labels: Any, sample: Any) -> Self:
        if self.task == "regression" or self.classes is not None:
            return self
        if needs is not None and not needs:
            return self  # Every metric calls the model itself.
        inferred = copy.copy(self)
        if self.task is None:
            inferred._declare(self._undeclared_output(needs))
        if inferred.task == "classification" and (own := self._declared_classes()) is not None:
            inferred.classes = own
        elif inferred.outputs == {"label"}:
            inferred.classes = to_host(labels())
        elif inferred.task == "classification":
            # The model may write to its input.
            width, function, output = self._describe_scores(copy.deepcopy(sample()))
            inferred.classes = _infer_classes(to_host(labels()), width, function, output)
        return inferred

    def _undeclared_output(self, needs: Collection[Output] | None) -> Literal["value", "label"]:
        return _output_for(needs, self._in_messages)

    def _declare(self, output: Literal["value", "label"]) -> None:
        self.task = "regression" if output == "value" else "classification"
        self.outputs = frozenset({output})

    @abstractmethod
    def _describe_scores(self, X: Any) -> tuple[int, str, str]:
        """Return the number of columns of scores for X, and the function and the `output` that a
        `Predictor` of them would have."""


def _output_for(needs: Collection[Output] | None, function: str) -> Literal["value", "label"]:
    """What an undeclared output is, by the metrics asked for. `function` is how to write it."""
    kinds = {"value" if need == "raw" else need for need in needs or ()}
    if kinds == {"value"}:
        return "value"
    if kinds == {"label"}:
        return "label"
    if needs is None:
        cause = "metric='auto' cannot choose. Name a metric such as 'rmse' or 'accuracy', or pass"
    elif kinds == {"value", "label"}:
        cause = "the metrics need both values and class labels. Choose one kind, or pass"
    else:
        cause = "logits and probabilities cannot be told apart. Pass"
    raise ValueError(
        f"model does not say what it returns, so {cause} "
        f"gpu_pfi.Predictor({function}, output='probability'), or output='logit', 'label' or "
        "'value', whichever it returns."
    )


def _label_remedy(function: str) -> str:
    return (
        "Encode y as it was for fitting. If it is, and lacks a class, pass "
        f"gpu_pfi.Predictor({function}, output='label', classes=[...]). If the model returns "
        f"scores, pass gpu_pfi.Predictor({function}, output='probability') or output='logit'."
    )


def _infer_classes(labels: HostArray, width: int, function: str, output: str) -> HostArray:
    """The classes of `width` columns of scores, given the sorted distinct values of y."""
    n_classes = max(width, 2)
    if labels.dtype == bool and n_classes == 2:
        return np.array([False, True])
    # Without a 0, the classes could as well be numbered from 1.
    if {0} <= set(labels.tolist()) <= set(range(n_classes)):
        return np.arange(n_classes)
    if fractions := [label for label in labels.tolist() if _is_fraction(label)]:
        raise ValueError(
            f"y holds {listing(fractions)}, which may be smoothed or soft labels and so are not "
            "taken as classes. Pass the classes themselves, one for each row: y.argmax(1) if y "
            "has a column for each class, or y > 0.5 if it has only one. To score against y as it "
            f"is, pass gpu_pfi.Predictor({function}, output='value') and "
            "metric=gpu_pfi.Metric(loss, greater_is_better=False). If these numbers do name the "
            f"classes, pass gpu_pfi.Predictor({function}, output={output!r}, classes=[...])."
        )
    if len(labels) == n_classes:
        return labels
    raise ValueError(
        f"The model returns {width} column(s), for {n_classes} classes, but y holds "
        f"{listing(labels.tolist())}. Name the classes in the order of the columns: "
        f"gpu_pfi.Predictor({function}, output={output!r}, classes=[...])."
    )


def _is_fraction(label: object) -> bool:
    return isinstance(label, Real) and label % 1 != 0
