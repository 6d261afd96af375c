"""`n_repeats="exact"` against brute force: every row paired with every donor."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

import gpu_pfi
from tests.support import pipeline_cases, reference, tree_cases
from tests.support.engines import forcing
from tests.support.exact import check_exact
from tests.support.paths import taking

GROUPS = {"single": [[0], [1], [2], [3]], "groups": [[0, 1], [1, 2], [2], [0, 1, 2, 3]]}


def fitted(model, target, n_rows=30):
    X_fitted, y_fitted, X, y = tree_cases.make_data(0, target, "")
    return model.fit(X_fitted[:, :4], y_fitted), X[:n_rows, :4], y[:n_rows]


def forest(kind=RandomForestRegressor):
    return kind(n_estimators=3, max_depth=5, random_state=0)


@pytest.mark.parametrize("weighted", [False, True], ids=["equal", "weighted"])
@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(
    ("engine", "kernel", "model", "target"),
    [
        ("forest", "trace", forest(), "value"),
        ("forest", "trace", forest(), "values"),
        ("stacked", "any", forest(), "value"),
        ("linear", "closed form", Ridge(), "value"),
        ("linear", "closed form", Ridge(), "values"),
        ("linear", "shift", PoissonRegressor(alpha=0.1), "positive"),
    ],
)
def test_regression_equals_brute_force(engine, kernel, model, target, groups, weighted, device):
    case, paths = fitted(model, target), [taking(kernel)]
    if engine == "forest" and device == "cpu":
        paths = [forcing(kernel), forcing("steps")]
    for path in paths:
        with path:
            check_exact(*case, GROUPS[groups], reference.REGRESSION, weighted, engine, device)


@pytest.mark.parametrize(("groups", "weighted"), [("single", False), ("groups", True)])
@pytest.mark.parametrize("target", ["binary", "classes"])
@pytest.mark.parametrize("engine", ["forest", "linear", "stacked"])
def test_classification_equals_brute_force(engine, target, groups, weighted, device):
    model = forest(RandomForestClassifier) if engine == "forest" else LogisticRegression()
    metrics = ["logloss", "brier", *reference.LABEL]
    check_exact(*fitted(model, target), GROUPS[groups], metrics, weighted, engine, device)


@pytest.mark.parametrize("engine", ["forest", "stacked"])
@pytest.mark.parametrize(
    "name",
    [
        *("xgboost-categories", "xgboost-missing-marker", "xgboost-sparse", "catboost-nan-max"),
        *("lightgbm-category-codes", "lightgbm-zero-as-missing", "histogram-text"),
    ],
)
def test_categories_and_missing_values_equal_brute_force(name, engine, device):
    model, X, y = tree_cases.CASES[name](0)
    groups = [[0], [2], [3], [4], [3, 4], [0, 3]]
    check_exact(model, X[:25], y[:25], groups, ["mse"], True, engine, device, 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "one_hot_forest",
        "pandas_output",
        "one_hot_neighbours",
        "every_selector",
        "mixing_in_a_branch",
    ],
)
def test_a_pipeline_equals_brute_force(name, device):
    model, X, y, engine = pipeline_cases.CASES[name](0)
    engine = "stacked" if name == "mixing_in_a_branch" else engine  # It needs whole shuffles.
    metrics = ["brier"] if hasattr(model, "classes_") else ["mse", "mae"]
    check_exact(
        model, X[-20:], y[-20:], [[0], [3], [4], [6], [0, 4]], metrics, True, engine, device
    )


@pytest.mark.parametrize(("engine", "model"), [("forest", forest()), ("linear", Ridge())])
def test_fast_engines_serve_many_rows_in_any_memory(engine, model, device):
    model, X, y = fitted(model, "value")
    options = {"metric": "mae", "n_repeats": "exact", "engine": engine, "device": device}
    few = gpu_pfi.permutation_importance(model, X, y, **options)
    X, y = np.tile(X, (2000, 1)), np.tile(y, 2000)
    for limit in None, 16_000_000:
        many = gpu_pfi.permutation_importance(model, X, y, memory_limit=limit, **options)
        reference.assert_matches(many, (few.baseline, few.scores), 1e-9)


@pytest.mark.parametrize(
    ("batch_size", "cause"), [(None, "whole shuffle"), (99, "distinct values")]
)
def test_quadratic_work_is_refused_before_it_starts(batch_size, cause):
    X, predicted = np.random.default_rng(0).normal(size=(20_000, 2)), []

    def function(X):
        predicted.append(len(X))
        return X[:, 0]

    with pytest.raises(ValueError, match=f"{cause}.*n_samples"):
        gpu_pfi.permutation_importance(
            function, X, X[:, 1], metric="mse", n_repeats="exact", batch_size=batch_size
        )
    assert sum(predicted) <= len(X)


@pytest.mark.parametrize("metric", ["auto", "auc", "pr_auc"])
def test_a_metric_that_is_no_sum_over_rows_is_refused(metric):
    case = fitted(LogisticRegression(), "binary")
    with pytest.raises(ValueError, match="logloss"):
        gpu_pfi.permutation_importance(*case, metric=metric, n_repeats="exact")
