"""Reading the `Objective` of each library's models."""

import re
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.models.adapters import scales
from gpu_pfi.models.adapters.traits import xgboost_settings
from gpu_pfi.models.objective import Objective
from gpu_pfi.models.recognition import declared_type, final_estimators, library_of, named_steps

_POWERS = {"poisson": 1.0, "gamma": 2.0}

_CATBOOST_RANKINGS = {
    *("PairLogit", "PairLogitPairwise", "YetiRank", "YetiRankPairwise", "LambdaMart"),
    *("StochasticFilter", "StochasticRank", "QueryCrossEntropy", "QueryRMSE", "QuerySoftMax"),
    "GroupQuantile",
}


def objective_of(model: Any) -> Objective:
    """What all of the estimators that make a model's predictions agree on."""
    # `final_estimators` stops short of a lone tree at the end of a pipeline or search.
    finals = [named_steps(final)[-1][1] for final in final_estimators(model)]
    each = zip(*map(_of_estimator, finals), strict=True)
    return Objective(*(values[0] if len(set(values)) == 1 else None for values in each))


def _of_estimator(model: Any) -> Objective:
    if is_instance(model, "xgboost", "Booster", "XGBModel"):
        found = _of_xgboost(model)
    elif is_instance(model, "lightgbm", "Booster", "LGBMModel"):
        found = _of_lightgbm(getattr(model, "booster_", model))
    elif is_instance(model, "catboost", "CatBoost"):
        found = _of_catboost(model)
    elif is_instance(model, "sksurv.base", "SurvivalAnalysisMixin"):
        # Its own `score` takes the direction from this attribute.
        return Objective("risk" if getattr(model, "_predict_risk_score", True) else "time")
    elif declared_type(model) == "regressor":
        found = _of_sklearn(model)
    else:
        return Objective()
    is_other = found.predicts == "probability" or scales.why_off_scale(model)
    return found if is_other else found._replace(predicts="y")


def _of_sklearn(model: Any) -> Objective:
    if library_of(getattr(model, "fit", None)) != "sklearn":
        return Objective()
    if is_instance(model, "sklearn.linear_model", "TweedieRegressor"):
        return Objective(power=float(model.power))
    for name, power in _POWERS.items():
        if is_instance(model, "sklearn.linear_model", f"{name.title()}Regressor"):
            return Objective(power=power)
    if is_instance(model, "sklearn.linear_model", "QuantileRegressor"):
        return Objective(quantile=float(model.quantile))
    loss = next(
        (getattr(model, n) for n in ("loss", "strategy", "criterion") if n in vars(model)), 0
    )
    if loss == "quantile":
        return Objective(
            quantile=float(model.quantile if "quantile" in vars(model) else model.alpha)
        )
    return Objective(power=_POWERS.get(loss) if isinstance(loss, str) else None)


def _of_xgboost(model: Any) -> Objective:
    wrapped = is_instance(model, "xgboost", "XGBModel")
    if wrapped and callable(model.objective):
        return Objective()
    settings = xgboost_settings(model.get_booster() if wrapped else model)
    objective = settings["objective"]
    kind, _, name = objective["name"].partition(":")
    if kind == "rank":
        # The last metric is the one that stops training early. XGBoost adds ndcg@32 unasked.
        names = [each["name"] for each in settings.get("metrics", ()) if each["name"] != "ndcg@32"]
        asked = (model.eval_metric if wrapped else None) or names
        cutoffs = re.findall(r"ndcg@(\d+)", str(asked))
        return Objective("relevance", cutoff=int(cutoffs[-1]) if cutoffs else None)
    if name in ("cox", "aft"):
        return Objective("risk" if name == "cox" else "time")
    if kind == "binary" or name == "logistic":
        return Objective(None if name == "logitraw" else "probability")
    if name == "tweedie":
        power = objective["tweedie_regression_param"]["tweedie_variance_power"]
        return Objective(power=_as_typed(power))
    if name == "quantileerror":
        levels = objective["quantile_loss_param"]["quantile_alpha"].strip("[]()")
        return Objective(quantile=None if "," in levels else _as_typed(levels))
    return Objective(power=_POWERS.get(name))


def _as_typed(text: str) -> float:
    """XGBoost keeps 0.9 as a float32, and writes it as 0.899999976."""
    return float(str(np.float32(text)))


def _of_lightgbm(booster: Any) -> Objective:
    name, text = scales.lightgbm_objective(booster), booster.model_to_string(num_iteration=1)

    def setting(key: str) -> float | None:
        found = re.search(rf"^\[{key}: ([\d.e+-]+)\]$", text, re.MULTILINE)
        return float(found[1]) if found else None

    if name in ("lambdarank", "rank_xendcg"):
        cutoff = setting("eval_at")  # It lists several by default.
        return Objective("relevance", cutoff=None if cutoff is None else int(cutoff))
    if name in ("binary", "cross_entropy"):
        return Objective("probability")
    if name == "tweedie":
        return Objective(power=setting("tweedie_variance_power"))
    if name == "quantile":
        return Objective(quantile=setting("alpha"))
    return Objective(power=_POWERS.get(name))


def _of_catboost(model: Any) -> Objective:
    name, settings = scales.catboost_loss(model)
    if name in _CATBOOST_RANKINGS or is_instance(model, "catboost", "CatBoostRanker"):
        found = re.match(r"NDCG:.*\btop=(\d+)", str(model.get_all_params().get("eval_metric")))
        return Objective("relevance", cutoff=int(found[1]) if found else None)
    if name in ("Cox", "SurvivalAft"):
        return Objective("risk" if name == "Cox" else "time")
    if name == "Poisson":
        return Objective("logarithm", power=1.0)
    if name == "Tweedie":
        power = settings.get("variance_power")
        return Objective("logarithm", power=None if power is None else float(power))
    if name == "Quantile":
        return Objective(quantile=float(settings.get("alpha", 0.5)))
    return Objective()
