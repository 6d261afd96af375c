"""scikit-learn's scorers. No other module reads their private classes and attributes."""

import copy
import sys
from collections.abc import Hashable
from functools import wraps
from typing import Any

import numpy as np

from gpu_pfi.models.adapters.traits import library_of
from gpu_pfi.models.recognition import exact_class

# The `score` methods that are a named scorer of the estimator's predictions and nothing else.
_PLAIN_SCORES = {
    ("sklearn", "RegressorMixin.score"): "r2",
    ("sklearn", "ClassifierMixin.score"): "accuracy",
    ("sklearn", "KNeighborsClassifier.score"): "accuracy",
    ("catboost", "CatBoostRegressor.score"): "r2",
    ("catboost", "CatBoostClassifier.score"): "accuracy",
}


def _has_class(scorer: object, name: str) -> bool:
    """Test for exactly this class, without importing scikit-learn, which takes a second."""
    return type(scorer) is getattr(sys.modules.get("sklearn.metrics._scorer"), name, None)


def scorers_of_predictions(
    scorer: Any, estimator: Any, y: Any, weights: Any
) -> dict[Hashable, Any]:
    """Turn what `check_scoring` returns into scorers that need only the estimator's predictions.

    A single scorer has the key None. The dict is empty if any scorer needs more than predictions.
    """
    named = scorer._scorers if _has_class(scorer, "_MultimetricScorer") else {None: scorer}
    plain = {name: _plain_scorer(each, estimator, y) for name, each in named.items()}
    if y is None or None in plain.values():
        return {}
    return {name: _with_given_targets(each, y, weights) for name, each in plain.items()}


def _plain_scorer(scorer: Any, estimator: Any, y: Any) -> Any:
    """Return the scorer from `make_scorer` that equals this one, or None."""
    from sklearn.metrics import get_scorer

    if not _has_class(scorer, "_PassthroughScorer"):
        return scorer if _has_class(scorer, "_Scorer") else None
    kind = None if "score" in getattr(estimator, "__dict__", ()) else exact_class(estimator)
    if kind == "Pipeline":
        return _plain_scorer(scorer, estimator.steps[-1][1], y)
    if kind == "FrozenEstimator":
        return _plain_scorer(scorer, estimator.estimator, y)
    if kind is not None and kind.endswith("SearchCV"):
        own = estimator.scorer_
        own = own[estimator.refit] if isinstance(own, dict) else own
        return _plain_scorer(own, estimator.best_estimator_, y)
    method = estimator.score
    library = library_of(method)
    name = _PLAIN_SCORES.get((library, getattr(method, "__qualname__", "")))
    pools_targets = library == "catboost" and np.ndim(y) > 1
    if name is None or pools_targets or getattr(method, "__self__", None) is not estimator:
        return None
    return get_scorer(name)


def _with_given_targets(scorer: Any, y: Any, weights: Any) -> Any:
    """Engines hand a function flat arrays, but a user's may rely on y being a Series."""
    from sklearn.metrics import make_scorer

    function = scorer._score_func
    if library_of(function) == "sklearn":
        return scorer

    @wraps(function)
    def with_given(_: Any, predicted: Any, **options: Any) -> Any:
        if weights is not None and "sample_weight" in options:
            options["sample_weight"] = copy.copy(weights)
        return function(copy.copy(y), predicted, **options)

    return make_scorer(
        with_given,
        response_method=scorer._response_method,
        greater_is_better=scorer._sign > 0,
        **scorer._kwargs,
    )
