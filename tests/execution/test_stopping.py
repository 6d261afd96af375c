"""`tolerance` and `time_limit`."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import gpu_pfi
from benchmarks import stopping as benchmark
from gpu_pfi.execution import stopping
from tests.support import engines, reference


def linear_data(n_rows, slopes, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, len(slopes)))
    return X, X @ slopes + random.normal(size=n_rows)


def run(model, X, y, **options):
    return gpu_pfi.permutation_importance(model, X, y, **{"metric": "mse", "seed": 0} | options)


@pytest.mark.parametrize("engine", engines.ENGINES)
def test_each_feature_equals_the_loop_on_its_own_rows(engine, device, n_rows=3000, fewest=200):
    model, X, y = engines.regression(engine, n_rows)
    y = model.predict(X) + 0.1 * y
    weights = np.random.default_rng(0).uniform(0.5, 2, n_rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopping, "FEWEST_ROWS", fewest)
        options = {"tolerance": 9 / n_rows**0.5, "sample_weight": weights, "engine": engine}
        result = run(model, X, y, device=device, **options)
    assert result.engine == engine and result.scores.shape == (5, 1) and result.confidence == 0.95
    assert fewest == result.feature_rows.min() < result.feature_rows.max() == result.n_rows < n_rows
    for feature, count in enumerate(result.feature_rows.tolist()):
        rows = run(model, X, y, n_samples=count, n_repeats=1).rows

        def error(Z, rows=rows):
            return np.average((model.predict(Z) - y[rows]) ** 2, weights=weights[rows])

        baseline, scores = reference.loop(error, X[rows], [[feature]], n_repeats=1)
        np.testing.assert_allclose(result.importances[feature], scores[0] - baseline, atol=1e-6)
        if count == result.n_rows:
            np.testing.assert_array_equal(result.rows, rows)
            np.testing.assert_allclose(result.baseline, baseline)


@pytest.mark.parametrize("metric", ["auc", "logloss", "accuracy", ["brier", "auc"]])
def test_every_interval_is_within_the_tolerance(metric):
    X, margins = linear_data(40_000, [2, 1, 0.1])
    model = LogisticRegression().fit(X[:500], margins[:500] > 0)
    answer = run(model, X, margins > 0, metric=metric, tolerance=0.03)
    whole = run(model, X, margins > 0, metric=metric, n_repeats=2)
    pairs = zip(answer.values(), whole.values(), strict=True) if metric[0] == "brier" else None
    for result, expected in pairs or [(answer, whole)]:
        allowed = 0.03 * result.importances_mean.max()
        assert result.n_rows < len(X) and (np.diff(result.interval) / 2 <= allowed).all()
        np.testing.assert_allclose(
            result.importances, expected.importances[:, :1], atol=2 * allowed
        )
        ratios = result.to_frame("ratio")
        assert ((ratios.lower <= ratios.importance) & (ratios.importance <= ratios.upper)).all()


def test_few_predictions_serve_many_rows():
    share, widest = benchmark.savings(80_000, 20)
    assert share < 1 / 50 and widest <= benchmark.TOLERANCE


def test_intervals_cover_a_rare_flag():
    case = next(each for each in benchmark.cases(15_000) if each.name.startswith("flag"))
    assert benchmark.coverage(case, 40, 2_000_000, 0.1)["mse"].min() >= 0.85


@pytest.mark.parametrize("kind", ["flag", "category"])
def test_a_value_that_the_first_round_lacks_is_found(kind):
    X, y = linear_data(60_000, [1, 0, 0])
    first = run(lambda X: X[:, 0], X, y, n_samples=stopping.FEWEST_ROWS, n_repeats=1).rows
    X[:, 1] = np.arange(len(X)) % 2 * (kind == "category")
    X[np.setdiff1d(np.arange(len(X)), first)[-60:], 1] = 7
    X[:, 2] = 1

    def model(X):
        return X[:, 0] + 30 * (X[:, 1] == 7) + X[:, 2]

    result = run(model, X, y + model(X) - X[:, 0], tolerance=0.2)
    assert result.interval[1, 0] < 2 * 900 / 1000 < result.interval[1, 1]
    assert result.interval[1, 0] > 1
    assert result.feature_rows[2] == stopping.FEWEST_ROWS and list(result.interval_reasons) == [2]


def test_a_tolerance_out_of_reach_gives_the_mean_of_an_ordinary_run():
    model, X, y = engines.regression("forest")
    found, expected = run(model, X, y, tolerance=1e-4), run(model, X, y, confidence=0.95)
    assert found.rows is None and found.n_rows == len(X)
    np.testing.assert_allclose(found.importances[:, 0], expected.importances_mean)
    np.testing.assert_allclose(found.interval, expected.interval)


def test_a_sample_without_the_rare_class_grows():
    X, y = linear_data(400, [1, 1])
    labels = y == y.max()
    model = LogisticRegression().fit(X, y > 0)
    assert run(model, X, labels, metric="auc", time_limit=1e9).n_rows == 400


@pytest.mark.parametrize("limit", [1, 20_000, 200_000])
def test_a_time_limit_returns_what_there_is(limit, monkeypatch):
    """The clock counts predictions, so that the test does not depend on the machine."""
    X, y = linear_data(50_000, [2, 1, 0.5])
    predicted = []

    def model(X):
        predicted.append(len(X))
        return X @ [2, 1, 0.5]

    monkeypatch.setattr(stopping, "monotonic", lambda: sum(predicted))
    result = run(model, X, y, time_limit=limit)
    first_round = 4 * stopping.FIRST_TIMED_ROWS
    assert limit / 4 < sum(predicted) <= max(limit, first_round)
    own_X, own_y = X[result.rows], y[result.rows]
    expected = reference.loop(lambda Z: np.mean((model(Z) - own_y) ** 2), own_X, n_repeats=1)
    reference.assert_matches(result, expected, 1e-12)
    assert np.isfinite(result.interval).all()


def test_a_round_that_overruns_is_dropped(monkeypatch):
    X, y = linear_data(1000, [2, 1])
    ticks = itertools.chain([0, 0, 0, 0, 0, 0], itertools.repeat(99))
    monkeypatch.setattr(stopping, "monotonic", lambda: next(ticks))
    assert run(lambda X: X @ [2, 1], X, y, time_limit=10).n_rows == stopping.FIRST_TIMED_ROWS


def test_a_model_gets_the_rows_own_labels_and_an_evaluator_repeats():
    X, y = linear_data(30_000, [1, 0.3])
    frame = pd.DataFrame(X, columns=["a", "b"], index=np.arange(len(X))[::-1])

    def model(rows):
        assert rows.index.is_monotonic_decreasing
        return rows.a + 0.3 * rows.b

    evaluator = gpu_pfi.Evaluator(frame, y, metric="mse", tolerance=0.05, n_samples=0.8, seed=1)
    result, again = evaluator(model), pickle.loads(pickle.dumps(evaluator))(model)
    np.testing.assert_array_equal(result.scores, again.scores)
    np.testing.assert_allclose(result.baseline, np.mean((model(frame) - y).iloc[result.rows] ** 2))
    assert "stopped early" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 2}, "tolerance=2 is not allowed"),
        ({"time_limit": 0}, "time_limit=0 is not allowed"),
        ({"tolerance": 0.1, "n_repeats": "exact"}, "tolerance does not go with"),
        ({"time_limit": 1, "per_row": True}, "time_limit does not go with per_row"),
        ({"tolerance": 0.1, "conditional": True}, "tolerance does not go with conditional"),
        ({"tolerance": 0.1, "metric": "explained_variance"}, "tolerance needs a loss for each row"),
    ],
)
def test_what_cannot_stop_early_is_refused(options, message):
    model, X, y = engines.regression("linear")
    with pytest.raises(ValueError, match=message):
        run(model, X, y, **options)
