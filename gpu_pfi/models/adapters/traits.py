"""What an adapter can know of an estimator without calling it."""

import json
import re
import sys
from typing import Any, Literal

from gpu_pfi.backend.arrays import HostArray, is_instance, to_host
from gpu_pfi.data.conversion import as_array
from gpu_pfi.models.recognition import library_of, parts_of


def check_fitted(model: Any) -> None:
    """Refuse a known library's unfitted estimator. Others may keep their state in any way."""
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


def takes_gpu_data(parts: list[Any]) -> Literal["never", "as given"]:
    """`Model.gpu` for an estimator, given its `parts_of`."""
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


def classes_behind(method: Any) -> HostArray | None:
    """The classes of the estimator whose predicting method this is, if it has one set of them."""
    names = "predict", "predict_proba", "predict_log_proba", "decision_function"
    if getattr(method, "__name__", None) not in names:
        return None
    owner = getattr(method, "__self__", None)
    classes = getattr(owner, "classes_", None)
    if classes is None or len(classes) < 2 or getattr(classes[0], "shape", None):
        return None
    return None if any(map(is_multilabel, parts_of(owner))) else to_host(as_array(classes))


def xgboost_settings(booster: Any) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(booster.save_config())["learner"]
    return settings


OLDEST_XGBOOST = (2, 1)
"""Earlier versions are not made for NumPy 2, and those before 2.0 have no `device` setting."""


def check_xgboost_version(model: object) -> None:
    """Raise ValueError if the model or callback, or any part of it, is of too old an XGBoost."""
    version = getattr(sys.modules.get("xgboost"), "__version__", None)
    if not version or tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_XGBOOST:
        return
    if "xgboost" in {library_of(kind) for part in parts_of(model) for kind in type(part).__mro__}:
        raise ValueError(
            f"XGBoost {version} is too old: gpu_pfi needs {'.'.join(map(str, OLDEST_XGBOOST))} or "
            "later. Upgrade it with: pip install --upgrade xgboost"
        )
