"""Anything with `predict`, `predict_proba` or `decision_function`."""

import copy
import sys
from collections.abc import Collection
from contextlib import nullcontext
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, namespace, to_host
from gpu_pfi.data.conversion import as_array, count_rows
from gpu_pfi.models.adapters import scales, task, traits
from gpu_pfi.models.adapters.columns import fitted_columns
from gpu_pfi.models.adapters.objectives import objective_of
from gpu_pfi.models.adapters.outputs import as_columns, as_decision, check_no_nan, first_largest
from gpu_pfi.models.base import Output
from gpu_pfi.models.objective import Objective
from gpu_pfi.models.recognition import declared_type, final_estimators, is_plain, parts_of

METHODS: dict[Output, str] = {
    "value": "predict",
    "label": "predict",
    "probability": "predict_proba",
    "decision": "decision_function",
}
_SCORES: tuple[Output, ...] = ("probability", "decision")


class Estimator(task.InferringModel):
    """Each output comes from the estimator's own method for it."""

    _in_messages = "model.predict"

    def __init__(self, estimator: Any) -> None:
        self.original = estimator
        parts = parts_of(estimator)
        self.feature_names, self.n_features = fitted_columns(estimator)
        self.gpu = traits.takes_gpu_data(parts)
        self.rowwise = self.thread_safe = all(map(is_plain, parts))
        # scikit-learn keeps its settings for each thread, and workers must predict as the caller.
        self._config = sys.modules["sklearn"].get_config() if "sklearn" in sys.modules else None

        self.task, self.classes, self.outputs = None, None, frozenset()
        declared = declared_type(estimator)
        classes = getattr(estimator, "classes_", None)
        scores = {name for name in _SCORES if hasattr(estimator, METHODS[name])}
        if declared == "regressor":
            self.task, self.outputs = "regression", frozenset({"value"})
        elif declared == "outlier_detector" and _marks_outliers_negative(estimator):
            # Its decision grows towards the inliers, which makes them the second class.
            self.task, self.classes = "classification", np.array([-1, 1])
            self.outputs = frozenset({"label", *(scores & {"decision"})})
        elif declared == "classifier" or (declared is None and (scores or classes is not None)):
            self.task = "classification"
            if isinstance(classes, list | tuple) and hasattr(classes[0], "shape"):
                self.classes = np.unique(np.concatenate([_on_host(one) for one in classes]))
                self.multilabel = len(self.classes) == 2
                if not self.multilabel:
                    scores.clear()
            elif any(map(traits.is_multilabel, parts)):
                self.classes, self.multilabel = np.arange(2), True
            elif classes is not None:
                self.classes = _on_host(classes)
            if any(map(traits.is_one_vs_one, parts)):
                scores.discard("decision")
            self.outputs = frozenset({"label", *scores})

    @cached_property
    def off_scale(self) -> str | None:  # type: ignore[override]
        return scales.why_off_scale(self.original)

    @property
    def objective(self) -> Objective:
        return objective_of(self.original)

    def _undeclared_output(self, needs: Collection[Output] | None) -> Literal["value", "label"]:
        if needs is None and self.off_scale:
            if self.objective.only_orders:
                return "value"
            raise ValueError(
                f"{scales.refusal(self.off_scale)} gpu_pfi.Predictor(model.predict, output=...) "
                "says so too."
            )
        return super()._undeclared_output(needs)

    def _describe_scores(self, X: Any) -> tuple[int, str, str]:
        source = self._score_source()
        output = "probability" if source == "probability" else "logit"
        return self._columns(X, source).shape[1], f"model.{METHODS[source]}", output

    def predict(self, X: Any, outputs: Collection[Output]) -> dict[Output, Array]:
        calls = list(dict.fromkeys(outputs))
        derive_labels = "label" in calls and not self._has_labels()
        if derive_labels:
            source = self._score_source()
            calls = list(dict.fromkeys(source if name == "label" else name for name in calls))
        found = {
            # A method that writes to its input must not spoil it for the next.
            name: self._output(X if self.rowwise or name == calls[-1] else copy.deepcopy(X), name)
            for name in calls
        }
        if derive_labels:
            if source not in outputs:
                check_no_nan(found[source])
            threshold = 0.5 if source == "probability" else 0.0
            found["label"] = first_largest(found[source], threshold, self.multilabel)
        return {name: found[name] for name in outputs}

    def _has_labels(self) -> bool:
        return hasattr(self.original, "predict")

    def _score_source(self) -> Output:
        return "probability" if "probability" in self.outputs else "decision"

    def _call(self, X: Any, output: Output) -> Any:
        return getattr(self.original, METHODS[output])(X)

    def _columns(self, X: Any, output: Output) -> Array:
        n_rows = count_rows(X)
        if isinstance(X, np.ndarray):
            X = X.view()  # CatBoost would leave a column-major array read-only.
        config = self._config  # A worker process may not have imported scikit-learn yet.
        with import_module("sklearn").config_context(**config) if config else nullcontext():
            returned = self._call(X, output)
        call = f"model.{METHODS[output]}(X)"
        if self.multilabel and output == "probability" and _is_for_each_target(returned):
            returned = self._of_second_class([as_columns(each, n_rows, call) for each in returned])
        return as_columns(returned, n_rows, call)

    def _of_second_class(self, probabilities: list[Array]) -> Array:
        """From each target's own probabilities. A target may have had one class in training."""
        assert self.classes is not None
        columns = [
            each[:, -1] * bool(_on_host(own)[-1] == self.classes[1])
            for each, own in zip(probabilities, self.original.classes_, strict=True)
        ]
        return namespace(columns[0]).stack(columns, axis=1)

    def _output(self, X: Any, output: Output) -> Array:
        made = self._as_output(self._columns(X, output), output, f"model.{METHODS[output]}")
        return as_decision(made) if output == "decision" and not self.multilabel else made


def _marks_outliers_negative(detector: Any) -> bool:
    """Other libraries' detectors, such as PyOD's, declare the same type and score the other way."""
    finals = final_estimators(detector)
    return all(is_instance(final, "sklearn.base", "OutlierMixin") for final in finals)


def _is_for_each_target(returned: Any) -> bool:
    return isinstance(returned, list) and getattr(returned[0], "ndim", 0) == 2


def _on_host(classes: Any) -> HostArray:
    return to_host(as_array(classes))
