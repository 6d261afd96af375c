"""Recognising a library's own classes, and looking inside scikit-learn's wrappers.

A shortcut may rest only on a class that we know. A subclass, or an instance with a method of its
own, may predict in any way, so it is not recognised.
"""

import inspect
import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.errors import Unsupported


class _Wrapper(NamedTuple):
    """Classes of scikit-learn that hand X on, unchanged, to the estimators in `attribute`."""

    module: str
    classes: tuple[str, ...]
    attribute: str

    transparent: bool = False
    """Whether they return the inner estimator's predictions unchanged too."""


_WRAPPERS = (
    _Wrapper("model_selection._search", ("BaseSearchCV",), "best_estimator_", transparent=True),
    _Wrapper("frozen", ("FrozenEstimator",), "estimator", transparent=True),
    _Wrapper("model_selection", ("FixedThresholdClassifier",), "estimator_"),
    _Wrapper("model_selection", ("TunedThresholdClassifierCV",), "estimator_"),
    _Wrapper("compose", ("TransformedTargetRegressor",), "regressor_"),
    _Wrapper("calibration", ("CalibratedClassifierCV",), "calibrated_classifiers_"),
    _Wrapper("calibration", ("_CalibratedClassifier",), "estimator"),
    _Wrapper("ensemble", ("VotingClassifier", "VotingRegressor"), "estimators_"),
    _Wrapper("ensemble", ("StackingClassifier", "StackingRegressor"), "estimators_"),
    _Wrapper("multiclass", ("OneVsRestClassifier",), "estimators_"),
    _Wrapper("multioutput", ("MultiOutputClassifier", "MultiOutputRegressor"), "estimators_"),
)

# Where a regressor keeps what makes its prediction. It goes by scikit-learn's naming convention,
# since bags, chains and the like change X and so are not among the wrappers. The first name that is
# there counts: an ensemble also keeps a template, and a stack's last model rescales the others.
_PREDICTING = "best_estimator_", "final_estimator_", "regressor_", "estimators_", "estimator_"

# A frozen estimator's class has none of these, so an instance's own would hide no method.
_METHODS = frozenset({"transform", "predict", "predict_proba", "decision_function"})

_BOOSTING = ("xgboost", "lightgbm", "catboost")
_PLAIN_DATA = {type(None), bool, int, float, str}

# These attributes serve only to fit or score, or hold data or very many of the model's own trees.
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
    if is_proxy(thing):
        return "cuml"
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def is_proxy(thing: object) -> bool:
    """Whether it is a class of cuml.accel, or an instance of one.

    These take the module and name of a scikit-learn class, but fit and predict as cuML does.
    """
    proxies = sys.modules.get("cuml.accel.estimator_proxy")
    return proxies is not None and bool(proxies.is_proxy(thing))


def exact_name(model: object) -> str:
    """`package.Class` of the object's own class. Raises `Unsupported` if a method is replaced."""
    kind = type(model)
    if method := _replaced_method(model):
        raise Unsupported(f"this {kind.__name__} has its own {method} method")
    return f"{library_of(kind)}.{kind.__qualname__}"


def exact_class(estimator: object) -> str | None:
    """The name of an unaltered scikit-learn object's class, or None for any other object."""
    known = library_of(type(estimator)) == "sklearn" and not _replaced_method(estimator)
    return type(estimator).__name__ if known else None


def _replaced_method(model: object) -> str | None:
    attributes: dict[str, object] = getattr(model, "__dict__", {})
    for name, value in attributes.items():
        if name in _METHODS or (callable(value) and callable(getattr(type(model), name, None))):
            return name
    return None


def _wrapper_of(model: Any) -> _Wrapper | None:
    """The row of the table for a fitted wrapper, or for a subclass of one."""
    for wrapper in _WRAPPERS:
        matches = is_instance(model, f"sklearn.{wrapper.module}", *wrapper.classes)
        if matches and hasattr(model, wrapper.attribute):
            return wrapper
    return None


def step_path(outer: str, name: str) -> str:
    """A nested step's name, as `get_params` writes it."""
    return f"{outer}__{name}" if outer else name


def named_steps(estimator: Any, path: str = "") -> list[tuple[str, Any]]:
    """The name and the estimator of each step that data passes through, in order.

    Pipelines, searches and frozen estimators are opened, and "passthrough" steps are left out.
    """
    if estimator is None or (isinstance(estimator, str) and estimator == "passthrough"):
        return []
    name = exact_class(estimator)
    if name == "Pipeline":
        nested = (named_steps(step, step_path(path, label)) for label, step in estimator.steps)
        return [step for steps in nested for step in steps]
    if name and (wrapper := _wrapper_of(estimator)) and wrapper.transparent:
        return named_steps(getattr(estimator, wrapper.attribute), path)
    return [(path, estimator)]


def input_estimators(model: Any) -> list[Any]:
    """The estimators in a model that get X itself, and so were fitted on its columns."""
    if callable(model) and hasattr(model, "__self__"):
        is_prediction = getattr(model, "__name__", "").startswith("predict")
        inner = [model.__self__] if is_prediction else None
    elif library_of(type(model)) != "sklearn" or getattr(model, "passthrough", False):
        inner = None
    elif is_instance(model, "sklearn.pipeline", "Pipeline"):
        inner = [step for _, step in model.steps if not isinstance(step, str | None)][:1]
    elif is_instance(model, "sklearn.pipeline", "FeatureUnion"):
        inner = [step for _, step in model.transformer_list]
    elif wrapper := _wrapper_of(model):
        inner = _as_list(getattr(model, wrapper.attribute))
    else:
        inner = None
    return [model] if inner is None else [each for part in inner for each in input_estimators(part)]


def final_estimators(model: Any) -> list[Any]:
    """The estimators whose predictions a pipeline, search or other wrapper passes on."""
    inner: Any = None
    if is_instance(model, "sklearn.pipeline", "Pipeline"):
        inner = model.steps[-1][1]
    elif (wrapper := _wrapper_of(model)) and wrapper.transparent:
        inner = getattr(model, wrapper.attribute)
    elif declared_type(model) != "classifier":
        # Of other libraries' wrappers, only a search is trusted to follow the convention.
        is_sklearn = library_of(getattr(model, "predict", None)) == "sklearn"
        names = _PREDICTING if is_sklearn else _PREDICTING[:1]
        inner = next((getattr(model, name) for name in names if hasattr(model, name)), None)
    # A forest's trees are many, and say nothing that the forest does not.
    parts = [p for p in _as_list(inner) if hasattr(p, "predict") and not hasattr(p, "tree_")]
    return [final for part in parts for final in final_estimators(part)] or [model]


def _as_list(inner: Any) -> list[Any]:
    return inner if isinstance(inner, list) else [inner]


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
        elif callable(held) or any(hasattr(held, name) for name in ("fit", *_METHODS)):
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
    if library == "scipy":  # An isotonic regression predicts through this.
        return type(part).__name__ == "interp1d"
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
    """Whether a model that takes host data may still compute on a GPU.

    A function hides what it holds, so any use of CUDA by torch counts too.
    """
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized()) or any(
        library_of(part) in ("cuml", "nvforest")
        or str(getattr(part, "device", "")).startswith(("cuda", "gpu"))
        for part in parts_of(model)
    )
