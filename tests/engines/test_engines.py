"""What every engine promises, on random models and awkward shapes."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.linear import fused as linear_errors
from gpu_pfi.evaluation import evaluation
from tests.support import reference

ENGINES = ["forest", "linear", "stacked"]
FOREST_KERNELS = ["steps", "trace", "walk"]
ROUNDING = 1e-6


def regression(engine, n_rows=200, n_columns=5, seed=0):
    """A model that `engine` serves, which ignores the last column if there are several."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200 + n_rows, n_columns))
    y = X @ rng.uniform(0.5, 2, n_columns) + rng.normal(size=len(X))
    fitted = X[:200].copy()
    fitted[:, max(1, n_columns - 1) :] = 0
    forest = ExtraTreesRegressor(4, max_depth=7, random_state=seed)
    model = (Ridge() if engine == "linear" else forest).fit(fitted, y[:200])
    return model, X[200:], y[200:]


def run(model, X, y, device, **options):
    defaults = {"metric": "mse", "n_repeats": 3, "seed": 0, "device": device}
    return gpu_pfi.permutation_importance(model, X, y, **defaults | options)


@contextmanager
def preferring(kernel):
    """The forest engine takes this kernel wherever it can serve, even if another is sooner."""
    costs = ForestEngine._row_nanoseconds

    def biased(engine):
        assert costs(engine).keys() <= set(FOREST_KERNELS)
        return {name: cost * (name != kernel) for name, cost in costs(engine).items()}

    with mock.patch.object(ForestEngine, "_row_nanoseconds", biased):
        yield


def squared_errors(model, X, y, groups=None, n_repeats=3):
    return reference.loop(lambda X: np.mean((model.predict(X) - y) ** 2), X, groups, n_repeats)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_repeats"),
    [(2, 3, 4), (50, 1, 2), (50, 3, 1), (2, 1, 1), (33, 3, 70), (20, 150, 1), (2500, 3, 2)],
)
def test_every_shape_equals_the_loop(n_rows, n_columns, n_repeats, engine, device):
    model, X, y = regression(engine, n_rows, n_columns)
    result = run(model, X, y, device, engine=engine, n_repeats=n_repeats)
    reference.assert_close(result, squared_errors(model, X, y, None, n_repeats), ROUNDING)


@pytest.mark.parametrize(("n_columns", "n_repeats"), [(3, 70), (150, 1)])
def test_many_groups_and_many_repeats_of_groups_equal_the_loop(n_columns, n_repeats, device):
    model, X, y = regression("forest", 20, n_columns)
    groups = [[0, 1], *([column] for column in range(n_columns))]
    result = run(model, X, y, device, features=dict(enumerate(groups)), n_repeats=n_repeats)
    assert result.engine == "forest"
    reference.assert_matches(result, squared_errors(model, X, y, groups, n_repeats), ROUNDING)


@pytest.mark.parametrize("kernel", FOREST_KERNELS)
@pytest.mark.parametrize("n_columns", [1, 3])
def test_more_thresholds_than_shared_memory_holds_equal_the_loop(n_columns, kernel, device):
    _, X, y = regression("linear", 14_000, n_columns)
    model = ExtraTreesRegressor(1, random_state=0).fit(X, y)
    assert model.estimators_[0].get_n_leaves() > 48 * 1024 // 4
    X, y = X[:70] + 0.01, y[:70]
    with preferring(kernel):
        result = run(model, X, y, device, engine="forest")
    reference.assert_matches(result, squared_errors(model, X, y), ROUNDING)


def test_a_group_too_wide_for_shared_memory_equals_the_loop(device):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 700))
    y = X.sum(axis=1)
    model = ExtraTreesRegressor(6, max_features=1, random_state=0).fit(X, y)
    X, y, groups = X[:9], y[:9] + 1, [list(range(650)), [3, 690]]
    tested = np.unique(np.concatenate([tree.tree_.feature for tree in model.estimators_]))
    assert 4 * 32 * (tested < 650).sum() > 48 * 1024
    result = run(model, X, y, device, features=dict(enumerate(groups)), n_repeats=32)
    assert result.engine == "forest"
    reference.assert_matches(result, squared_errors(model, X, y, groups, 32), ROUNDING)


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
    model, X, y = regression(engine, 20_000)
    options = {"engine": engine, "features": features}
    plain = run(model, X, y, device, n_jobs=1, **options)
    assert plain.importances_mean[0] > 0.1
    # The last limit is less than the data, whose rows must then be streamed.
    assert X.nbytes > 750_000
    for changed in {"n_jobs": 3}, {"memory_limit": 4_000_000}, {"memory_limit": 750_000}:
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


@pytest.mark.parametrize("features", [None, {0: [0, 1], 1: [1, 2]}], ids=["single", "groups"])
@pytest.mark.parametrize(
    ("n_classes", "options"),
    [(2, {"n_estimators": 6}), (3, {"n_estimators": 6}), (2, {"n_estimators": 2, "max_depth": 2})],
    ids=["votes", "three-way votes", "shared leaves"],
)
def test_ties_in_a_forest_stay_ties(n_classes, options, features, device):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = (X.sum(axis=1) + 2 * rng.normal(size=600)).argsort().argsort() * n_classes // 600
    model = RandomForestClassifier(random_state=0, **options).fit(X[:300], y[:300])
    X, y = X[300:], y[300:]
    assert len(np.unique(model.predict_proba(X)[:, 1])) <= 16
    groups = features and list(features.values())
    results = run(model, X, y, device, metric=["accuracy", "auc", "pr_auc"], features=features)
    for metric, result in results.items():
        assert result.engine == "forest"
        expected = reference.loop(
            lambda X, m=metric: reference.model_score(model, X, y, m), X, groups
        )
        reference.assert_matches(result, expected, 1e-12)


@pytest.mark.parametrize("features", [None, {0: [0, 1], 1: [1, 2]}], ids=["single", "groups"])
def test_ties_of_a_linear_model_on_binary_features_stay_ties(features, device):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(400, 4)).astype(float)
    y = (X @ [1.3, -0.7, 0.4, 2.1] + rng.normal(size=400) > 1.5).astype(int)
    model = LogisticRegression().fit(X, y)

    def area(X):  # A matrix product may round equal rows differently, and this sum cannot.
        margins = sum(weight * column for weight, column in zip(model.coef_[0], X.T, strict=True))
        return reference.score("auc", y, np.stack([-margins, margins], axis=1), [0, 1])

    result = run(model, X, y, device, metric="auc", features=features)
    assert result.engine == "linear"
    reference.assert_matches(result, reference.loop(area, X, features and features.values()), 1e-12)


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


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-6)])
def test_squared_errors_summed_at_once_equal_the_loop(
    dtype, tolerance, weighted, device, monkeypatch
):
    monkeypatch.setattr(linear_errors, "VALUES_AT_ONCE", {"cpu": 400, "gpu": 400})
    monkeypatch.setattr(evaluation, "run", None)  # the general way must not be taken
    n_rows, rng = 70, np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 5)).round(1).astype(dtype)
    y = (X @ rng.normal(size=(5, 2)) + rng.normal(size=(n_rows, 2))).astype(dtype)
    model, weights = Ridge().fit(X, y), rng.integers(3, size=n_rows) if weighted else None
    X[:, 3] = 2
    options = {"features": [4, 3, 0], "sample_weight": weights, "n_repeats": 3, "seed": 0}
    results = gpu_pfi.permutation_importance(
        model, X, y, metric=["mse", "rmse", "r2"], device=device, **options
    )
    for metric, result in results.items():
        evaluate = partial(reference.model_score, model, y=y, metric=metric, weights=weights)
        reference.assert_matches(result, reference.loop(evaluate, X, [[4], [3], [0]]), tolerance)
        assert not result.importances[1].any()
