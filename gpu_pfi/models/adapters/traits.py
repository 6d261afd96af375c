"""What can be known of an estimator without calling it."""

import json
import sys
from functools import partial
from typing import Any, Literal

from gpu_pfi.arrays import is_instance

_BOOSTING = ("xgboost", "lightgbm", "catboost")
_PLAIN_DATA = {type(None), bool, int, float, str, dict}

# Their transform solves for all rows together, so a row's result depends on the others.
_BATCH_SOLVERS = ("NMF", "MiniBatchNMF")


def library_of(thing: object) -> str:
    """The top-level package that defines a function or an object's class."""
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def check_fitted(model: Any) -> None:
    """Only libraries' estimators are judged: others may keep their state in any way, or none."""
    if is_instance(model, "catboost", "CatBoost"):
        fitted = model.is_fitted()
    elif is_instance(model, "xgboost", "Booster"):
        try:
            fitted = model.num_features() > 0
        except ValueError:
            fitted = False
    elif hasattr(model, "__sklearn_is_fitted__"):
        fitted = model.__sklearn_is_fitted__()
    elif library_of(getattr(model, "fit", None)) in ("sklearn", "cuml"):
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        try:
            check_is_fitted(model)
            fitted = True
        except NotFittedError:
            fitted = False
    else:
        fitted = True
    if not fitted:
        raise ValueError(f"model is a {type(model).__name__} that is not fitted. Fit it first.")


def predicts_as_shipped(model: Any) -> bool:
    """Whether a booster's prediction is its library's, with no user's code in between."""
    methods = ("predict", "predict_proba", "decision_function", "inplace_predict", "get_booster")
    found = [getattr(model, name) for name in methods if hasattr(model, name)]
    relabelled = any(
        "classes_" in vars(kind) and library_of(kind) not in _BOOSTING
        for kind in type(model).__mro__
    )
    return not relabelled and all(library_of(method) in _BOOSTING for method in found)


def declared_type(model: Any) -> str | None:
    """scikit-learn's estimator type: "classifier", "regressor", "clusterer" and so on."""
    try:
        tagged = model.__sklearn_tags__().estimator_type
    except AttributeError:
        tagged = None
    if is_instance(model, "sklearn.base", "ClassifierMixin"):
        return "classifier"
    if is_instance(model, "sklearn.base", "RegressorMixin"):
        return "regressor"
    declared: str | None = tagged or getattr(model, "_estimator_type", None)
    return declared


def parts_of(model: Any) -> list[Any]:
    """The model, and the estimators and callables that scikit-learn's objects in it hold."""
    parts: dict[int, Any] = {id(model): model}
    waiting = list(_held_by(model))
    while waiting:
        held = waiting.pop()
        if type(held) in _PLAIN_DATA or isinstance(held, type) or id(held) in parts:
            continue
        if isinstance(held, list | tuple):
            waiting.extend(held)
        elif isinstance(held, partial):
            waiting.append(held.func)
        elif callable(held) or hasattr(held, "fit") or hasattr(held, "predict"):
            parts[id(held)] = held
            waiting.extend(_held_by(held))
    return list(parts.values())


def _held_by(part: Any) -> Any:
    module = type(part).__module__
    if not module.startswith("sklearn.") or module.startswith("sklearn.tree."):
        return ()
    # The trees of a boosted model are many, and are scikit-learn's own.
    return [held for name, held in getattr(part, "__dict__", {}).items() if name != "_predictors"]


def is_plain(part: Any) -> bool:
    """Whether a part is known to predict row by row, with no state and no write to its input."""
    library = library_of(part)
    if library in _BOOSTING:
        return predicts_as_shipped(part) and getattr(part, "booster", None) != "gblinear"
    if library != "sklearn":
        return False
    settings = getattr(part, "__dict__", {})
    return not (
        settings.get("copy") is False
        or settings.get("sample_posterior")
        or (
            is_instance(part, "sklearn.dummy", "DummyClassifier")
            and part.strategy in ("stratified", "uniform")
        )
        or is_instance(part, "sklearn.decomposition", *_BATCH_SOLVERS)
    )


def takes_gpu_data(parts: list[Any]) -> Literal["never", "as given"]:
    if any(is_instance(part, "cuml", "Base") for part in parts):
        return "as given"
    base = getattr(sys.modules.get("sklearn.base"), "BaseEstimator", object)
    host_only = any(
        library_of(kind) in ("lightgbm", "catboost")
        or (library_of(kind) == "sklearn" and kind is not base and issubclass(kind, base))
        for kind in type(parts[0]).__mro__
    )
    return "never" if host_only else "as given"


def is_one_vs_one(part: Any) -> bool:
    """Whether its decision function has a column for each pair of classes."""
    shape = getattr(part, "decision_function_shape", None)
    return shape == "ovo" and len(getattr(part, "classes_", ())) > 2


def is_multilabel(part: Any) -> bool:
    """Whether it was fitted on a column of zeros and ones for each label."""
    if is_instance(part, "catboost", "CatBoost") and part.is_fitted():
        return part.get_all_params().get("loss_function") in ("MultiLogloss", "MultiCrossEntropy")
    if is_instance(part, "xgboost", "XGBClassifier") and part.__sklearn_is_fitted__():
        return int(xgboost_settings(part.get_booster())["learner_model_param"]["num_target"]) > 1
    return str(getattr(part, "y_type_", "")).startswith("multilabel")


def xgboost_settings(booster: Any) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(booster.save_config())["learner"]
    return settings
