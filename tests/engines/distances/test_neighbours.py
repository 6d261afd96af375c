"""Nearest neighbours against the plain loop."""

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_pfi.engines.distances.neighbours import NeighboursEngine
from tests.engines.distances.cases import assert_predicts, assert_scores, data
from tests.support.engines import run
from tests.support.paths import calls_of

ALGORITHMS = ["brute", "kd_tree", "ball_tree"]


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("p", [1, 2, 3])
def test_rows_with_no_ties_need_no_search_by_the_model(p, weights, device, sizes=(40, 700)):
    X, y, rows, truth = data(0, *sizes)
    model = KNeighborsRegressor(p=p, weights=weights).fit(X, np.c_[y, X[:, 2]])
    with calls_of(NeighboursEngine, "_ask") as asked:
        groups = [[0], [1], [0, 2, 3]]
        assert_predicts(model, rows, np.c_[truth, truth], "neighbours", device, groups=groups)
    assert not asked


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_ties_go_as_the_model_sends_them(dtype, algorithm, weights, device, n_rows=30):
    X, y, rows, truth = data(3, n_rows)
    X, rows = ((2 * each).round().astype(dtype) for each in (X, rows))
    rows[:3] = X[:3]
    model = KNeighborsClassifier(4, weights=weights, algorithm=algorithm).fit(X, y)
    with calls_of(NeighboursEngine, "_ask") as asked:
        assert_predicts(model, rows, truth, "neighbours", device)
        assert_predicts(model, rows, truth, "neighbours", device, "predict_proba", tolerance=1e-7)
    assert asked


def test_tied_neighbours_with_the_same_target_need_no_search(device):
    X, y, rows, truth = data()
    model = KNeighborsRegressor().fit(np.tile(X, (2, 1)), np.tile(y, 2))
    with calls_of(NeighboursEngine, "_ask") as asked:
        assert_predicts(model, rows, truth, "neighbours", device)
    assert not asked


@pytest.mark.parametrize("seed", range(12))
def test_outliers_and_any_scale(seed, device):
    """Taking an outlier's term out of a distance leaves nothing of the others."""
    rng, (X, y, rows, truth) = np.random.default_rng(seed), data(seed=seed, n_fitted=300)
    for each in X, rows:
        each[rng.integers(len(each), size=4), 0] *= [1e2, 1e5, 1e7, 1e9]
    shift, scale = rng.choice([0, 1e2], 4), 10.0 ** rng.integers(-3, 4)
    count, power = int(rng.choice([1, 3, 40])), 1 + seed % 2
    model = KNeighborsRegressor(count, algorithm=ALGORITHMS[seed % 3], p=power)
    model.fit((X + shift) * scale, y)
    assert_predicts(model, (rows + shift) * scale, truth, "neighbours", device)


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_equal_rows_keep_equal_scores(algorithm, device):
    X, y, rows, truth = data(2, n_rows=150)
    model = KNeighborsClassifier(weights="distance", algorithm=algorithm).fit(X, y)
    assert_scores(model, rows.round() * 0.7, truth, "neighbours", device, "auc")


def test_several_targets_with_classes_of_their_own(device, n_rows=40):
    X, y, rows, truth = data(3, n_rows)
    model = KNeighborsClassifier(4).fit(X, np.c_[y, 5 * (X[:, 2] > 0)])
    assert_predicts(model, rows, np.c_[truth, 5 * (rows[:, 2] > 0)], "neighbours", device)


@pytest.mark.parametrize("piped", [False, True])
def test_frames_with_ties(piped, device):
    X, y, rows, truth = data(2)
    X, rows = (pd.DataFrame(each.round(), columns=list("abcd")) for each in (X, rows))
    model = make_pipeline(*[StandardScaler()] * piped, KNeighborsClassifier()).fit(X, y)
    assert_scores(model, rows, truth, "neighbours", device, "brier", weights=np.arange(40.0))


@pytest.mark.parametrize(
    "options",
    [{"n_repeats": "exact"}, {"confidence": 0.9, "n_repeats": 20}, {"memory_limit": 250_000}],
)
def test_exact_intervals_and_little_memory(options, device, n_rows=40):
    X, y, rows, truth = data(n_rows=n_rows)
    model, rows = KNeighborsRegressor().fit(X.round(1), y), rows.round(1)
    found, expected = (
        run(model, rows, truth, device, engine=e, **options) for e in ("neighbours", "stacked")
    )
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-12)


def test_the_engine_is_taken_only_where_it_is_quicker():
    def reason(n_fitted, n_columns, change=lambda X: X):
        X, y, rows, truth = data(0, 60, n_fitted, n_columns)
        model = KNeighborsRegressor().fit(change(X), y)
        return run(model, change(rows), truth, "cpu", n_repeats=8).engine_reason

    assert reason(1000, 20) is None
    assert "as quick" in reason(20_000, 2)
    assert "tie" in reason(1000, 16, lambda X: X.round().clip(-2, 2))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"metric": "cosine"}, "distance is not"),
        ({"metric_params": {"w": np.arange(1.0, 5)}}, "distance is not"),
        ({"weights": np.sqrt}, "from a function"),
        ({"n_neighbors": 150}, "no more training rows"),
    ],
)
def test_what_is_left_to_the_model(options, reason):
    *fitted, X, y = data()
    result = run(KNeighborsRegressor(**options).fit(*fitted), X, y, "cpu")
    assert result.engine == "stacked" and reason in result.engine_reason


def test_integers_for_a_model_of_floats_are_left_to_its_other_way_with_ties():
    *fitted, X, y = data()
    model = KNeighborsRegressor(algorithm="brute").fit(*fitted)
    assert "dtype int64" in run(model, X.astype(np.int64), y, "cpu").engine_reason
