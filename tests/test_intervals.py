"""Intervals and rows' importances, against plain computations and against a known truth."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import gpu_pfi
from benchmarks import coverage
from tests import reference

N = 60
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 3))
Y = X @ [1.5, 1, -1] + X[:, 0] * X[:, 1] + RANDOM.normal(size=N)
WEIGHTS = RANDOM.uniform(0.2, 3, N) * (np.arange(N) > 1)
METRICS = [*reference.REGRESSION, "logloss", "brier", "accuracy", "auc"]


@cache
def fitted(classify, trees):
    y = (Y > 0.5).astype(int) if classify else Y
    if not trees:
        return (LogisticRegression() if classify else Ridge()).fit(X, y), y
    kind = GradientBoostingClassifier if classify else GradientBoostingRegressor
    return kind(n_estimators=12, max_depth=2, max_features=1, random_state=0).fit(X, y), y


def predictions(model, donors, feature):
    """Before the shuffle, (rows,), and after it, (repeats, rows)."""
    stack = np.vstack([X, *(reference.shuffled(X, [feature], each) for each in donors)])
    made = model.predict_proba(stack)[:, 1] if hasattr(model, "classes_") else model.predict(stack)
    return made[:N], made[N:].reshape(-1, N)


def row_losses(metric, y, predicted):
    if metric == "logloss":
        return -np.log(np.where(y == 1, predicted, 1 - predicted))
    if metric == "accuracy":
        return 1.0 * ((predicted > 0.5) != y)
    return abs(y - predicted) if metric == "mae" else (y - predicted) ** 2


def plain_loss(metric, y, predicted, weights):
    """Of (repeats, rows), with a weight for each of those cells. Larger is worse."""
    if metric == "auc":
        pairs = weights[:, y == 1, None] * weights[:, None, y == 0]
        wrong = (1 - np.sign(predicted[:, y == 1, None] - predicted[:, None, y == 0])) / 2
        return (pairs * wrong).sum() / pairs.sum()
    mean = (row_losses(metric, y, predicted) * weights).sum() / weights.sum()
    if metric == "r2":
        centre = (y * weights).sum() / weights.sum()
        return mean / (((y - centre) ** 2 * weights).sum() / weights.sum())
    return mean**0.5 if metric == "rmse" else mean


def influences(function, shape):
    """The slopes of a function of cells' multiplicities, where each is 1."""
    steps = 1e-4 * np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.reshape([function(1 + step) - function(1 - step) for step in steps], shape) / 2e-4


def plain_error(metric, y, before, after, donors, weights):
    """The infinitesimal jackknife: how the importance moves when one row counts a little more,
    as a receiver and as a donor. It takes numerical slopes, and no formula for any metric."""

    def importance(rows, cells):
        own = (weights * rows)[None]
        return plain_loss(metric, y, after, own * cells) - plain_loss(metric, y, before[None], own)

    # As a donor a row changes the shuffled loss alone, and is measured from each receiver's own.
    def change(cells):
        own, ones = weights * cells, np.ones_like(cells)
        if metric in ("rmse", "r2"):
            moved = row_losses(metric, y, after) - row_losses(metric, y, before)
            shift = np.average(moved, weights=own) - np.average(moved, weights=weights * ones)
            mse = plain_loss("mse", y, after, weights * ones)
            whole = plain_loss(metric, y, after, weights * ones)
            return whole * (1 + shift / mse) ** (0.5 if metric == "rmse" else 1)
        return plain_loss(metric, y, after, own) - plain_loss(metric, y, before + 0 * after, own)

    receiving = influences(lambda rows: importance(rows, np.ones(after.shape)), [N])
    giving = influences(lambda rows: change(rows[donors]), [N])
    variance = (N * (receiving + giving)).var(ddof=1)
    if len(donors) < N:
        repeats = len(donors)
        pairs = N * repeats * influences(change, after.shape)
        floor = pairs.var(axis=0, ddof=1).mean() / repeats / 2
        variance = max(variance - (pairs**2).mean() / repeats, floor)
    return np.sqrt(variance / N)


@cache
def plain_errors(metric, trees, n_repeats, weighted):
    model, y = fitted(metric not in reference.REGRESSION, trees)
    exact, weights = n_repeats == "exact", WEIGHTS if weighted else np.ones(N)
    donors = reference.every_donor(N) if exact else gpu_pfi.permutations(N, n_repeats, 0)
    each = [predictions(model, donors, feature) for feature in (0, 2)]
    return np.array([plain_error(metric, y, *made, donors, weights) for made in each])


@pytest.mark.parametrize("engine", ["linear", "forest", "stacked"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("metric", "n_repeats"),
    [(m, n) for m in METRICS for n in (3, "exact") if (m, n) != ("auc", "exact")],
)
def test_interval_equals_a_numerical_jackknife(metric, n_repeats, weighted, engine, device):
    model, y = fitted(metric not in reference.REGRESSION, engine != "linear")
    options = {"n_repeats": n_repeats, "sample_weight": WEIGHTS if weighted else None, "seed": 0}
    options |= {"metric": metric, "features": [0, 2], "engine": engine, "device": device}
    result = gpu_pfi.permutation_importance(model, X, y, confidence=0.9, **options)
    reach = norm.ppf(0.95) * plain_errors(metric, engine != "linear", n_repeats, weighted)
    assert reach.min() > 0
    centred = result.interval - result.importances_mean[:, None]
    np.testing.assert_allclose(centred, np.outer(reach, [-1, 1]), rtol=1e-5)
    np.testing.assert_allclose(
        result.scores, gpu_pfi.permutation_importance(model, X, y, **options).scores, rtol=1e-12
    )


@pytest.mark.parametrize("engine", ["linear", "forest", "stacked"])
@pytest.mark.parametrize(
    ("metric", "n_repeats"),
    [(m, n) for m in METRICS for n in (1, 3, "exact") if (m, n) != ("auc", "exact")],
)
def test_rows_equal_a_plain_loop_and_average_to_the_importance(metric, n_repeats, engine, device):
    model, y = fitted(metric not in reference.REGRESSION, engine != "linear")
    options = {"metric": metric, "n_repeats": n_repeats, "engine": engine, "device": device}
    result = gpu_pfi.permutation_importance(
        model, X, y, per_row=True, sample_weight=WEIGHTS, seed=0, **options
    )
    means = np.average(result.row_importances, axis=0, weights=WEIGHTS)
    np.testing.assert_allclose(means, result.importances_mean, rtol=1e-6, atol=1e-12)

    def losses(predicted):
        if metric != "auc":
            return row_losses(metric, y, predicted)
        # Each class answers for half of every pair that is ranked wrongly.
        signs = np.sign(predicted[:, None] - predicted) * (2 * y[:, None] - 1)
        pairs = (y[:, None] != y) * WEIGHTS / (WEIGHTS @ y) / (WEIGHTS @ (1 - y))
        return (pairs * (1 - signs) / 2).sum(axis=1) * WEIGHTS.sum() / 2

    donors = reference.every_donor(N) if result.exact else gpu_pfi.permutations(N, n_repeats, 0)
    for feature, rows in enumerate(result.row_importances.T):
        before, after = predictions(model, donors, feature)
        expected = np.mean([losses(each) for each in after], axis=0) - losses(before)
        if metric in ("rmse", "r2"):  # shared out in proportion to the squared errors
            expected *= result.importances_mean[feature] / np.average(expected, weights=WEIGHTS)
        np.testing.assert_allclose(rows, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("metric", ["rmse", "auc"])
@pytest.mark.parametrize("engine", ["forest", "stacked"])
def test_a_small_memory_limit_changes_nothing(metric, engine, device):
    model, y = fitted(metric == "auc", True)
    data = np.tile(X, (50, 1)), np.tile(y, 50)
    options = {"metric": metric, "engine": engine, "device": device, "seed": 0}
    options |= {"confidence": 0.95, "per_row": True, "sample_weight": np.tile(WEIGHTS, 50)}
    whole = gpu_pfi.permutation_importance(model, *data, **options)
    small = gpu_pfi.permutation_importance(model, *data, memory_limit=1.5e6, **options)
    np.testing.assert_allclose(small.interval, whole.interval, rtol=1e-9)
    np.testing.assert_allclose(small.row_importances, whole.row_importances, atol=1e-9)


def test_an_unused_feature_has_an_interval_of_zero(device):
    result = gpu_pfi.permutation_importance(
        lambda X: X[:, 0], X, Y, metric="rmse", confidence=0.95, per_row=True, device=device
    )
    assert result.interval[0, 1] > result.interval[0, 0]
    np.testing.assert_allclose(result.interval[1:], 0, atol=1e-12)
    assert not result.row_importances[:, 1:].any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_repeats": 1}, "n_repeats of 2"),
        ({"conditional": True}, "conditional=True"),
        ({"metric": "f1"}, "a loss for each row"),
        ({"metric": "pr_auc"}, "a loss for each row"),
    ],
)
def test_intervals_of_unproven_coverage_are_refused(options, cause):
    model, y = fitted(True, False)
    with pytest.raises(ValueError, match=cause):
        gpu_pfi.permutation_importance(model, X, y, confidence=0.95, **options)


@pytest.mark.parametrize("metrics", [["mse"], ["logloss", "auc"]], ids=str)
def test_intervals_cover_the_truth(metrics):
    found = coverage.coverage(metrics, [10, "exact"], False, 500, trials=300, population=200_000)
    # Over three features, 300 trials leave a standard error of about 0.7%.
    for metric, n_repeats, shares in found:
        assert 0.93 <= shares.mean() <= 0.97, (metric, n_repeats, shares)
