"""`oob_importance`, against a plain loop over the trees and against `oob_score_`."""

from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import ensemble
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import ExtraTreeClassifier

import gpu_pfi
from gpu_pfi.engines.forest.engine import ForestEngine
from tests.support import reference
from tests.support.paths import streaming, taking

pytestmark = pytest.mark.filterwarnings("ignore:.*(max_samples|bootstrap).*sample_weight")

ROUNDING = 1e-9
N_ROWS = 90
CASES = {
    "forest": ("RandomForestRegressor", "value", {}),
    "two-targets": ("RandomForestRegressor", "values", {"max_samples": 0.6}),
    "medians": ("RandomForestRegressor", "value", {"criterion": "absolute_error", "max_depth": 3}),
    "monotone": ("RandomForestRegressor", "value", {"monotonic_cst": [0, 1, 0, 0]}),
    "weighted": ("ExtraTreesRegressor", "value", {"bootstrap": True, "min_samples_leaf": 2}),
    "gaps": ("RandomForestClassifier", "binary", {}),
    "balanced": ("RandomForestClassifier", "classes", {"class_weight": "balanced_subsample"}),
    "sparse": ("ExtraTreesClassifier", "classes", {"bootstrap": True, "max_samples": 50}),
    "bag": ("BaggingRegressor", "value", {"max_features": 3, "bootstrap_features": True}),
    "weighted-bag": (
        "BaggingClassifier",
        "classes",
        {"estimator": ExtraTreeClassifier(max_depth=4), "max_features": 0.75, "max_samples": 0.7},
    ),
}


@cache
def fitted(name, n_rows=N_ROWS, n_trees=26):
    kind, task, settings = CASES[name]
    if name == "gaps":
        pytest.importorskip("sklearn", "1.8")  # Earlier trees miscount rows with missing values.
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, 4))
    X[:, 3] = X[:, 3] > 0
    y = X[:, 0] + X[:, 1] * X[:, 3] + random.normal(size=n_rows) / 2
    y = {
        "value": y,
        "values": np.column_stack([y, X[:, 2]]),
        "binary": np.where(y > 0, "yes", "no"),
        "classes": np.digitize(y, [-1, 0.5]) + 1,
    }[task]
    X[random.random(X.shape) < 0.1] = np.nan if name == "gaps" else 0
    X = sparse.csr_matrix(X) if name == "sparse" else X
    weights = random.integers(4, size=n_rows) * 0.7 if name.startswith("weighted") else None
    forest = getattr(ensemble, kind)(n_estimators=n_trees, random_state=0, **settings)
    return forest.set_params(oob_score=n_trees > 20).fit(X, y, sample_weight=weights), X, y


def predictor(forest, rows=slice(None)):
    """The mean of the trees that did not see each of these training rows."""
    everyone = np.arange(forest._n_samples)
    unseen = np.array([~np.isin(everyone[rows], each) for each in forest.estimators_samples_])
    columns = getattr(forest, "estimators_features_", [slice(None)] * len(unseen))
    method = "predict_proba" if hasattr(forest, "classes_") else "predict"

    def predict(X):
        trees = zip(forest.estimators_, columns, strict=True)
        answers = np.array([getattr(tree, method)(X[:, own]).T for tree, own in trees])
        return (np.einsum("t...r,tr->...r", answers, unseen) / unseen.sum(axis=0)).T

    return predict


def loop(forest, X, y, rows=slice(None), groups=None, donors=None, transform=lambda X: X):
    """The mean squared error, of values or of the classes' probabilities."""
    predict, truth = predictor(forest, rows), y[rows]
    if hasattr(forest, "classes_"):
        truth = truth[:, None] == forest.classes_

    def score(X):
        errors = (predict(transform(X)) - truth) ** 2
        return errors.mean() * (3 if truth.shape[1:] == (3,) else 1)

    return reference.loop(score, X[rows], groups, n_repeats=2, donors=donors)


def run(forest, X, y, **options):
    metric = "brier" if hasattr(forest, "classes_") else "mse"
    options = {"metric": metric, "n_repeats": 2, "seed": 0} | options
    return gpu_pfi.oob_importance(forest, X, y, **options)


@pytest.mark.parametrize("name", CASES)
def test_both_engines_equal_the_loop_and_the_forests_own_score(name, device):
    forest, X, y = fitted(name)
    expected = loop(forest, X, y)
    for engine in "forest", "stacked":
        result = run(forest, X, y, engine=engine, device=device)
        reference.assert_matches(result, expected, ROUNDING)
    result = run(forest, X, y, metric="auto", device=device)
    assert (result.engine, result.rows) == ("forest", None)
    assert result.baseline == pytest.approx(forest.oob_score_, abs=ROUNDING)


@pytest.mark.parametrize("kernel", ["steps", "trace", "walk"])
def test_each_kernel(kernel):
    case = fitted("balanced")
    with mock.patch.object(ForestEngine, "kernel", return_value=kernel), taking(kernel):
        reference.assert_matches(run(*case), loop(*case), ROUNDING)


def test_other_options(device):
    case = fitted("bag")
    grouped = run(*case, features={"pair": [1, 3], "first": [0]}, device=device)
    reference.assert_matches(grouped, loop(*case, groups=[[1, 3], [0]]), ROUNDING)

    exact = run(*case, n_repeats="exact", n_samples=12, confidence=0.95, device=device)
    baseline, scores = loop(*case, exact.rows, donors=reference.every_donor(12))
    reference.assert_matches(exact, (baseline, scores.mean(axis=1, keepdims=True)), ROUNDING)

    for options in {"conditional": True}, {"tolerance": 0.1}, {"sample_weight": np.arange(N_ROWS)}:
        fast, slow = (run(*case, engine=each, **options) for each in ("forest", "stacked"))
        reference.assert_matches(fast, (slow.baseline, slow.scores), ROUNDING)


def test_a_tie_of_mixed_leaves_goes_to_the_first_class(device):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(2000, 2)), random.integers(2, size=2000)
    forest = ensemble.RandomForestClassifier(6, min_samples_leaf=3, random_state=0).fit(X, y)
    for engine in "forest", "stacked":
        result = run(forest, X, y, metric="accuracy", engine=engine, device=device)
        second = predictor(forest, result.rows)(X[result.rows])[:, 1]
        assert np.isclose(second, 0.5).sum() > 50
        assert result.baseline == pytest.approx(np.mean((second > 0.5 + 1e-9) == y[result.rows]))


def test_rows_that_every_tree_saw_are_left_out(device):
    forest, X, y = fitted("forest", n_trees=3)
    seen = np.all([np.isin(range(N_ROWS), each) for each in forest.estimators_samples_], axis=0)
    result, sample = run(forest, X, y, device=device), run(forest, X, y, n_samples=30)
    assert seen.any() and result.rows.tolist() == np.flatnonzero(~seen).tolist()
    for each in result, sample:
        reference.assert_matches(each, loop(forest, X, y, each.rows), ROUNDING)


def test_streamed_rows(device):
    _, X, y = fitted("forest")
    X, y = np.tile(X, (300, 1)), np.tile(y, 300)
    forest = ensemble.BaggingRegressor(n_estimators=6, max_samples=40, bootstrap=False).fit(X, y)
    with streaming():
        result = run(forest, X, y, memory_limit=1_900_000, device=device)
    reference.assert_matches(result, loop(forest, X, y), ROUNDING)


def with_product(X):
    return X.assign(d=X["b"] * X["d"])


@pytest.mark.parametrize("kind", ["RandomForestRegressor", "BaggingRegressor"])
@pytest.mark.parametrize("step", [StandardScaler(), FunctionTransformer(with_product), PCA(2)])
def test_at_the_end_of_a_pipeline(step, kind):
    _, X, y = fitted("forest")
    forest = getattr(ensemble, kind)(n_estimators=5, max_samples=0.2, random_state=0)
    frame = pd.DataFrame(X, columns=list("abcd"))
    pipeline = make_pipeline(step, forest).fit(frame, y)
    result = run(pipeline, frame.assign(y=y), "y")
    assert result.engine == "forest" or isinstance(step, PCA)
    expected = loop(forest, X, y, transform=lambda X: np.array(step.transform(frame * 0 + X)))
    reference.assert_matches(result, expected, ROUNDING)


@pytest.mark.parametrize("name", CASES)
def test_other_rows_are_refused(name):
    forest, X, y = fitted(name)
    values = y if y.ndim == 1 else y[:, 0]
    ends, order = np.argsort(values)[[0, -1]], np.arange(N_ROWS)
    order[ends] = ends[::-1]
    for rows, targets, message in [
        (X[1:], y[1:], "X has 89 rows, and forest was fitted on 90"),
        (X[order], y[order], "X (and y do|does) not"),
        (X * 1.2, y, "X (and y do|does) not"),
        (X, y[order], "X and y do not give tree"),
    ]:
        with pytest.raises(ValueError, match=f"^{message}"):
            run(forest, rows, targets)


def test_what_it_cannot_serve_is_refused_by_name():
    forest, X, y = fitted("forest")
    grown = ensemble.BaggingRegressor(n_estimators=2, warm_start=True).fit(X, y)
    scored = ensemble.RandomForestRegressor(3, max_samples=5, oob_score=lambda y, predicted: 0.0)
    for model, options, message in [
        (Ridge().fit(X, y), {}, "forest is a Ridge"),
        (gpu_pfi.Predictor(forest, output="value"), {}, "forest is a Predictor"),
        (ensemble.BaggingRegressor(Ridge(), 2).fit(X, y), {}, "forest holds Ridge"),
        (ensemble.ExtraTreesRegressor(2).fit(X, y), {}, "bootstrap=True"),
        (grown.set_params(n_estimators=3).fit(X, y), {}, "warm_start"),
        (scored.fit(X, y), {"metric": "auto"}, "forest's own oob_score"),
        (forest, {"offset": y}, "^offset does not go with oob_importance"),
        (forest, {"clusters": np.arange(90) // 9}, "^clusters does not go with.*cv_importance"),
        (forest, {"metric": lambda model, X, y: 0.0}, "^oob_importance does not go with metric"),
        (forest, {"engine": "linear"}, "^engine='linear' cannot serve"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(model, X, y, **options)
