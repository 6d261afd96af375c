"""Tiny versions of the tests, through the whole CUDA path. `test_without_gpu.py` runs them.

By hand: NUMBA_ENABLE_CUDASIM=1 python -m pytest -p tests.cuda.simulator tests/cuda/simulated.py
"""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge

import gpu_pfi
from gpu_pfi.backend.devices import Gpu
from tests.cuda import cupy_double as cupy
from tests.cuda.test_every_kernel import check_every_kernel
from tests.engines import test_every_engine as every_engine
from tests.engines import test_model_families as models
from tests.engines.linear import test_sparse as sparse_linear
from tests.execution import test_exact as exact
from tests.metrics import test_metrics as metrics
from tests.shuffles import test_permutations as permutations
from tests.support import engines, pipeline_cases, reference, tree_cases
from tests.support.paths import spilling, taking

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


def test_the_stand_in_refuses_what_cupy_refuses():
    array, host = cupy.arange(3), np.arange(3)
    for misuse in (
        lambda: np.asarray(array),
        lambda: array + host,
        lambda: host + array,
        lambda: host[array],
        lambda: cupy.concatenate([array, host]),
        lambda: array.__setitem__(slice(None), host),
    ):
        with pytest.raises(TypeError):
            misuse()


def test_what_the_sanitizer_watches(monkeypatch):
    check_every_kernel(monkeypatch, n_rows=21, n_trees=3)


@pytest.mark.parametrize("n_rows", [7, 1025])
def test_permutations(n_rows):
    permutations.test_any_part_on_any_device_is_that_part_of_the_whole(n_rows, "cuda")


def test_permutations_of_billions():
    permutations.test_rows_past_two_billion_have_donors("cuda")


@pytest.mark.parametrize(
    "name",
    [
        *("xgboost-float32", "xgboost-one-hot-splits", "lightgbm-zero-as-missing"),
        *("forest-multiclass", "histogram-category-codes", "linear-float32", "linear-sparse"),
        "linear-logistic-classes",
    ],
)
def test_models(name):
    model, X, y = tree_cases.CASES[name](0)
    models.check_case(model, X[:21], y[:21], "linear" if "linear" in name else "forest", "cuda")


@pytest.mark.parametrize("name", ["one_hot_forest", "pandas_output", "one_hot_neighbours"])
def test_pipelines(name):
    model, X, y, engine = pipeline_cases.CASES[name](0)
    models.check_case(model, X[-15:], y[-15:], engine, "cuda")


@pytest.mark.parametrize("engine", engines.ENGINES)
@pytest.mark.parametrize("shape", [(2, 1, 1), (5, 3, 35)])
def test_shapes(shape, engine):
    every_engine.test_every_shape_equals_the_loop(*shape, engine, "cuda")


@pytest.mark.parametrize("engine", engines.ENGINES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_data_on_the_device(dtype, engine):
    model, X, y = engines.regression(engine, 21)
    X = X.astype(dtype)
    result = engines.run(model, cupy.asarray(X), cupy.asarray(y), "auto", engine=engine)
    assert result.device == ("cpu" if engine == "stacked" else "cuda:0")
    reference.assert_matches(result, engines.squared_errors(model, X, y), engines.ROUNDING)


def test_threads_with_streams_of_their_own(monkeypatch):
    monkeypatch.setattr("gpu_pfi.engines.stacked.engine.WORTH_THREADS", 0)
    every_engine.test_every_shape_equals_the_loop(9, 3, 2, "stacked", "cuda")


@pytest.mark.parametrize(("kernel", "groups"), [("trace", [[0], [1]]), ("walk", [[0, 1, 2, 3]])])
def test_features_too_large_for_shared_memory(kernel, groups, monkeypatch):
    monkeypatch.setattr(Gpu, "team_memory", 8)
    model, X, y = engines.regression("forest", 9)
    with engines.forcing(kernel), spilling(kernel, "cuda"):
        result = engines.run(model, X, y, "cuda", features=dict(enumerate(groups)))
    expected = engines.squared_errors(model, X, y, groups)
    reference.assert_matches(result, expected, engines.ROUNDING)


@pytest.mark.parametrize("weighted", [False, True])
def test_metrics(weighted):
    metrics.test_regression_metrics(3, weighted, "cuda")
    metrics.test_classification_metrics(2, "ash", True, weighted, "cuda")
    metrics.test_classification_metrics(4, None, True, weighted, "cuda")
    metrics.test_float32_scores_of_both_signs_are_ranked(2, weighted, "cuda")


@pytest.mark.parametrize(
    ("engine", "kernel", "model", "target"),
    [
        ("forest", "trace", exact.forest(), "value"),
        ("forest", "trace", exact.forest(RandomForestClassifier), "classes"),
        ("linear", "closed form", Ridge(), "value"),
        ("linear", "shift", LogisticRegression(), "binary"),
        ("stacked", "any", Ridge(), "value"),
    ],
)
def test_exact(engine, kernel, model, target):
    names = ["mse", "mae"] if target == "value" else ["brier"]
    case = exact.fitted(model, target, n_rows=11)
    with taking(kernel):
        exact.check_exact(*case, [[0], [3], [1, 2]], names, True, engine, "cuda")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["auc", "logloss"])
def test_intervals_equal_those_of_the_cpu(metric, dtype):
    case = metrics.classification(2, ties=True, n_rows=30, dtype=dtype)
    options = {"metric": metric, "confidence": 0.9, "per_row": True}
    found, expected = (metrics.run(*case, device, **options) for device in ("cuda", "cpu"))
    assert (np.diff(expected.interval) > 0).all()
    np.testing.assert_allclose(found.interval, expected.interval, atol=1e-12)
    np.testing.assert_allclose(found.row_importances, expected.row_importances, atol=1e-12)


@pytest.mark.parametrize("metric", ["mse", "auc", "logloss", "f1"])
def test_only_scores_leave_the_device_and_no_feature_adds_a_transfer(metric):
    n_rows, rng = 1100, np.random.default_rng(0)
    y = rng.integers(2, size=n_rows)

    def function(X):
        assert isinstance(X, cupy.ndarray)
        return 1 / (1 + (X[:, 0] + X[:, 1]) ** 2)

    options = (
        {"output": "value"} if metric == "mse" else {"output": "probability", "classes": [0, 1]}
    )

    # Under a metric of labels, only this lets an unknown function's calls be stacked.
    asked = {"metric": metric, "batch_size": 10**6 if metric == "f1" else None}

    def transfers(n_features):
        data = cupy.asarray(rng.normal(size=(n_rows, n_features))), cupy.asarray(y)
        cupy.to_host.clear()
        cupy.to_device.clear()
        result = metrics.run(gpu_pfi.Predictor(function, **options), *data, "auto", **asked)
        assert (result.engine, result.device) == ("stacked", "cuda:0")
        assert max(cupy.to_host + cupy.to_device) < n_rows
        return len(cupy.to_host), len(cupy.to_device)

    metrics.run(*metrics.regression(), "cuda")  # only the first call tries the GPU out
    assert transfers(6) == transfers(2)


@pytest.mark.parametrize("n_repeats", [2, "exact"])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_log_loss_from_logits(width, n_repeats):
    X = 100 * np.random.default_rng(0).normal(size=(12, width)).astype(np.float32)
    model, y = gpu_pfi.Predictor(lambda X: X, output="logit"), np.arange(12) % max(width, 2)
    options = {"metric": "logloss", "seed": 0, "n_repeats": n_repeats, "sample_weight": y + 1}
    on_gpu = gpu_pfi.permutation_importance(model, cupy.asarray(X), y, device="cuda", **options)
    on_cpu = gpu_pfi.permutation_importance(model, X, y, device="cpu", **options)
    assert on_gpu.device == "cuda:0"
    np.testing.assert_allclose(on_gpu.scores, on_cpu.scores, rtol=1e-6)


@pytest.mark.parametrize("engine", ["linear", "stacked"])
def test_conditional_shuffles_equal_those_of_the_cpu(engine):
    X = np.random.default_rng(0).normal(size=(60, 3))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    y = X.sum(axis=1)
    options = {"conditional": True, "engine": engine, "n_repeats": 2, "seed": 0}
    cpu, cuda = (
        gpu_pfi.permutation_importance(Ridge().fit(X, y), X, y, device=each, **options)
        for each in ("cpu", "cuda")
    )
    assert cuda.device == "cuda:0" and cuda.importances_mean[1] < cuda.importances_mean[2] / 10
    np.testing.assert_allclose(cuda.importances, cpu.importances, atol=1e-9)


def test_sparse_rows_of_a_linear_model():
    sparse_linear.test_shuffles_equal_the_loop("logloss", 0, "cuda", n_rows=24)
    sparse_linear.test_exact_equals_brute_force("logloss", "cuda")


@pytest.mark.parametrize("counts", [True, False], ids=["counts rows", "reads a neighbour"])
def test_unknown_code_on_device_arrays(counts):
    X = np.random.default_rng(0).normal(size=(20, 2))

    def function(X):
        xp = cupy if isinstance(X, cupy.ndarray) else np
        other = len(X) if counts else xp.concatenate([X[:1, 0], X[:-1, 0]])
        return X[:, 0] * other + X[:, 1]

    result = engines.run(function, cupy.asarray(X), X[:, 1], "auto")
    assert result.device == "cuda:0"
    expected = reference.loop(lambda Z: np.mean((function(Z) - X[:, 1]) ** 2), X)
    reference.assert_matches(result, expected, 1e-12)
