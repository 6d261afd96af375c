"""What every engine promises, on random models and awkward shapes."""

from contextlib import nullcontext

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from tests.support import reference
from tests.support.engines import ENGINES, ROUNDING, regression, run, squared_errors
from tests.support.paths import streaming


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_repeats"),
    [(2, 3, 4), (50, 1, 2), (50, 3, 1), (2, 1, 1), (33, 3, 70), (20, 150, 1), (2500, 3, 2)],
)
def test_every_shape_equals_the_loop(n_rows, n_columns, n_repeats, engine, device):
    model, X, y = regression(engine, n_rows, n_columns)
    result = run(model, X, y, device, engine=engine, n_repeats=n_repeats)
    reference.assert_close(result, squared_errors(model, X, y, None, n_repeats), ROUNDING)


@pytest.mark.parametrize("engine", ENGINES)
def test_data_on_the_device_equals_the_loop(engine, device):
    model, X, y = regression(engine)
    put = pytest.importorskip("cupy").asarray if device == "cuda" else np.asarray
    result = run(model, put(X), put(y), device, engine=engine)
    reference.assert_matches(result, squared_errors(model, X, y), ROUNDING)


@pytest.mark.parametrize("engine", ["forest", "stacked"])
@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_xgboost_on_data_on_the_device_equals_the_loop(n_classes, engine, device):
    xgboost = pytest.importorskip("xgboost")
    _, X, y = regression("linear", 1500)
    X, metric = X.astype(np.float32), "logloss" if n_classes else "mse"
    y = y.argsort().argsort() * n_classes // len(y) if n_classes else y
    kind = xgboost.XGBClassifier if n_classes else xgboost.XGBRegressor
    model = kind(n_estimators=20, max_depth=5, n_jobs=1).fit(X, y)
    put = pytest.importorskip("cupy").asarray if device == "cuda" else np.asarray
    result = run(model, put(X), put(y), device, engine=engine, metric=metric)
    expected = reference.loop(lambda X: reference.model_score(model, X, y, metric), X)
    reference.assert_matches(result, expected, 1e-5)


def test_a_function_of_device_arrays_is_given_them(device):
    _, X, y = regression("linear", 1500)
    put = pytest.importorskip("cupy").asarray if device == "cuda" else np.asarray
    given = set()

    def function(X):
        given.add(type(X))
        return X[:, 0] * X[:, 1] + 2 * X[:, 2]

    result = run(function, put(X), put(y), device)
    assert given == {type(put(X))}
    expected = reference.loop(lambda X: np.mean((function(X) - y) ** 2), X)
    reference.assert_matches(result, expected, 1e-12)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("features", [None, {"a": [0, 1], "b": [1, 2], "c": [4]}], ids=["1", "2"])
def test_results_do_not_depend_on_memory_or_threads(features, engine, device):
    # Small tiles make thousands of calls of a stacked model, so it is a quick one.
    model, X, y = regression("forest" if engine == "forest" else "linear", 20_000)
    options = {"engine": engine, "features": features}
    plain = run(model, X, y, device, n_jobs=1, **options)
    assert plain.importances_mean[0] > 0.1
    # The last limit is less than the data, whose rows must then be streamed.
    assert X.nbytes > 750_000
    for changed in {"n_jobs": 3}, {"memory_limit": 4_000_000}, {"memory_limit": 750_000}:
        streams = changed.get("memory_limit") == 750_000
        # The linear engine reads an array where it is, unless that is on another device.
        streams &= engine == "forest" or device == "cuda"
        with nullcontext() if engine == "stacked" else streaming(streams):
            result = run(model, X, y, device, **options, **changed)
        reference.assert_close(result, (plain.baseline, plain.scores), 1e-12)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_repeats_bit_for_bit(engine, device):
    model, X, y = regression(engine, 5000)
    first = run(model, X, y, device, engine=engine, seed=None, n_jobs=3)
    again = run(model, X, y, device, engine=engine, seed=first.seed, n_jobs=3)
    other = run(model, X, y, device, engine=engine, seed=first.seed + 1, n_jobs=3)
    np.testing.assert_array_equal(again.scores, first.scores)
    assert (other.scores[0] != first.scores[0]).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_subset_of_features_has_the_scores_it_has_among_all(engine, device):
    model, X, y = regression(engine)
    every = run(model, X, y, device, engine=engine)
    some = run(model, X, y, device, engine=engine, features=[3, 0])
    assert some.features == [3, 0]
    reference.assert_matches(some, (every.baseline, every.scores[[3, 0]]), 1e-12)


@pytest.mark.parametrize("engine", ["forest", "linear"])
@pytest.mark.parametrize("features", [None, [4], {"a": [0, 1], "unused": [4]}], ids=list("123"))
def test_an_unused_feature_gets_exactly_zero(features, engine, device):
    model, X, y = regression(engine)
    result = run(model, X, y, device, engine=engine, features=features)
    assert result.baseline > 0
    assert (result.importances[-1] == 0).all()
    assert (result.importances[:-1] != 0).all()


@pytest.mark.parametrize("kind", [DecisionTreeRegressor, RandomForestRegressor, Ridge])
def test_a_wrong_reading_is_caught_and_the_answer_is_right(kind, device, monkeypatch):
    _, X, y = regression("linear")
    model = kind().set_params(random_state=0).fit(X[:50], y[:50])
    plain = kind.predict
    # As if a new version of the library predicted in another way.
    monkeypatch.setattr(kind, "predict", lambda self, X: 1.01 * plain(self, X))
    with pytest.warns(gpu_pfi.FallbackWarning, match="differs from the model's own"):
        result = run(model, X, y, device, features=[0], n_repeats=2)
    assert result.engine == "stacked"
    reference.assert_matches(result, squared_errors(model, X, y, [[0]], 2), 1e-12)
    with pytest.raises(ValueError, match="differs from the model's own"):
        run(model, X, y, device, engine="linear" if kind is Ridge else "forest")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("n_samples", "count"), [(70, 70), (0.25, 500)])
def test_a_sample_is_scored_as_those_rows_alone(n_samples, count, engine, device):
    model, X, y = regression(engine, 2000)
    result = run(model, X, y, device, engine=engine, n_samples=n_samples)
    assert len(np.unique(result.rows)) == result.n_rows == count
    assert result.rows.max() > 1500
    expected = squared_errors(model, X[result.rows], y[result.rows])
    reference.assert_matches(result, expected, ROUNDING)


@pytest.mark.parametrize("n_samples", [None, -1, 200, 1000, 1.0])
def test_a_sample_of_all_rows_is_no_sample(n_samples):
    model, X, y = regression("linear")
    result = run(model, X, y, "cpu", n_samples=n_samples)
    assert result.rows is None
    reference.assert_matches(result, squared_errors(model, X, y), ROUNDING)
