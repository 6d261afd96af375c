"""Recognising a library's own classes, and looking inside scikit-learn's wrappers."""

import inspect
import sys
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.errors import Unsupported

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


def exact_name(model: object) -> str:
    """`package.Class` of the object's own class. Refuses an instance that replaces a method."""
    kind = type(model)
    for name, value in getattr(model, "__dict__", {}).items():
        if callable(value) and callable(getattr(kind, name, None)):
            raise Unsupported(f"this {kind.__name__} has its own {name} method")
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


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


# scikit-learn's objects that hand X on as it is: module, classes, the attribute that receives it.
_WRAPPERS = (
    ("sklearn.model_selection._search", ("BaseSearchCV",), "best_estimator_"),
    ("sklearn.model_selection", ("FixedThresholdClassifier",), "estimator_"),
    ("sklearn.model_selection", ("TunedThresholdClassifierCV",), "estimator_"),
    ("sklearn.frozen", ("FrozenEstimator",), "estimator"),
    ("sklearn.compose", ("TransformedTargetRegressor",), "regressor_"),
    ("sklearn.calibration", ("CalibratedClassifierCV",), "calibrated_classifiers_"),
    ("sklearn.calibration", ("_CalibratedClassifier",), "estimator"),
    ("sklearn.ensemble", ("VotingClassifier", "VotingRegressor"), "estimators_"),
    ("sklearn.ensemble", ("StackingClassifier", "StackingRegressor"), "estimators_"),
    ("sklearn.multiclass", ("OneVsRestClassifier",), "estimators_"),
    ("sklearn.multioutput", ("MultiOutputClassifier", "MultiOutputRegressor"), "estimators_"),
)


def receivers(model: Any) -> list[Any] | None:
    if callable(model) and hasattr(model, "__self__"):
        return [model.__self__] if getattr(model, "__name__", "").startswith("predict") else None
    if not type(model).__module__.startswith("sklearn.") or getattr(model, "passthrough", False):
        return None
    if is_instance(model, "sklearn.pipeline", "Pipeline"):
        return [step for _, step in model.steps if not isinstance(step, str | None)][:1]
    if is_instance(model, "sklearn.pipeline", "FeatureUnion"):
        return [step for _, step in model.transformer_list]
    for module, classes, attribute in _WRAPPERS:
        if is_instance(model, module, *classes) and hasattr(model, attribute):
            inner = getattr(model, attribute)
            return inner if isinstance(inner, list) else [inner]
    return None


# Where scikit-learn's wrappers keep what makes their prediction. The first that is there counts,
# since an ensemble also keeps an unfitted template, and a stack's last model rescales the others.
_PREDICTING = "best_estimator_", "final_estimator_", "regressor_", "estimators_", "estimator_"


def final_estimators(model: Any) -> list[Any]:
    """The estimators whose predictions a pipeline, search or other wrapper passes on."""
    inner: Any = None
    if is_instance(model, "sklearn.pipeline", "Pipeline"):
        inner = model.steps[-1][1]
    elif is_instance(model, "sklearn.frozen", "FrozenEstimator"):
        inner = model.estimator
    elif declared_type(model) != "classifier":
        ours = library_of(getattr(model, "predict", None)) == "sklearn"
        names = _PREDICTING if ours else _PREDICTING[:1]
        inner = next((getattr(model, name) for name in names if hasattr(model, name)), None)
    parts = inner if isinstance(inner, list) else [inner]
    # A forest's trees are many, and say nothing that the forest does not.
    parts = [p for p in parts if hasattr(p, "predict") and not hasattr(p, "tree_")]
    return [final for part in parts for final in final_estimators(part)] or [model]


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
