"""Whether a model's values are on the scale of y, so that an error such as RMSE means something.

The objectives listed are those known to be. One that a library adds later is not trusted.
"""

import json
import math
import re
from typing import Any

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.models.adapters.traits import xgboost_settings
from gpu_pfi.models.recognition import declared_type, final_estimators, library_of

_XGBOOST = {
    *("reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror"),
    *("reg:absoluteerror", "reg:quantileerror", "reg:expectileerror"),
    *("reg:gamma", "reg:tweedie", "count:poisson"),
    *("reg:logistic", "binary:logistic", "binary:hinge"),
}
_LIGHTGBM = {
    *("regression", "regression_l1", "huber", "fair", "quantile", "mape"),
    *("poisson", "gamma", "tweedie", "binary", "cross_entropy"),
}
_CATBOOST = {
    *("RMSE", "MAE", "MAPE", "RMSPE", "Huber", "LogCosh", "Lq", "Quantile", "Expectile"),
    *("MultiRMSE", "MultiRMSEWithMissingValues"),
}
_CATBOOST_LOGARITHMS = {"Poisson", "Tweedie"}

_SURVIVAL_LIBRARIES = {"sksurv", "lifelines", "pycox", "xgbse"}
_SURVIVAL_METHODS = "predict_survival_function", "predict_cumulative_hazard_function"
_UNSUPERVISED = {"clusterer", "density_estimator", "DensityEstimator"}

CUSTOM_OBJECTIVE = "it has a custom objective, so its values may be margins"


def why_off_scale(model: Any) -> str | None:
    """The clause for `Model.off_scale`; None where nothing is known against the model."""
    return next(filter(None, map(_estimator_reason, final_estimators(model))), None)


def refusal(off_scale: str) -> str:
    return (
        f"metric='auto' cannot compare this model's output with y: {off_scale}. Pass "
        "metric=gpu_pfi.Metric(function, greater_is_better=...) with a function of (y, prediction) "
        "that suits the model, such as the loss that it was trained on. If only the order of its "
        "values counts, pass 'ndcg', 'c_index@risk' or 'c_index@time'. If its output does estimate "
        "y, say so by naming a metric such as 'rmse'."
    )


def _estimator_reason(model: Any) -> str | None:
    declared = declared_type(model)
    if any(hasattr(model, name) for name in _SURVIVAL_METHODS) or any(
        library_of(kind) in _SURVIVAL_LIBRARIES for kind in type(model).__mro__
    ):
        return "it is a survival model, which may predict a risk and whose y may be censored"
    if declared in _UNSUPERVISED:
        return "it numbers its clusters in its own way, which metric='adjusted_rand_score' allows"
    if declared == "classifier":
        return None
    if is_instance(model, "xgboost", "Booster", "XGBModel"):
        return _xgboost_reason(model)
    if is_instance(model, "lightgbm", "Booster", "LGBMModel"):
        objective = lightgbm_objective(getattr(model, "booster_", model))
        return (
            CUSTOM_OBJECTIVE if objective == "custom" else _objective_reason(objective, _LIGHTGBM)
        )
    if is_instance(model, "catboost", "CatBoost"):
        return _catboost_reason(model)
    return None


def lightgbm_objective(booster: Any) -> str:
    # `params` may hold any alias of the objective, or none; the model's text is canonical.
    header = booster.model_to_string(num_iteration=1).partition("\nfeature_names=")[0]
    found = re.search(r"^objective=(\w+)", header, re.MULTILINE)
    return found[1] if found else "custom"


def _objective_reason(objective: str, on_scale: set[str]) -> str | None:
    if objective in on_scale:
        return None
    return f"its objective is {objective!r}, whose predictions are not known to estimate y"


def _xgboost_reason(model: Any) -> str | None:
    wrapped = is_instance(model, "xgboost", "XGBModel")
    if wrapped and callable(model.objective):
        return CUSTOM_OBJECTIVE
    booster = model.get_booster() if wrapped else model
    settings = xgboost_settings(booster)
    objective, sizes = settings["objective"], settings["learner_model_param"]
    for name in "quantile", "expectile":
        levels = objective.get(f"{name}_loss_param", {}).get(f"{name}_alpha", "")
        if "," in levels:
            return f"it predicts several {name}s of y"
    # A Booster records a custom objective as the default one. One trace is that the intercept
    # was to be estimated and kept its starting value. A wrapper has one only if set or loaded.
    intercepts = {float(each) for each in sizes["base_score"].strip("[]").split(",")}
    given = sizes.get("boost_from_average") != "1"
    forgets = not wrapped or model.base_score is not None
    if objective["name"] == "reg:squarederror" and forgets:
        if not given and intercepts == {0.5}:
            return (
                "its intercept is XGBoost's initial 0.5, which is the sign of a custom objective "
                "unless the mean of y was exactly that"
            )
        if given and _hessian_changes(booster, settings["gradient_booster"]):
            return "its hessians change between rounds, which is the sign of a custom objective"
    return _objective_reason(objective["name"], _XGBOOST)


def _hessian_changes(booster: Any, settings: dict[str, Any]) -> bool:
    """Under the squared error, the hessian at each tree's root is the weight of its rows.

    That is the same in each round unless rows are sampled, and without weights it is whole.
    """
    trees = settings.get("gbtree", settings).get("tree_train_param")
    n_rounds = booster.num_boosted_rounds()
    if trees is None or n_rounds < 2 or float(trees["subsample"]) < 1:
        return False
    ends = (booster[at : at + 1].save_raw("json").decode() for at in (0, n_rounds - 1))
    found = (re.search(r'"sum_hessian":\[([^,\]]+)', text) for text in ends)
    roots = [float(each[1]) for each in found if each]
    changes = any(not math.isclose(root, roots[0], rel_tol=1e-4) for root in roots)
    return changes and not all(root.is_integer() for root in roots)


def catboost_loss(model: Any) -> tuple[str, dict[str, str]]:
    """The name and the settings of the loss."""
    recorded = dict(model.get_metadata())
    # A sum of models keeps its loss, but no parameters.
    loss = json.loads(recorded.get("params", "{}")).get("loss_function")
    loss = loss or json.loads(recorded.get("loss_function", "{}"))
    return loss.get("type", "unrecorded"), loss.get("params") or {}


def _catboost_reason(model: Any) -> str | None:
    name, _ = catboost_loss(model)
    if name.startswith("PythonUserDefined"):
        return CUSTOM_OBJECTIVE
    # Only a CatBoostRegressor whose own parameters name such a loss undoes the logarithm.
    if name in _CATBOOST_LOGARITHMS:
        kind = getattr(model, "_get_default_prediction_type", None)
        return None if kind and kind() == "Exponent" else "it predicts the logarithm of y"
    return _objective_reason(name, _CATBOOST)
