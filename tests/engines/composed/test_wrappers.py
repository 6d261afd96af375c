"""Every wrapper, alone and nested at random, against the plain loop."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import calibration, ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import RFE, RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RANSACRegressor, Ridge, RidgeClassifier
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import SelfTrainingClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tests.support.wrapper_cases import assert_equals_loop, booster, forest, rows

BOTH = "forest+linear"
METHODS = ["sigmoid", "isotonic"] + ["temperature"] * hasattr(calibration, "_TemperatureScaling")
SAMPLED = {"n_estimators": 3, "max_features": 3, "bootstrap_features": True, "random_state": 0}


def linear(task):
    return LogisticRegression() if task else Ridge()


def pair(task):
    return [("trees", forest(task)), ("gone", "drop"), ("line", linear(task))]


def scaled(model):
    return make_pipeline(StandardScaler(), model)


def log_target(model):
    return TransformedTargetRegressor(model, func=np.log1p, inverse_func=np.expm1)


REGRESSORS = {
    "log target": (log_target(forest(0)), "forest"),
    "log target near 0": (log_target(Ridge(fit_intercept=False)), "linear"),
    "scaled target": (TransformedTargetRegressor(Ridge(), transformer=StandardScaler()), "linear"),
    "same target": (TransformedTargetRegressor(booster(0)), "forest"),
    "vote": (ensemble.VotingRegressor(pair(0), weights=[1, 5, 2]), BOTH),
    "stack": (ensemble.StackingRegressor(pair(0), cv=2), BOTH),
    "passthrough": (ensemble.StackingRegressor(pair(0)[:1], cv=2, passthrough=True), BOTH),
    "trees on a stack": (ensemble.StackingRegressor(pair(0), booster(0), cv=2), BOTH),
    "trees on a passthrough": (
        ensemble.StackingRegressor(pair(0), booster(0), cv=2, passthrough=True),
        BOTH,
    ),
    "bag of trees": (ensemble.BaggingRegressor(**SAMPLED), "forest"),
    "bag": (ensemble.BaggingRegressor(booster(0), **SAMPLED), "forest"),
    "boosted trees": (ensemble.AdaBoostRegressor(n_estimators=13, random_state=0), "forest"),
    "boosted deep trees": (
        ensemble.AdaBoostRegressor(DecisionTreeRegressor(), n_estimators=7, random_state=0),
        "forest",
    ),
    "boosted": (ensemble.AdaBoostRegressor(forest(0), n_estimators=3, random_state=0), "forest"),
    "elimination": (RFE(forest(0)), "forest"),
    "elimination by folds": (RFECV(Ridge(), cv=2), "linear"),
    "consensus": (RANSACRegressor(random_state=0, max_trials=3), "linear"),
    "search": (GridSearchCV(log_target(Ridge()), {"regressor__alpha": [1]}, cv=2), "linear"),
    "last in a pipeline": (scaled(log_target(scaled(forest(0)))), "forest"),
}


def classifiers(k):
    tree = DecisionTreeClassifier(max_depth=2)
    return {
        **{
            f"{method} {type(inner).__name__}": (
                CalibratedClassifierCV(inner, method=method, cv=2, ensemble=name != "forest"),
                name,
            )
            for method in METHODS
            for inner, name in [(forest(k, 5), "forest"), (RidgeClassifier(), "linear")]
        },
        "one against the rest": (OneVsRestClassifier(forest(k, max_depth=1)), "forest"),
        "decisions against the rest": (OneVsRestClassifier(booster(k)), "forest"),
        "soft vote": (ensemble.VotingClassifier(pair(k), voting="soft", weights=[1, 5, 2]), BOTH),
        "hard vote": (ensemble.VotingClassifier(pair(k)), BOTH),
        "weighted vote": (ensemble.VotingClassifier(pair(k), weights=[0.2, 1, 0.1]), BOTH),
        "stack": (ensemble.StackingClassifier(pair(k), cv=2), BOTH),
        "passthrough": (ensemble.StackingClassifier(pair(k), cv=2, passthrough=True), BOTH),
        "trees on a stack": (
            ensemble.StackingClassifier(pair(k), forest(k), cv=2, stack_method="predict"),
            BOTH,
        ),
        "bag of trees": (ensemble.BaggingClassifier(**SAMPLED | {"n_estimators": 4}), "forest"),
        "bag": (ensemble.BaggingClassifier(linear(k), **SAMPLED), "linear"),
        "bag of labels": (ensemble.BaggingClassifier(RidgeClassifier(), **SAMPLED), "linear"),
        "boosted trees": (ensemble.AdaBoostClassifier(tree, n_estimators=6), "forest"),
        "boosted": (
            ensemble.AdaBoostClassifier(forest(k, max_depth=2), n_estimators=3, random_state=0),
            "forest",
        ),
        "elimination": (RFE(booster(k)), "forest"),
    }


def metrics_for(model, task):
    if not task:
        return ["mse"]
    scores = ["brier", "auc"] if task == 2 else ["brier"]
    return ["accuracy", *scores * hasattr(model, "predict_proba")]


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressors(name, device, n_rows=150):
    (model, engine), (train, targets, X, y) = REGRESSORS[name], rows(0)
    model.fit(train, targets)
    result = assert_equals_loop(model, X[:n_rows], y[:n_rows], ["mse"], engine, device)
    assert result.engine_reason is None


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", classifiers(2))
def test_classifiers(name, n_classes, device, n_rows=150):
    (model, engine), (train, targets, X, y) = classifiers(n_classes)[name], rows(n_classes)
    metrics = metrics_for(model.fit(train, targets), n_classes)
    result = assert_equals_loop(model, X[:n_rows], y[:n_rows], metrics, engine, device)
    assert result.engine_reason is None


@pytest.mark.filterwarnings("ignore:y contains no unlabeled")
def test_frozen_and_self_trained_models():
    train, targets, X, y = rows(2)
    inner = FrozenEstimator(SelfTrainingClassifier(booster(2)).fit(train, targets))
    # Its own calibration rows lie on the knots.
    model = FrozenEstimator(CalibratedClassifierCV(inner, method="isotonic").fit(X, y))
    assert_equals_loop(model, X, y, ["auc", "accuracy"], "forest")


@pytest.mark.parametrize("pos_label", [None, 1, 4])
@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.1 * 3, "auto"])
def test_labels_at_a_threshold_are_the_models(threshold, pos_label, device, n_rows=150):
    train, targets, X, y = rows(2)
    model = FixedThresholdClassifier(forest(2, 10), threshold=threshold, pos_label=pos_label)
    model.fit(train, targets)
    assert_equals_loop(model, X[:n_rows], y[:n_rows], ["accuracy"], "forest", device)


@pytest.mark.parametrize("response", ["auto", "decision_function"])
def test_a_tuned_threshold_that_is_a_score(response):
    train, targets, X, y = rows(2)
    inner = booster(2).fit(train, targets)
    scores = inner.predict_proba(X)[:, 1] if response == "auto" else inner.decision_function(X)
    options = {"response_method": response, "cv": "prefit", "refit": False}
    model = TunedThresholdClassifierCV(inner, thresholds=np.unique(scores), **options).fit(X, y)
    assert model.best_threshold_ in scores
    assert_equals_loop(model, X, y, ["accuracy", "auc"], "forest")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_tied_votes_are_the_models(n_classes):
    train, targets, X, y = rows(n_classes)
    voters = [(str(seed), forest(2, 5, random_state=seed, max_features=1)) for seed in range(4)]
    model = ensemble.VotingClassifier(voters, voting="soft").fit(train, targets)
    assert np.isclose(*np.sort(model.predict_proba(X))[:, -2:].T).any()
    assert_equals_loop(model, X, y, ["accuracy"], "forest")
    model = OneVsRestClassifier(forest(2, 2)).fit(train, targets)
    skip_old_one_vs_rest(model)
    assert_equals_loop(model, X, y, ["accuracy"], "forest")


@pytest.mark.parametrize("method", METHODS)
def test_a_float32_booster_in_a_calibrator(method):
    train, targets, X, y = rows(2)
    inner = pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, max_depth=2, n_jobs=1)
    model = CalibratedClassifierCV(inner, method=method, cv=2).fit(train, targets > 1)
    assert_equals_loop(model, X, y > 1, ["brier", "accuracy"], "forest", tolerance=1e-5)


def test_several_targets(device, n_rows=150):
    train, targets, X, y = rows(0)
    targets, y = np.c_[targets, train[:, 3]], np.c_[y, X[:, 3]][:n_rows]
    for model, cut, metric in [
        (MultiOutputRegressor(forest(0)), lambda y: y, "mse"),
        (MultiOutputClassifier(forest(2)), lambda y: (y > [9, 0]) * [2, 5], "accuracy"),
        (OneVsRestClassifier(forest(2, 4)), lambda y: (y > [9, 0]) * 1, "accuracy"),
    ]:
        model.fit(train, cut(targets))
        assert_equals_loop(model, X[:n_rows], cut(y), [metric], "forest", device)


@pytest.mark.parametrize("container", [sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("name", ["bag", "boosted trees", "elimination", "trees on a passthrough"])
def test_containers(name, container):
    (model, engine), (train, targets, X, y) = REGRESSORS[name], rows(0, 60)
    train, X = container(train), container(X)
    if container is pd.DataFrame:
        train.columns = X.columns = list("abcd")
    assert_equals_loop(model.fit(train, targets), X, y, ["mse"], engine)


def test_missing_values_in_a_bag():
    train, targets, X, y = rows(0)
    train[::5, 0] = X[::4, 0] = X[::7, 1] = np.nan
    assert_equals_loop(REGRESSORS["bag of trees"][0].fit(train, targets), X, y, ["mse"], "forest")


def skip_old_one_vs_rest(model):
    if any(isinstance(each, OneVsRestClassifier) for each in (model, *model.get_params().values())):
        pytest.importorskip("sklearn", "1.7", reason="It gives NaN where every class scores 0.")


def nested(rng, task, depth):
    if not depth:
        return [forest(task, 2), booster(task), linear(task)][rng.integers(3)]

    def inner():
        return nested(rng, task, depth - 1)

    def two():
        return [("deep", inner()), ("bare", nested(rng, task, 0))]

    sampled, passthrough = SAMPLED | {"n_estimators": 2}, bool(rng.integers(2))
    makers = [
        lambda: CalibratedClassifierCV(inner(), method=METHODS[rng.integers(2)], cv=2),
        lambda: ensemble.VotingClassifier(two(), voting="soft", weights=rng.random(2)),
        lambda: ensemble.StackingClassifier(two(), linear(task), cv=2, passthrough=passthrough),
        lambda: ensemble.BaggingClassifier(inner(), bootstrap=False, **sampled),
        lambda: OneVsRestClassifier(inner()),
    ]
    if not task:
        makers = [
            lambda: log_target(inner()),
            lambda: ensemble.VotingRegressor(two()),
            lambda: ensemble.StackingRegressor(two(), cv=2, passthrough=passthrough),
            lambda: ensemble.BaggingRegressor(inner(), bootstrap=False, **sampled),
            lambda: ensemble.AdaBoostRegressor(inner(), n_estimators=2, random_state=0),
        ]
    model = makers[rng.integers(len(makers))]()
    return scaled(model) if rng.random() < 0.3 else model


@pytest.mark.parametrize("seed", range(12))
def test_random_nestings(seed, device):
    rng, task = np.random.default_rng(seed), [0, 2, 3][seed % 3]
    train, targets, X, y = rows(task, 120, seed)
    model = nested(rng, task, 2 if task else 3).fit(train, targets)
    skip_old_one_vs_rest(model)
    options = {"sample_weight": rng.random(len(y)), "n_jobs": 1 + seed % 2}
    if rng.integers(2):
        options["features"] = {"pair": [0, 2], "overlap": [2, 3], "one": [1]}
    metrics = ["brier", "accuracy"] if task else ["mse"]
    result = assert_equals_loop(model, X, y, metrics, None, device, **options)
    assert result.engine_reason is None and "stacked" not in result.engine
