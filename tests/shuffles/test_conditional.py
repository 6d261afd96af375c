"""`conditional=True`, from the call to the result."""

from functools import partial

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

import gpu_pfi
from gpu_pfi.data import as_table
from gpu_pfi.shuffles.conditional import find_strata
from tests.support import reference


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
    """Each stratum's rows each take from the next, in the order that they have in the shuffle."""
    shuffles = gpu_pfi.permutations(len(X), n_repeats, 0)
    (strata,) = find_strata(as_table(X), [np.array(group)], 1)
    assert (strata is None) == (group == [2])
    donors = shuffles.copy()
    for stratum in [] if strata is None else set(strata):
        for own, shuffle in zip(donors, shuffles, strict=True):
            cycle = shuffle[strata[shuffle] == stratum]
            own[cycle] = np.roll(cycle, -1)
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
    assert (conditional[:2] < plain[:2] / 20).all()
    assert conditional[2] >= 0.95 * plain[2]
    groups = gpu_pfi.correlated_groups(X).values()
    assert [sorted(group) for group in groups if len(group) > 1] == [[0, 1]]


def kept(X, features=(0,), **options):
    """The share of each feature's plain importance that the conditional one has, for a sum."""
    X = np.asarray(X)
    model = LinearRegression().fit(np.eye(2, X.shape[1]), [0, 0])
    model.coef_ = np.ones(X.shape[1])
    options = {"metric": "mse", "features": list(features), "seed": 0, "n_repeats": 5} | options
    plain, conditional = (
        gpu_pfi.permutation_importance(model, X, X.sum(axis=1), conditional=each, **options)
        for each in (False, True)
    )
    return conditional.importances_mean / plain.importances_mean


exp = np.exp
RELATED = {
    "normal": lambda a, b, c, e: (a + 0.1 * e, a),
    "lognormal": lambda a, b, c, e: (exp(a) + 0.02 * e, exp(a)),
    "lognormal, relative noise": lambda a, b, c, e: (exp(2 * a + 0.05 * e), exp(2 * a)),
    "cauchy": lambda a, b, c, e: (a / b + 0.1 * e, a / b),
    "exponential of": lambda a, b, c, e: (exp(2 * a) + 0.02 * e, -a),
    "logarithm of": lambda a, b, c, e: (a + 0.05 * e, exp(3 * a)),
    "mostly zeros": lambda a, b, c, e: ((b > 2) * exp(a + 0.05 * e), (b > 2) * exp(a)),
    "rare flag": lambda a, b, c, e: (a > np.quantile(a, 0.99), a),
    "sum": lambda a, b, c, e: (a + b + c + 0.1 * e, a, b, c),
    "skewed sum": lambda a, b, c, e: (exp(2 * a) + exp(b) + 0.1 * e, exp(2 * a), exp(b)),
    "part of a sum": lambda a, b, c, e: (exp(a), exp(a) + exp(b) + exp(c), exp(b), exp(c)),
    "small difference": lambda a, b, c, e: (a + 0.05 * e, 100 * b + a, 100 * b),
    "product": lambda a, b, c, e: (exp(a + b), exp(a), exp(b)),
}


@pytest.mark.parametrize(("n_rows", "seed"), [(300, 0), (300, 1), (300, 2), (3_000, 3)])
@pytest.mark.parametrize("case", RELATED)
def test_what_other_columns_fix_loses_its_importance(case, n_rows, seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([*RELATED[case](*rng.normal(size=(4, n_rows))), rng.normal(size=n_rows)])
    copy, independent = kept(X, [0, X.shape[1] - 1])
    assert copy < 0.05 and independent > 0.8


def test_a_heavy_tail_beyond_the_sample_loses_its_importance():
    a, e = np.random.default_rng(0).normal(size=(2, 200_000))
    assert kept(np.c_[exp(2 * a) + 0.02 * e, exp(2 * a)], n_repeats=1) < 0.05


@pytest.mark.parametrize("rho", [0.3, 0.6, 0.9, 0.99])
def test_a_gaussian_pair_keeps_the_share_that_is_unexplained(rho):
    a, e = np.random.default_rng(0).normal(size=(2, 10_000))
    X = np.c_[rho * a + np.sqrt(1 - rho**2) * e, a]
    np.testing.assert_allclose(kept(X, [0, 1]), 1 - rho**2, rtol=0.06)


@pytest.mark.parametrize("n_rows", [301, 2_000])
def test_shuffles_are_permutations_in_which_no_row_is_its_own_donor(n_rows):
    a, e = np.random.default_rng(0).uniform(size=(2, n_rows))
    X, seen = np.c_[a + 0.02 * e, a], []

    def model(rows):
        seen.extend(np.array(rows).reshape(-1, n_rows, 2)[..., 0] if len(rows) >= n_rows else [])
        return rows[:, 0]

    options = {"metric": "mse", "features": [0], "n_repeats": 4, "seed": 0, "device": "cpu"}
    gpu_pfi.permutation_importance(model, X, a, conditional=True, n_jobs=1, **options)
    shuffled = np.unique([each for each in seen if (each != X[:, 0]).any()], axis=0)
    assert len(shuffled) == 4 and (shuffled != X[:, 0]).all()
    assert (np.sort(shuffled) == np.sort(X[:, 0])).all()


def test_the_answer_depends_on_the_seed_alone():
    X, y = near_copies(700, 6)
    X[:, 3] = X[:, 4] + X[:, 5] + 0.3 * X[:, 3]
    run = partial(gpu_pfi.permutation_importance, Ridge().fit(X, y), X, y, conditional=True, seed=0)
    whole = run(n_jobs=1).importances
    np.testing.assert_allclose(run(n_jobs=2, memory_limit=400_000).importances, whole, atol=1e-12)
    np.testing.assert_allclose(run(features=[3, 1]).importances, whole[[3, 1]], atol=1e-12)
    assert (run(seed=1).importances[1] != whole[1]).all()


def test_too_many_features_are_refused_at_once_and_go_in_parts(monkeypatch):
    X, y = near_copies(300, 4)
    run = partial(gpu_pfi.permutation_importance, Ridge().fit(X, y), X, y, conditional=True, seed=0)
    whole = run().importances
    monkeypatch.setattr("gpu_pfi.shuffles.conditional._MOST_PAIRS", 8)
    parts = [run(features=part).importances for part in ([0, 1], [2, 3])]
    np.testing.assert_allclose(np.vstack(parts), whole, atol=1e-12)
    monkeypatch.setattr("gpu_pfi.shuffles.conditional.Screen", None)
    with pytest.raises(ValueError, match=r"at most 2 features in a call, not 4.*features="):
        run()


def test_sequences_are_refused_with_a_way_out():
    X = np.random.default_rng(0).normal(size=(100, 4, 3))
    X[..., 1] = X[..., 0]
    run = partial(gpu_pfi.permutation_importance, lambda X: X[:, 0, 0], X, X[:, 0, 0], metric="mse")
    with pytest.raises(ValueError, match="correlated_groups"):
        run(conditional=True)
    pair, other = run(features=gpu_pfi.correlated_groups(X), seed=0).importances_mean
    assert pair == pytest.approx(2 * X[:, 0, 0].var(), rel=0.2) and other == 0


def test_exact_is_refused():
    with pytest.raises(ValueError, match="conditional=True"):
        gpu_pfi.Evaluator(*near_copies(100, 3), conditional=True, n_repeats="exact")
