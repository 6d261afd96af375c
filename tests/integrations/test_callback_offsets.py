"""The boosters' callbacks with `offset=`, against the libraries' own evaluation in training."""

import numpy as np
import pytest
from scipy.special import expit

from tests.support.offset_cases import make_data


def logistic(margins, y):
    second = expit(margins)
    return second - y, second * (1 - second)


def xgboost_training(task, settings, offset_of=lambda offset: offset, **options):
    """The callback, unless `offset_of` is None; the model's bytes; and its losses by round."""
    xgboost = pytest.importorskip("xgboost")
    from gpu_pfi.integrations.xgboost import ImportanceCallback

    X, y, offset = make_data(task, 200)
    train, valid = (
        xgboost.DMatrix(X[rows], y[rows], base_margin=offset[rows])
        for rows in (slice(150), slice(150, None))
    )
    callbacks, log = [], {}
    if offset_of:
        given = offset_of(offset[150:])
        callbacks = [ImportanceCallback(X[150:], y[150:], every=2, offset=given, **options)]
    custom = (lambda margins, _: logistic(margins, y[:150])) if "output" in options else None
    booster = xgboost.train(
        {"max_depth": 2, "subsample": 0.8, "nthread": 1, **settings},
        train,
        4,
        evals=[(valid, "valid")],
        evals_result=log,
        verbose_eval=False,
        callbacks=callbacks,
        obj=custom,
    )
    losses = log["valid"].popitem()[1]
    if custom:
        second = expit(booster.predict(valid, output_margin=True).astype(float))
        losses = [-np.log(np.where(y[150:], second, 1 - second)).mean()]
    return callbacks, booster.save_raw(), losses


def lightgbm_training(task, settings, offset_of=lambda offset: offset, **options):
    lightgbm = pytest.importorskip("lightgbm")
    from gpu_pfi.integrations.lightgbm import ImportanceCallback

    X, y, offset = make_data(task, 200)
    train, valid = (
        lightgbm.Dataset(X[rows], y[rows], init_score=offset[rows])
        for rows in (slice(150), slice(150, None))
    )
    callbacks, log = [], {}
    if offset_of:
        given = offset_of(offset[150:])
        callbacks = [ImportanceCallback(X[150:], y[150:], every=2, offset=given, **options)]
    if "output" in options:
        settings = {"objective": lambda margins, _: logistic(margins, y[:150]), "metric": "l2"}
    booster = lightgbm.train(
        {"verbose": -1, "num_threads": 1, **settings},
        train,
        4,
        valid_sets=[valid],
        callbacks=[*callbacks, lightgbm.record_evaluation(log)],
    )
    losses = log["valid_0"].popitem()[1]
    if "output" in options:
        second = expit(booster.predict(X[150:]) + offset[150:])
        losses = [-np.log(np.where(y[150:], second, 1 - second)).mean()]
    return callbacks, booster.model_to_string(), losses


@pytest.mark.parametrize("engine", ["forest", "stacked"])
@pytest.mark.parametrize(
    ("train", "task", "settings", "options"),
    [
        (xgboost_training, "count", {"objective": "count:poisson", "eval_metric": "rmse"}, {}),
        (xgboost_training, 3, {"objective": "multi:softprob", "num_class": 3}, {}),
        (xgboost_training, 2, {}, {"output": "logit"}),
        (lightgbm_training, "count", {"objective": "poisson", "metric": "rmse"}, {}),
        (lightgbm_training, 3, {"objective": "multiclass", "num_class": 3}, {}),
        (lightgbm_training, 2, {}, {"output": "logit"}),
    ],
)
def test_the_baseline_is_the_librarys_own_loss(train, task, settings, options, engine):
    metric = "rmse" if task == "count" else "logloss"
    (callback,), model, losses = train(task, settings, metric=metric, engine=engine, **options)
    assert callback.history[4].baseline == pytest.approx(losses[-1], rel=1e-6)
    assert model == train(task, settings, None, **options)[1]


@pytest.mark.parametrize(
    ("train", "name"), [(xgboost_training, "base_margin"), (lightgbm_training, "init_score")]
)
def test_a_missing_or_misshapen_offset_stops_the_training(train, name):
    with pytest.raises(ValueError, match=f"trained with {name}.*offset="):
        train("value", {}, lambda offset: None)
    with pytest.raises(ValueError, match=r"^offset has 2 column"):
        train("value", {}, lambda offset: np.column_stack([offset, offset]))


def test_the_wrappers_are_seen_to_have_an_offset():
    xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")
    from gpu_pfi.integrations.lightgbm import ImportanceCallback as LightGBMCallback
    from gpu_pfi.integrations.xgboost import ImportanceCallback

    X, y, offset = make_data("value", 100)
    model = xgboost.XGBRegressor(n_estimators=2, callbacks=[ImportanceCallback(X, y, every=2)])
    with pytest.raises(ValueError, match="offset="):
        model.fit(X, y, base_margin=offset)
    model, callback = lightgbm.LGBMRegressor(n_estimators=2, verbose=-1), LightGBMCallback
    with pytest.raises(ValueError, match="offset="):
        model.fit(X, y, init_score=offset, callbacks=[callback(X, y, every=2)])

    # A training that goes on from another model has that model's scores as its init_score.
    later = callback(X, y, every=2)
    model.fit(X, y, init_model=model.fit(X, y).booster_, callbacks=[later])
    assert later.history[4].baseline == pytest.approx(np.mean((model.predict(X) - y) ** 2) ** 0.5)
