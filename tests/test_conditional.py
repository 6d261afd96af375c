"""`conditional=True`, from the call to the result."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import gpu_pfi
from gpu_pfi.conditional import find_strata
from gpu_pfi.data import as_table
from tests import reference


def near_copies(n_rows, n_columns):
    """Column 1 is nearly column 0. The others are independent."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, n_columns))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    return X, X[:, :3].sum(axis=1) + 0.5 * random.normal(size=n_rows)


def fit(engine, X, y):
    forest = RandomForestRegressor(5, max_depth=6, max_features=0.6, random_state=0)
    return (Ridge() if engine == "linear" else forest).fit(X, y)


def plain_donors(X, group, n_repeats):
    """Each stratum's rows take from each other, in the order that they have in the shuffle."""
    shuffles = gpu_pfi.permutations(len(X), n_repeats, 0)
    (strata,) = find_strata(as_table(X), [np.array(group)], 1)
    assert (strata is None) == (group == [2])
    donors = shuffles.copy()
    for stratum in [] if strata is None else set(strata):
        for own, shuffle in zip(donors, shuffles, strict=True):
            own[strata == stratum] = [row for row in shuffle if strata[row] == stratum]
    return donors


def plain_loop(evaluate, X, groups):
    each = [reference.loop(evaluate, X, [g], donors=plain_donors(X, g, 3)) for g in groups]
    return each[0][0], np.vstack([scores for _, scores in each])


@pytest.mark.parametrize("memory_limit", [None, 400_000])
@pytest.mark.parametrize("engine", ["linear", "forest", "stacked"])
def test_equals_a_plain_loop_within_strata(engine, memory_limit, device):
    X, y = near_copies(600, 4)
    model, weights = fit(engine, X, y), np.linspace(0.1, 2, 600)
    groups = {"first": [0], "alone": [2], "copy": [1], "pair": [1, 2]}
    options = {"engine": engine, "device": device, "memory_limit": memory_limit, "seed": 0}
    options |= {"metric": "mse", "n_repeats": 3, "features": groups, "sample_weight": weights}
    result = gpu_pfi.permutation_importance(model, X, y, conditional=True, per_row=True, **options)
    assert result.conditional
    expected = plain_loop(
        lambda X: reference.model_score(model, X, y, "mse", weights), X, groups.values()
    )
    reference.assert_matches(result, expected, 1e-7)
    means = np.average(result.row_importances, axis=0, weights=weights)
    np.testing.assert_allclose(means, result.importances_mean)


@pytest.mark.parametrize("engine", ["linear", "stacked"])
def test_auc_on_a_sample_equals_a_plain_loop(engine, device):
    X, y = near_copies(900, 3)
    model, options = LogisticRegression().fit(X, y > 0), {"engine": engine, "device": device}
    result = gpu_pfi.permutation_importance(
        model, X, y > 0, conditional=True, n_samples=500, n_repeats=3, seed=0, **options
    )
    X, y = X[result.rows], y[result.rows] > 0
    expected = plain_loop(lambda X: reference.model_score(model, X, y, "auc"), X, [[0], [1], [2]])
    reference.assert_matches(result, expected, 1e-7)


@pytest.mark.parametrize("engine", ["linear", "forest", "stacked"])
def test_near_copies_lose_their_importance_and_an_independent_feature_keeps_its_own(engine, device):
    X, y = near_copies(2000, 100)
    model, options = fit(engine, X[:1000], y[:1000]), {"engine": engine, "device": device}
    plain, conditional = (
        gpu_pfi.permutation_importance(
            model, X, y, metric="mse", features=[0, 1, 2], conditional=each, seed=0, **options
        ).importances_mean
        for each in (False, True)
    )
    assert plain.min() > 0.1
    assert (conditional[:2] < plain[:2] / 5).all()
    assert conditional[2] >= 0.95 * plain[2]
    groups = gpu_pfi.correlated_groups(X).values()
    assert [sorted(group) for group in groups if len(group) > 1] == [[0, 1]]


def test_a_heavy_tailed_near_copy_loses_its_importance_too():
    X, _ = near_copies(30_000, 3)
    X[:, :2] += (np.exp(1.5 * X[:, 0]) - X[:, 0])[:, None]
    y = X.sum(axis=1)
    options = {"metric": "mse", "features": [1], "seed": 0}
    plain, conditional = (
        gpu_pfi.permutation_importance(Ridge().fit(X, y), X, y, conditional=each, **options)
        for each in (False, True)
    )
    assert conditional.importances_mean < plain.importances_mean / 5
    assert np.bincount(find_strata(as_table(X), [np.array([1])], 1)[0]).min() >= 30


def test_exact_is_refused():
    with pytest.raises(ValueError, match="conditional=True"):
        gpu_pfi.Evaluator(*near_copies(100, 3), conditional=True, n_repeats="exact")
