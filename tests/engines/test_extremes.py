"""Values far apart in size, and faults that show only in rare rows."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from tests.support import reference

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 3))
Y = X.sum(axis=1) + RANDOM.normal(size=300)


def assert_equals_the_loop(model, X, y, metric, device, tolerance=1e-9):
    options = {"metric": metric, "n_repeats": 3, "seed": 0, "device": device}
    result = gpu_pfi.permutation_importance(model, X, y, **options)
    expected = reference.loop(lambda X: reference.model_score(model, X, y, metric), X)
    reference.assert_matches(result, expected, tolerance)
    return result


@pytest.mark.parametrize("metric", ["auc", "logloss"])
@pytest.mark.parametrize("huge", [1e6, 1e15, 1e30])
def test_one_huge_value_does_not_blur_a_linear_model(huge, metric, device):
    spoilt = X.copy()
    spoilt[0, 2] = huge
    assert_equals_the_loop(LogisticRegression().fit(X, Y > 0), spoilt, Y > 0, metric, device)


def test_a_float32_model_whose_terms_cancel_is_served_with_no_warning(device):
    model = LogisticRegression().fit(X.astype(np.float32), Y > 0)
    model.intercept_ -= 1e4 * model.coef_.sum()
    assert_equals_the_loop(model, (X + 1e4).astype(np.float32), Y > 0, "logloss", device, 1e-3)


@pytest.mark.parametrize("huge", [1e18, 1e30])
def test_one_huge_leaf_does_not_blur_the_others(huge, device):
    model = DecisionTreeRegressor(max_depth=5, random_state=0).fit(X, Y)
    model.tree_.value[model.apply(X[:1])] = huge
    options = {"n_repeats": 1, "device": device, "metric": "mae"}
    weights = 1.0 * (model.predict(X) < huge)
    result = gpu_pfi.permutation_importance(model, X, Y, sample_weight=weights, **options)
    assert result.baseline == pytest.approx(reference.model_score(model, X, Y, "mae", weights))


def fills_gaps(X):
    return np.where(np.isnan(X[:, 0]), 1e4 * np.nanmean(X[:, 0]), X[:, 0]) + X[:, 1]


def hides_behind_huge_values(X):
    return np.nan_to_num(X[:, 0]) * X[:, 1].std() + 1e9 * (X[:, 2] > 2)


@pytest.mark.parametrize("model", [fills_gaps, hides_behind_huge_values])
def test_a_slight_dependence_on_other_rows_is_found(model, device):
    X = np.random.default_rng(0).normal(size=(20_000, 3))
    y = X[:, 0] + 1e9 * (X[:, 2] > 2) * (model is hides_behind_huge_values)
    X[4321, 0] = np.nan
    options = {"metric": "mse", "n_repeats": 3, "seed": 0, "features": [0, 1], "device": device}
    result = gpu_pfi.permutation_importance(model, X, y, **options)
    expected = reference.loop(lambda X: ((model(X) - y) ** 2).mean(), X, [[0], [1]])
    reference.assert_matches(result, expected, 1e-9)


@pytest.mark.parametrize("constant", [0.1, 0.3, 1 / 3])
def test_r2_of_a_constant_that_is_missed_is_zero(constant, device):
    y = np.full(len(X), constant)
    result = gpu_pfi.permutation_importance(Ridge().fit(X, Y), X, y, metric="r2", device=device)
    assert result.baseline == 0 and not result.scores.any()


def test_a_booster_refuses_labels_that_are_not_its_class_numbers():
    lightgbm = pytest.importorskip("lightgbm")
    y = np.where(Y > 0, 1, -1)
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, y), 2)
    with pytest.raises(ValueError, match=r"classes are \[0, 1\]"):
        gpu_pfi.permutation_importance(booster, X, y, metric="accuracy")


def test_a_huge_value_in_any_row_leaves_a_linear_classifier_right():
    X = np.random.default_rng(0).normal(size=(2000, 3))
    y = X.sum(axis=1) > 0
    model = LogisticRegression().fit(X, y)
    X[101, 0] = 1e18  # between the rows of any sample
    result = gpu_pfi.permutation_importance(model, X, y, metric="brier", n_repeats=3, seed=0)
    expected = reference.loop(lambda rows: reference.model_score(model, rows, y, "brier"), X)
    reference.assert_matches(result, expected, 1e-12)
