"""scikit-learn objects that only hand their work on to other estimators."""

from typing import Any

_SEARCHES = {"GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV"}
_METHODS = ("transform", "predict", "predict_proba", "decision_function")


def exact_class(estimator: object) -> str | None:
    """The name of an unaltered scikit-learn object's class; None for a subclass or a stranger."""
    kind = type(estimator)
    if not str(kind.__module__).startswith("sklearn."):
        return None
    patched = getattr(estimator, "__dict__", {}).keys() & _METHODS
    return None if patched else kind.__name__


def flat_steps(estimator: Any) -> list[Any]:
    """The estimators that data passes through, in order, with every wrapper taken off."""
    name = exact_class(estimator)
    if name == "Pipeline":
        return [inner for _, step in estimator.steps for inner in flat_steps(step)]
    if name == "FrozenEstimator":
        return flat_steps(estimator.estimator)
    if name in _SEARCHES and hasattr(estimator, "best_estimator_"):
        return flat_steps(estimator.best_estimator_)
    return [estimator]


def is_passthrough(step: object) -> bool:
    return step is None or (isinstance(step, str) and step == "passthrough")
