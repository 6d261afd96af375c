"""A Booster or other fitted model in the form that scikit-learn's scorers take."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.metrics.sklearn_scorers import is_from_make_scorer
from gpu_pfi.models import Model, Output


def as_estimator(model: Model, scoring: Any) -> tuple[Any, Any]:
    """An estimator that predicts as `model` does, and the `scoring` to use on it."""
    if scoring is None and hasattr(model.given, "score"):
        scoring = _own_score
    if scoring is None and model.off_scale:
        raise ValueError(
            f"scoring=None would be R², but {model.off_scale}. Pass a scoring that suits the model."
        )
    if isinstance(scoring, dict):
        scoring = {name: _on_given_model(each) for name, each in scoring.items()}
    return (_Regressor if model.classes is None else _Classifier)(model), _on_given_model(scoring)


def _own_score(model: Any, X: Any, y: Any, **weights: Any) -> Any:
    return model.score(X, y, **weights)


def _on_given_model(scoring: Any) -> Any:
    """A function of (model, X, y) is written for the user's own object."""
    if not callable(scoring) or is_from_make_scorer(scoring):
        return scoring

    def score(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return scoring(estimator.model.given, X, y, **weights)

    return score


class _Fitted(BaseEstimator):  # type: ignore[misc]
    def __init__(self, model: Model) -> None:
        self.model = model

    def fit(self, X: Any, y: Any) -> None:
        """Scorers ask that an estimator has this method."""
        raise TypeError("The model is already fitted.")

    def _predict(self, X: Any, output: Output) -> HostArray:
        with self.model.predicting():
            values = to_host(self.model.predict(X, [output])[output]).copy()
        return values[:, 0] if values.shape[1] == 1 else values


class _Regressor(RegressorMixin, _Fitted):  # type: ignore[misc]
    def predict(self, X: Any) -> HostArray:
        return self._predict(X, "value")


class _Classifier(ClassifierMixin, _Fitted):  # type: ignore[misc]
    @property
    def classes_(self) -> HostArray:
        return np.asarray(self.model.classes)

    def predict(self, X: Any) -> HostArray:
        return self.classes_[self._predict(X, "label")]

    @available_if(lambda self: "probability" in self.model.outputs)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> HostArray:
        values = self._predict(X, "probability")
        return np.column_stack([1 - values, values]) if values.ndim == 1 else values

    @available_if(lambda self: "decision" in self.model.outputs)  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> HostArray:
        return self._predict(X, "decision")
