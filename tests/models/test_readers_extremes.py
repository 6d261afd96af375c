"""Models that were fitted on infinite and huge values, and readers that fail."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

import gpu_pfi
from gpu_pfi.errors import EngineFailure
from gpu_pfi.models import readers
from gpu_pfi.models.readers import read
from tests.support import reference, tree_cases
from tests.support.flat_forms import assert_predicts_like

# scikit-learn subtracts infinities while it bins, and sums huge values to see if all are finite.
pytestmark = pytest.mark.filterwarnings(
    "ignore:(invalid value|overflow) encountered in (subtract|add|reduce|multiply)"
)

LARGEST = float(np.finfo(np.float32).max)
HUGE = [LARGEST, -LARGEST, 1e30, 1e-45]
BEYOND = [np.inf, -np.inf, 1e300, -1e300, 1.7e308]

# For each model, the values that it takes.
TAKES = {
    "xgboost-regressor": [*HUGE, np.nan],
    "lightgbm-regressor": [*HUGE, *BEYOND, np.nan],
    "lightgbm-zero-as-missing": [*HUGE, *BEYOND, np.nan],
    "lightgbm-nothing-missing": [*HUGE, *BEYOND, np.nan],
    "catboost-regressor": [*HUGE, np.inf, 1e300, np.nan],
    "catboost-nan-max": [*HUGE[1:], np.nan],
    "histogram-regressor": [*HUGE, *BEYOND, np.nan],
    "forest-regressor": [*HUGE, np.nan],
    "extra-trees-regressor": [*HUGE, np.nan],
    "boosting-regressor": HUGE,
}


def with_extremes(seed, values, n_rows=400):
    """Each value fills a share of the first column, and has an effect of its own."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    y = X[:, 0] * X[:, 2] + X[:, 1]
    kind = rng.integers(4 * len(values), size=n_rows)
    for number, value in enumerate(values):
        X[kind == number, 0], y[kind == number] = value, 3 * (-1) ** number * (1 + number)
    return X, y


def assert_equals_loop(model, X, y, device="cpu", engine="forest"):
    result = gpu_pfi.permutation_importance(
        model, X, y, metric="mse", n_repeats=3, seed=0, device=device
    )
    assert result.engine == engine, result.engine_reason
    expected = reference.loop(lambda X: reference.score("mse", y, model.predict(X)), X)
    reference.assert_matches(result, expected, 1e-5)
    return result


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", TAKES)
def test_a_model_fitted_on_extremes_is_read(name, seed, device):
    model, values = tree_cases.CASES[name](0)[0], TAKES[name]
    met = np.random.default_rng(seed).permutation(values)[: 1 + seed * 3]
    X, y = with_extremes(seed + 9, values)
    model.fit(*with_extremes(seed, met))
    assert_predicts_like(model, X)
    assert_equals_loop(model, X, y, device)


@pytest.mark.parametrize("seed", range(4))
def test_no_value_is_below_a_threshold_of_nan(seed, device):
    X, y = with_extremes(seed, [np.inf, np.nan, -np.inf])
    model = HistGradientBoostingRegressor(max_iter=8, min_samples_leaf=3).fit(X, y)
    # Fitting on infinity leaves such thresholds in some versions only.
    for [tree] in model._predictors:
        splits = np.flatnonzero(tree.nodes["is_leaf"] == 0)
        tree.nodes["num_threshold"][splits[1 + seed :: 3]] = np.nan
    assert_predicts_like(model, X)
    assert_equals_loop(model, X, y, device)


def test_histogram_boosting_fitted_on_a_little_infinity():
    n_compared = 0
    for seed in range(6):
        X, y = with_extremes(seed, [np.inf, np.nan], 1500)
        model = HistGradientBoostingRegressor(max_iter=15).fit(X[:1200], y[:1200])
        if np.ptp(model.predict(X)):  # Some versions of scikit-learn fit a constant to some seeds.
            assert_equals_loop(model, X[1200:], y[1200:])
            n_compared += 1
    assert n_compared


def test_infinity_may_be_xgboosts_marker_of_missing_values():
    X, y = with_extremes(0, [np.inf, np.nan])
    model = pytest.importorskip("xgboost").XGBRegressor(n_estimators=5, missing=np.inf, n_jobs=1)
    assert_equals_loop(model.fit(X, y), X, y)


@pytest.mark.parametrize("value", [-np.inf, -1e300, np.inf])
@pytest.mark.parametrize("name", ["catboost-regressor", "catboost-nan-max"])
def test_catboost_may_be_fitted_on_infinity(name, value):
    X, y = with_extremes(0, [value, np.nan])
    assert_equals_loop(tree_cases.CASES[name](0)[0].fit(X, y), X, y)


def test_a_threshold_of_nan_at_a_category_split_changes_nothing(monkeypatch):
    model, X, _ = tree_cases.CASES["histogram-categories"](0)
    forest = read(model)
    threshold = forest.threshold.copy()
    threshold[forest.category_nodes] = np.nan
    changed = replace(forest, threshold=threshold)
    monkeypatch.setitem(readers._READERS, f"sklearn.{type(model).__name__}", lambda _: changed)
    assert_predicts_like(model, X)


@pytest.mark.parametrize(
    ("name", "attribute"),
    [
        ("histogram-regressor", "_predictors"),
        ("forest-regressor", "estimators_"),
        ("linear-PoissonRegressor", "_base_loss"),
        ("linear-RidgeClassifier", "_label_binarizer"),
    ],
)
def test_a_fitted_model_that_lacks_an_attribute_is_a_failure(name, attribute):
    model = tree_cases.CASES[name](0)[0]
    delattr(model, attribute)
    with pytest.raises(EngineFailure, match=attribute):
        read(model)


@pytest.mark.parametrize(
    ("name", "method", "old", "new"),
    [
        ("xgboost-booster", "save_raw", b"split_type[$", b"split_type[#"),
        ("xgboost-booster", "save_raw", b"split_indices", b"split_columns"),
        ("lightgbm-booster-best-iteration", "model_to_string", "\nTree=", "\ntree="),
        ("lightgbm-booster-best-iteration", "model_to_string", "end of trees", "end"),
    ],
)
def test_an_unknown_layout_warns_and_gives_the_right_answer(name, method, old, new, monkeypatch):
    model, X, y = tree_cases.CASES[name](0)
    options = {"metric": "mse", "n_repeats": 2, "seed": 0}
    expected = gpu_pfi.permutation_importance(model, X, y, engine="forest", **options)
    dump = getattr(type(model), method)
    monkeypatch.setattr(type(model), method, lambda *a, **k: dump(*a, **k).replace(old, new))
    with pytest.warns(gpu_pfi.FallbackWarning):
        result = gpu_pfi.permutation_importance(model, X, y, **options)
    assert result.engine == "stacked"
    np.testing.assert_allclose(result.scores, expected.scores, rtol=1e-5)
