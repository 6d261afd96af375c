"""Boosters fitted with an offset, each with its library's own prediction for an offset."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest


class Case(NamedTuple):
    model: Any
    X: Any
    y: Any
    offset: Any
    predict: Any
    """`predict(X, offset)`: values or probabilities."""


def make_data(task, n_rows, categories=False):
    """`task` is "value", "count" or a number of classes. A model's intercept is far from 0."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, 3))
    X[:, 2] = X[:, 2] > 0
    offset = random.normal(size=(n_rows, 3) if task == 3 else n_rows)
    if task == 3:
        y = (2 * X + offset + random.gumbel(size=X.shape)).argmax(axis=1)
    else:
        margin = 1 + X[:, 0] - X[:, 2] + offset
        y = {
            "value": margin + random.normal(size=n_rows),
            "count": random.poisson(np.exp(margin / 2)).astype(float),
            2: (margin + random.logistic(size=n_rows) > 0).astype(int),
        }[task]
    if categories:
        X = pd.DataFrame(X, columns=["a", "b", "c"]).assign(c=X[:, 2].astype(int).astype(str))
        X["c"] = (X["c"] + random.choice(["x", "y"], n_rows)).astype("category")
    return X, y, offset


def xgboost_case(task, n_rows=120, bare=False, categories=False, **settings):
    xgboost = pytest.importorskip("xgboost")
    X, y, offset = make_data(task, n_rows, categories)
    kind = xgboost.XGBRegressor if isinstance(task, str) else xgboost.XGBClassifier
    if settings.get("booster") != "gblinear":
        settings = {"max_depth": 3, "enable_categorical": categories} | settings
    model = kind(n_estimators=4, n_jobs=1, **settings).fit(X, y, base_margin=offset)
    booster = model.get_booster().copy()
    if settings.get("objective") == "multi:softmax":
        booster.set_param({"objective": "multi:softprob"})

    def predict(X, offset):
        return booster.predict(xgboost.DMatrix(X, base_margin=offset, enable_categorical=True))

    return Case(model.get_booster() if bare else model, X, y, offset, predict)


def lightgbm_case(task, n_rows=120, bare=False, **settings):
    """LightGBM applies `init_score` only in training, where it shows its predictions to `feval`."""
    lightgbm = pytest.importorskip("lightgbm")
    X, y, offset = make_data(task, n_rows)
    kind = lightgbm.LGBMRegressor if isinstance(task, str) else lightgbm.LGBMClassifier
    settings |= {"n_estimators": 4, "num_leaves": 4, "learning_rate": 0.5, "min_child_samples": 3}

    def fit(**more):
        return kind(verbose=-1, n_jobs=1, **settings).fit(X, y, init_score=offset, **more)

    def predict(rows, offset):
        shown = []

        def note(_, predictions):
            shown.append(predictions.copy())
            return "nothing", 0.0, False

        valid = rows.copy(), np.resize(y, len(rows))
        fit(eval_set=[valid], eval_init_score=[offset], eval_metric=note)
        return shown[-1]

    return Case(fit().booster_ if bare else fit(), X, y, offset, predict)


def catboost_case(task, n_rows=120, bare=False, categories=False, **settings):
    catboost = pytest.importorskip("catboost")
    X, y, offset = make_data(task, n_rows, categories)
    settings |= {"iterations": 4, "depth": 3, "learning_rate": 0.5, "thread_count": 1}
    settings |= {"verbose": 0, "allow_writing_files": False}
    kind = catboost.CatBoostRegressor if isinstance(task, str) else catboost.CatBoostClassifier
    model = catboost.CatBoost(settings) if bare else kind(**settings)
    named = ["c"] if categories else None
    model.fit(catboost.Pool(X, y, cat_features=named, baseline=offset))
    model.set_scale_and_bias(1.5, [0.3, -0.2, 0.0][: 3 if task == 3 else 1])
    output = {"value": "RawFormulaVal", "count": "Exponent"}.get(task, "Probability")

    def predict(X, offset):
        return model.predict(catboost.Pool(X, cat_features=named, baseline=offset), output)

    return Case(model, X, y, offset, predict)


def row_losses(y, predicted):
    """The squared error of values, and the log loss of probabilities."""
    if y.dtype.kind == "f":
        return (predicted - y) ** 2
    if predicted.ndim == 1:
        predicted = np.column_stack([1 - predicted, predicted])
    return -np.log(predicted[np.arange(len(y)), y].astype(float))
