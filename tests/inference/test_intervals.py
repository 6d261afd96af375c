"""Intervals and rows' importances, against plain computations and against a known truth."""

from functools import cache

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import kurtosis, norm, skew, t
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

import gpu_pfi
from benchmarks import coverage, populations
from gpu_pfi.execution import outcome
from gpu_pfi.inference import intervals
from gpu_pfi.inference.sample_size import SampleSize, sample_size
from tests.support import reference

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


def plain_moments(metric, y, before, after, donors, weights):
    """The infinitesimal jackknife: how the importance moves when one row counts a little more,
    as a receiver and as a donor. It takes numerical slopes, and no formula for any metric.

    Returns the moments for the difference and for the ratio, then the largest fall and rise."""

    def baseline(rows):
        return plain_loss(metric, y, before[None], (weights * rows)[None])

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
    noise = floor = 0
    if len(donors) < N:
        repeats = len(donors)
        pairs = N * repeats * influences(change, after.shape)
        noise, floor = (pairs**2).mean() / repeats, pairs.var(axis=0, ddof=1).mean() / repeats / 2

    def moments(rows):
        error = np.sqrt(max((N * rows).var(ddof=1) - noise, floor) / N)
        return [error, skew(rows) / N**0.5, 2 * N / (kurtosis(rows, fisher=False) - 1)]

    ones = np.ones(N)
    share = importance(ones, np.ones(after.shape)) / baseline(ones)
    of_ratio = moments(receiving + giving - share * influences(baseline, [N]))
    extremes = [-receiving.min() - giving.min(), receiving.max() + giving.max()]
    return [*moments(receiving + giving), *of_ratio, *extremes]


@pytest.fixture
def inferred(monkeypatch):
    """The arguments from which each result's intervals were made."""
    calls = []

    def spy(*arguments):
        calls.append(arguments)
        return intervals.confidence_intervals(*arguments)

    monkeypatch.setattr(outcome, "confidence_intervals", spy)
    return calls


@cache
def expected_moments(metric, trees, n_repeats, weighted):
    model, y = fitted(metric not in reference.REGRESSION, trees)
    exact, weights = n_repeats == "exact", WEIGHTS if weighted else np.ones(N)
    donors = reference.every_donor(N) if exact else gpu_pfi.permutations(N, n_repeats, 0)
    each = [predictions(model, donors, feature) for feature in (0, 2)]
    return np.array([plain_moments(metric, y, *made, donors, weights) for made in each])


@pytest.mark.parametrize("engine", ["linear", "forest", "stacked"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("metric", "n_repeats"),
    [(m, n) for m in METRICS for n in (3, "exact") if (m, n) != ("auc", "exact")],
)
def test_moments_equal_a_numerical_jackknife(metric, n_repeats, weighted, engine, device, inferred):
    model, y = fitted(metric not in reference.REGRESSION, engine != "linear")
    options = {"n_repeats": n_repeats, "sample_weight": WEIGHTS if weighted else None, "seed": 0}
    options |= {"metric": metric, "features": [0, 2], "engine": engine, "device": device}
    result = gpu_pfi.permutation_importance(model, X, y, confidence=0.9, **options)
    expected = expected_moments(metric, engine != "linear", n_repeats, weighted)
    found = np.array([np.hstack(each[:4]) for each in inferred[0][2].values()])
    plain = [0, 1, 2, 6, 7]
    np.testing.assert_allclose(found[:, plain], expected[:, plain], rtol=1e-5, atol=1e-7)
    # The mean of the repeats' RMSEs is a little below the root of their mean squared error.
    tolerance = 0.01 if (metric, n_repeats) == ("rmse", 3) else 1e-5
    np.testing.assert_allclose(found[:, 3:6], expected[:, 3:6], rtol=tolerance, atol=tolerance / 10)
    reach = (result.interval - result.importances_mean[:, None]) * [-1, 1]
    assert (reach >= norm.ppf(0.95) * expected[:, :1]).all()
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


def test_rows_keep_their_sign_and_size_where_their_changes_nearly_cancel():
    """The mean of the repeats' RMSEs may then fall while the mean squared error rises."""
    model, flipped = linear([0.0, 0.0, 1.0]), 0
    for seed in range(150):
        y = np.random.default_rng(seed).normal(size=N)
        rmse, mse = gpu_pfi.permutation_importance(
            model, X, y, metric=["rmse", "mse"], per_row=True, features=[2], seed=seed
        ).values()
        flipped += rmse.importances_mean[0] * mse.importances_mean[0] < 0
        slope = np.polyfit(mse.row_importances[:, 0], rmse.row_importances[:, 0], 1)[0]
        assert 0.4 < slope * 2 * rmse.baseline < 2.5
        np.testing.assert_allclose(rmse.row_importances.mean(), rmse.importances_mean[0])
    assert flipped


def linear(slopes, classify=False):
    model = (LogisticRegression() if classify else LinearRegression()).fit(np.eye(2, 3), [0, 1])
    model.coef_[...], model.intercept_ = slopes, 0 * model.intercept_
    return model


def interval_of(model, X, y, **options):
    return gpu_pfi.permutation_importance(model, X, y, **{"confidence": 0.95, "seed": 0} | options)


def test_quantiles_invert_halls_transformation():
    skewness, freedom = 0.15, 500.0
    below, above = intervals._quantiles(np.array([skewness]), np.array([freedom]), 501, 1e9, 0.95)[
        0
    ]
    a, level = skewness * intervals.SKEWNESS_FACTOR, t.ppf(0.025, freedom)
    assert above == pytest.approx(
        -brentq(lambda x: x + a * x**2 / 3 + a**2 * x**3 / 27 - level, -9, 0)
    )
    assert below == pytest.approx(norm.ppf(0.975))


def test_more_skewness_never_shortens_the_long_side():
    skewness = np.linspace(0, 1, 200)
    above = intervals._quantiles(skewness, np.full(200, 20.0), 21, 1e9, 0.95)[:, 1]
    assert (np.diff(above) >= 0).all()


def test_sample_sizes_are_those_of_kish(inferred, device):
    y, weights = (np.arange(N) < 3).astype(int), np.r_[1.0, 1, 4, np.ones(N - 3)]
    interval_of(linear([1, 1, 1], True), X, y, sample_weight=7 * weights, device=device)
    expected = SampleSize(N, 63**2 / 75, 75**2 / 315, 6**2 / 18)
    assert sample_size(inferred[0][0]) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["mse", "mae"])
def test_equal_targets_have_the_intervals_of_one(metric):
    twice = np.column_stack([Y, Y])
    for n_repeats in 3, "exact":
        one, two = (
            interval_of(Ridge().fit(X, y), X, y, metric=metric, n_repeats=n_repeats)
            for y in (Y, twice)
        )
        np.testing.assert_allclose(two.interval, one.interval)
        np.testing.assert_allclose(two.ratio_interval, one.ratio_interval)


def test_a_feature_known_to_be_unused_has_an_interval_of_zero(device):
    result = interval_of(linear([1, 0, 0]), X, Y, per_row=True, device=device)
    assert result.engine == "linear"
    assert result.interval[0, 1] > result.interval[0, 0]
    assert not result.interval[1:].any()
    assert (result.ratio_interval[1:] == 1).all()
    assert result.interval_reasons == {}
    assert not result.row_importances[:, 1:].any()


def test_a_function_that_ignores_a_feature_cannot_be_told_from_one_that_rarely_uses_it(device):
    def model(X):
        return X[:, 0] + 9 * (X[:, 1] > 3)

    result = interval_of(model, X, Y, metric="rmse", per_row=True, device=device)
    assert list(result.interval_reasons) == [1, 2]
    assert "No shuffle changed" in result.interval_reasons[1]
    assert np.isnan(result.interval[1:]).all()
    assert not result.row_importances[:, 1:].any()
    more = np.random.default_rng(1).normal(size=(10_000, 3))
    result = interval_of(model, more, model(more) + more[:, 2], metric="rmse", device=device)
    assert result.interval[1, 0] > 0


@pytest.mark.parametrize("engine", ["linear", "stacked"])
@pytest.mark.parametrize("n_repeats", [2, "exact"])
@pytest.mark.parametrize("metric", METRICS)
def test_a_used_feature_that_is_constant_here_never_has_zero_width(metric, n_repeats, engine):
    classify, constant = metric not in reference.REGRESSION, np.where([0, 1, 0], 0.7, X)
    options = {"metric": metric, "n_repeats": 2 if metric == "auc" else n_repeats, "engine": engine}
    y = fitted(classify, False)[1]
    result = interval_of(linear([1, 3.1, -1], classify), constant, y, **options)
    if metric in ("auc", "brier", "accuracy"):
        assert result.interval[1, 0] < -3 / N and result.interval[1, 1] > 3 / N
    else:
        assert np.isnan(result.interval[1]).all()
        assert list(result.interval_reasons) == [1]


@pytest.mark.parametrize(("metric", "row"), [("accuracy", 2 / N), ("auc", 1 / 20 + 1 / N)])
def test_a_perfect_score_throughout_has_the_rule_of_three(metric, row, device):
    y = (np.arange(N) < 20).astype(int)
    apart = X + np.outer(2 * y - 1, [50, 0, 0])
    result = interval_of(linear([1, 1, 1], True), apart, y, metric=metric, device=device)
    assert (result.scores[1] == 1).all()
    np.testing.assert_allclose(result.interval[1], np.log(0.05) * row * np.array([1, -1]))
    assert result.to_frame("ratio")[["lower", "upper"]].isna().all(axis=None)


def test_rows_that_all_have_the_same_effect_leave_some_width():
    flags = np.tile(np.eye(2)[:, :1], (30, 3))
    result = interval_of(linear([1, 0, 0]), flags, flags[:, 0], metric="mse", n_repeats="exact")
    assert result.interval[0, 0] < 0.49 < 0.5 < result.interval[0, 1]


ROW = np.arange(N)
WITHHELD = {
    "few rows": ("8 rows", {"X": X[:7], "y": Y[:7]}, {"X": X[:8], "y": Y[:8]}),
    "one great weight": (
        "count as 1.1",
        {"sample_weight": np.where(ROW < 1, 1000, 1)},
        {"sample_weight": np.where(ROW < 8, 1000, 1)},
    ),
    "one positive": ("one row", {"metric": "auc", "y": 1 * (ROW < 1)}, {"y": 1 * (ROW < 2)}),
    "no positive": ("no rows", {"metric": "logloss", "y": 0 * ROW}, {"y": 1 * (ROW < 1)}),
    "few changes": ("fewer than 5", {"X": np.eye(N, 3), "n_repeats": 2}, {"n_repeats": 10}),
    "constant y": ("y is constant", {"metric": "r2", "y": 1.5 + 0 * Y}, {"y": Y}),
    "huge": ("too large", {"X": 6e76 * X, "y": 6e76 * Y}, {"X": X, "y": Y}),
    "tiny": ("too small", {"X": 1e-90 * X, "y": 1e-90 * Y}, {"X": X, "y": Y}),
}


@pytest.mark.parametrize(("cause", "given", "advised"), WITHHELD.values(), ids=WITHHELD)
def test_an_interval_is_withheld_with_a_reason_whose_advice_works(cause, given, advised, device):
    given = {"X": X, "y": Y, "metric": "mse", "device": device} | given
    model = linear([1.5, 0, -1], given["metric"] not in reference.REGRESSION)
    result = interval_of(model, **given)
    assert list(result.interval_reasons) == [0, 2]
    assert cause in result.interval_reasons[0]
    assert cause in repr(result)
    np.testing.assert_array_equal(result.interval, [[np.nan] * 2, [0, 0], [np.nan] * 2])
    result = interval_of(model, **given | advised)
    assert result.interval_reasons == {}
    assert (np.diff(result.interval[[0, 2]]) > 0).all()


@pytest.mark.parametrize("seed", range(60))
def test_intervals_hold_the_estimate_and_grow_with_the_level_or_have_a_reason(seed):
    random = np.random.default_rng(seed)
    n_rows, metric = int(random.choice([2, 5, 9, 30, 200])), METRICS[seed % len(METRICS)]
    columns = random.standard_cauchy(n_rows), random.random(n_rows) < 0.05, random.random(n_rows)
    classify, y = metric not in reference.REGRESSION, random.lognormal(size=n_rows)
    if classify:
        y = np.r_[0, 1, y[2:] > random.choice([1, 8])].astype(int)
    options = {"metric": metric, "n_repeats": 2 if metric == "auc" or seed % 3 else "exact"}
    options["sample_weight"] = random.lognormal(0, random.choice([0, 1, 3]), n_rows)
    arguments = linear(random.normal(size=3), classify), np.column_stack(columns), y
    narrow, wide = (interval_of(*arguments, confidence=c, **options) for c in (0.2, 0.999))
    given = np.array([feature not in narrow.interval_reasons for feature in range(3)])
    assert np.isnan(narrow.interval[~given]).all() and np.isfinite(wide.interval[given]).all()
    assert (np.diff(narrow.interval[given]) > 0).all()
    assert ((wide.interval - narrow.interval)[given] * [-1, 1] >= 0).all()
    for kind in "difference", "ratio", "absolute":
        table = narrow.to_frame(kind).dropna()
        assert table["importance"].between(table["lower"], table["upper"]).all()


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


@pytest.mark.parametrize(
    ("metrics", "kind"),
    [(("mse",), "difference"), (("mse",), "ratio"), (("logloss", "auc"), "difference")],
    ids=str,
)
def test_intervals_cover_the_truth(metrics, kind):
    case = populations.normal(500, classify="auc" in metrics, weighted=False)
    case = case._replace(metrics=metrics, repeats=(10, "exact") if kind == "difference" else (10,))
    # Over three features, 600 trials leave a standard error of about 0.5%.
    for cell, (covered, withheld) in coverage.coverage(case, 600, 200_000, kind).items():
        assert 0.93 <= covered.mean() <= 0.97, (cell, covered)
        assert not withheld.any()


@pytest.mark.parametrize(
    ("case", "most_withheld"),
    [
        (populations.lognormal(1, 200)._replace(metrics=("mse", "r2"), repeats=(10,)), 0),
        (populations.rare_events(2, 200), 0.5),
        (populations.rare_events(10, 200), 0.01),
        (populations.rare_flags(5, 200, classify=False)._replace(metrics=("mse",)), 0.03),
        (populations.few_rows(200, classify=False, n_heavy=3)._replace(metrics=("mse",)), 0.03),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_intervals_cover_the_truth_in_hard_cases(case, most_withheld):
    for cell, (covered, withheld) in coverage.coverage(case, 200, 200_000).items():
        assert covered.min() >= 0.9, (cell, covered)
        assert withheld.max() <= most_withheld, (cell, withheld)
