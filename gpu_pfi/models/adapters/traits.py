"""What can be known of an estimator without calling it."""

import inspect
import json
import sys
from functools import partial
from typing import Any, Literal

import numpy as np

from gpu_pfi.backend.arrays import is_instance

_BOOSTING = ("xgboost", "lightgbm", "catboost")
_PLAIN_DATA = {type(None), bool, int, float, str}

# Attributes that serve only to fit or score, or hold data, or hold very many of its own trees.
_NOT_CALLED = {
    *("cv", "cv_results_", "dtype", "importance_getter", "refit", "score_func", "scorer_"),
    *("scoring", "param_distributions", "param_grid", "vocabulary_", "_predictors"),
}

# HistGradientBoosting passes its numeric columns through this one.
_PLAIN_FUNCTIONS = {("sklearn", "check_array")}

# The first two solve for all rows together, and the third draws random patches.
_NOT_ROW_BY_ROW = ("NMF", "MiniBatchNMF", "PatchExtractor")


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
    """The model, and the estimators and callables in it that scikit-learn may call to predict."""
    parts: dict[int, Any] = {id(model): model}
    waiting = list(_held_by(model))
    while waiting:
        held = waiting.pop()
        if type(held) in _PLAIN_DATA or id(held) in parts:
            continue
        if isinstance(held, list | tuple):
            waiting.extend(held)
        elif isinstance(held, dict):
            waiting.extend(value for value in held.values() if type(value) not in _PLAIN_DATA)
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
    return [held for name, held in getattr(part, "__dict__", {}).items() if name not in _NOT_CALLED]


def is_plain(part: Any) -> bool:
    """Whether a part is known to predict row by row, with no state and no write to its input."""
    if inspect.isroutine(part) or isinstance(part, type | np.ufunc):
        # A function is not known by its library: scikit-learn's `scale` looks at all rows.
        return is_elementwise(part) or (library_of(part), part.__name__) in _PLAIN_FUNCTIONS
    library = library_of(type(part))
    settings = getattr(part, "__dict__", {})
    if library in _BOOSTING:
        return predicts_as_shipped(part) and getattr(part, "booster", None) != "gblinear"
    return library == "sklearn" and not (
        settings.get("copy") is False
        or settings.get("sample_posterior")
        or settings.get("kw_args")
        or (
            is_instance(part, "sklearn.dummy", "DummyClassifier")
            and part.strategy in ("stratified", "uniform")
        )
        or type(part).__name__ in _NOT_ROW_BY_ROW
    )


def is_elementwise(function: Any) -> bool:
    """Whether it is a compiled ufunc of one array, such as `numpy.log1p`."""
    return (
        isinstance(function, np.ufunc)
        and (function.nin, function.nout, function.signature) == (1, 1, None)
        and function.types != ["O->O"]  # np.frompyfunc dresses any Python function as a ufunc.
    )


def may_use_gpu(model: Any) -> bool:
    """For a model that takes host data. A function hides what it holds, so torch is asked too."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized()) or any(
        library_of(part) in ("cuml", "nvforest")
        or str(getattr(part, "device", "")).startswith(("cuda", "gpu"))
        for part in parts_of(model)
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
