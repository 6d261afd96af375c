"""Choosing the adapter that presents a user's object as a `Model`."""

from typing import Any

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.models.adapters.boosters import CatBoostModel, LightGBMBooster, LightGBMClassifier
from gpu_pfi.models.adapters.declared import declared, owner_of
from gpu_pfi.models.adapters.estimators import METHODS, Estimator
from gpu_pfi.models.adapters.functions import Function, Predictor
from gpu_pfi.models.adapters.networks import Network, network_of
from gpu_pfi.models.adapters.rapids import NVFOREST_CLASSES, CumlEstimator, NvForest
from gpu_pfi.models.adapters.traits import check_fitted, check_xgboost_version
from gpu_pfi.models.adapters.xgboost import XGBoostEstimator, XGBoostModel
from gpu_pfi.models.base import Model
from gpu_pfi.models.recognition import predicts_as_shipped


def adapt(model: Any) -> Model:
    """The `Model` for an estimator, Booster, network, function or `Predictor`."""
    if isinstance(model, Model):
        return model
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}. Pass a fitted instance of it.")
    if isinstance(model, Predictor):
        if (owner := owner_of(model)) is not None and (known := declared(model, adapt(owner))):
            return known
        if network_of(model.model) is None:
            return Function(model, model.function, model.output, model.classes)
        return Network(model, model.model, model.output, model.classes, model.forward)
    if network_of(model) is not None:
        return Network(model, model)
    check_fitted(model)
    if any(hasattr(model, method) for method in METHODS.values()):
        return _adapt_estimator(model)
    if callable(model):
        return Function(model, model)
    raise TypeError(
        "model must be a function, or have predict, predict_proba or decision_function; "
        f"got {type(model).__name__}. For any other, say how to call it with "
        "gpu_pfi.Predictor(model, forward=lambda model, X: ...)."
    )


def _adapt_estimator(model: Any) -> Model:
    check_xgboost_version(model)
    if is_instance(model, "xgboost", "Booster", "XGBModel"):
        direct = predicts_as_shipped(model) and not is_instance(model, "xgboost", "XGBRanker")
        if direct:
            return XGBoostModel(model)
        if is_instance(model, "xgboost", "XGBModel"):
            return XGBoostEstimator(model)
    if is_instance(model, "lightgbm", "Booster") and predicts_as_shipped(model):
        return LightGBMBooster(model)
    if is_instance(model, "lightgbm", "LGBMClassifier") and predicts_as_shipped(model):
        return LightGBMClassifier(model)
    if is_instance(model, "catboost", "CatBoost") and predicts_as_shipped(model):
        return CatBoostModel(model)
    if is_instance(model, "nvforest", *NVFOREST_CLASSES):
        return NvForest(model)
    if is_instance(model, "cuml", "Base"):
        return CumlEstimator(model)
    return Estimator(model)
