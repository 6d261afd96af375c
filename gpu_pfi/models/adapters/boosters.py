"""Where LightGBM and CatBoost depart from scikit-learn's conventions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray, is_instance
from gpu_pfi.data.conversion import without_tensor
from gpu_pfi.models.adapters.columns import fitted_columns
from gpu_pfi.models.adapters.estimators import Estimator
from gpu_pfi.models.adapters.functions import Function
from gpu_pfi.models.adapters.objectives import objective_of
from gpu_pfi.models.adapters.scales import lightgbm_objective, why_off_scale
from gpu_pfi.models.adapters.traits import is_multilabel
from gpu_pfi.models.base import Output
from gpu_pfi.models.objective import Objective


class LightGBMBooster(Function):
    """Its objective gives the task. With a custom one it is a bare function.

    A Booster only numbers its classes. `class_labels(n_classes)` gives their labels.
    """

    gpu = "never"
    rowwise = thread_safe = True
    sums_to_one = False  # The objective multiclassova gives each class its own sigmoid.

    def __init__(self, booster: Any, class_labels: Callable[[int], HostArray] = np.arange) -> None:
        objective = lightgbm_objective(booster)
        if objective in ("binary", "multiclass", "multiclassova"):
            classes = class_labels(max(booster.num_model_per_iteration(), 2))
            super().__init__(booster, booster.predict, "probability", classes)
        else:
            super().__init__(booster, booster.predict, None if objective == "custom" else "value")
            self.off_scale = why_off_scale(booster)
        self._in_messages = "model.predict"
        self.feature_names, self.n_features = fitted_columns(booster)

    @property
    def objective(self) -> Objective:
        return objective_of(self.original)

    def _call(self, X: Any) -> Any:
        return super()._call(without_tensor(X))


class LightGBMClassifier(Estimator):
    """With a custom objective, its labels and probabilities are raw scores by another name."""

    def __init__(self, classifier: Any) -> None:
        super().__init__(classifier)
        self._raw = callable(classifier.objective_)
        if self._raw:
            self.outputs = frozenset({"decision", "label"})

    def _has_labels(self) -> bool:
        return not self._raw

    def _call(self, X: Any, output: Output) -> Any:
        if output == "decision":
            return self.original.predict(X, raw_score=True)
        return super()._call(X, output)


class CatBoostModel(Estimator):
    """The plain `CatBoost` class declares no task, and predicts margins unless told otherwise."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if is_instance(model, "catboost", "CatBoostRegressor") or not len(model.classes_):
            self.task, self.classes, self.outputs = "regression", None, frozenset({"value"})
        else:
            self.task, self.multilabel = "classification", is_multilabel(model)
            self.classes = np.arange(2) if self.multilabel else np.asarray(model.classes_)
            self.outputs = frozenset({"probability", "label"})

    def _call(self, X: Any, output: Output) -> Any:
        X = without_tensor(X)
        if output == "value":
            return self.original.predict(X)
        return self.original.predict(X, "Class" if output == "label" else "Probability")
