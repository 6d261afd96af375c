"""scikit-learn's perceptrons on the network engine, against the plain loop."""

import itertools
import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import gpu_pfi
from gpu_pfi.models import readers
from tests.support import reference
from tests.support.engines import run, squared_errors
from tests.support.memory import peak_bytes
from tests.support.paths import streaming, taking

KERNELS = {(): "layers", (24,): "last layer", (24, 19): "sign changes", (24, 19, 5): "sign changes"}


def fit(model, X, y):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(X, y)


def perceptron(kind, widths=(24,), **options):
    settings = {"max_iter": 6, "learning_rate_init": 0.03, "random_state": 0}
    return kind(hidden_layer_sizes=widths, **settings | options)


def rows(n_rows=101, n_columns=6, dtype=np.float64, seed=0):
    X = np.random.default_rng(seed).normal(size=(n_rows, n_columns))
    return X.astype(dtype), (X[:, 0] * X[:, 1] + X[:, 2] - X[:, 3]).astype(dtype)


def regression(widths=(24,), **shape):
    X, y = rows(**shape)
    return fit(perceptron(MLPRegressor, widths), X[:200], y[:200]), X, y


def path(device, widths, activation="relu"):
    return taking(KERNELS[widths] if (device, activation) == ("cpu", "relu") else "layers")


def tolerance(dtype):
    return 1e-9 if dtype == np.float64 else 1e-5


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
@pytest.mark.parametrize("widths", KERNELS)
def test_regressors_equal_the_loop(widths, activation, dtype, device, n_rows=301):
    X, y = rows(n_rows, dtype=dtype)
    model = fit(perceptron(MLPRegressor, widths, activation=activation), X, y)
    with path(device, widths, activation):
        result = run(model, X, y, device, engine="network")
    reference.assert_matches(result, squared_errors(model, X, y), tolerance(dtype))


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_and_groups_equal_the_loop(seed, device):
    rng = np.random.default_rng(seed)
    X, y = rows(int(rng.integers(20, 600)), int(rng.integers(5, 9)), seed=seed)
    X[:, 4] = X[:, 4] > 1
    y = np.column_stack([y * (k + 1) for k in range(rng.choice([2, 3, 10]))])
    widths = tuple(rng.integers(8, 70, size=rng.integers(1, 4)).tolist())
    model, n_repeats = fit(perceptron(MLPRegressor, widths), X, y), int(rng.choice([1, 3, 19]))
    groups = [[0], [1, 2], [4], [0, 3], [1, 2, 3]]
    options = {"features": dict(enumerate(groups)), "n_repeats": n_repeats, "n_jobs": 2}
    result = run(model, X, y, device, engine="network", **options)
    reference.assert_matches(result, squared_errors(model, X, y, groups, n_repeats), 1e-9)


@pytest.mark.parametrize("n_repeats", [10, 17])
def test_layers_wider_than_a_word_of_signs_and_a_batch_of_slopes(n_repeats):
    model, X, y = regression((150, 131), n_rows=40)
    with taking("sign changes"):
        result = run(model, X, y, "cpu", engine="network", n_repeats=n_repeats)
    reference.assert_matches(result, squared_errors(model, X, y, None, n_repeats), 1e-9)


@pytest.mark.parametrize("metric", ["logloss", "auc", "accuracy"])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("widths", [(24,), (24, 19)])
def test_classifiers_equal_the_loop(widths, n_classes, metric, device):
    X, y = rows(60, 4)
    y = np.array(["a", "b", "c"])[np.digitize(y, [-0.5, 0.5][: n_classes - 1])]
    model, weights = fit(perceptron(MLPClassifier, widths), X, y), np.linspace(1, 2, len(y))
    with path(device, widths):
        result = run(model, X, y, device, metric=metric, sample_weight=weights, engine="network")
    expected = reference.loop(lambda X: reference.model_score(model, X, y, metric, weights), X)
    reference.assert_matches(result, expected, 1e-9)


def test_a_poisson_regressor_equals_the_loop(device):
    if "loss" not in MLPRegressor().get_params():
        pytest.skip("needs scikit-learn 1.7")
    X, y = rows()
    model = fit(perceptron(MLPRegressor, loss="poisson"), X, abs(y))
    with path(device, (24,)):
        result = run(model, X, abs(y), device)
    reference.assert_matches(result, squared_errors(model, X, abs(y)), 1e-9)


@pytest.mark.parametrize("given", [np.float64, np.float32, np.int8, np.int64])
@pytest.mark.parametrize("fitted", [np.float64, np.float32])
def test_probabilities_have_the_dtype_that_the_model_gives_them(fitted, given, device):
    X, y = rows(dtype=fitted)
    model, seen = fit(perceptron(MLPClassifier), X, y > 0), set()
    X = (3 * X).astype(given)

    def variance(y, probabilities):
        seen.add(probabilities.dtype)
        return float(probabilities.var())

    metric = gpu_pfi.Metric(variance, greater_is_better=True, needs="probability")
    for engine in "network", "stacked":
        run(model, X, y > 0, device, metric=metric, engine=engine)
    assert seen == {model.predict_proba(X).dtype}


def test_a_pipeline_of_scalers_and_one_hot_columns_equals_the_loop(device):
    X, y = rows(150, 8)
    X = pd.DataFrame(X, columns=list("abcdefgh")).assign(c=np.where(X[:, 2] > 0, "up", "down"))
    steps = make_column_transformer((OneHotEncoder(), ["c"]), (StandardScaler(), list("abdefg")))
    model = fit(make_pipeline(steps, perceptron(MLPRegressor)), X, y)
    with path(device, (24,)):
        result = run(model, X, y, device)
    assert (result.engine, result.engine_reason) == ("network", None)
    reference.assert_matches(result, squared_errors(model, X, y), 1e-9)
    assert not result.importances[-1].any()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("widths", [(24,), (24, 19), (24, 19, 5)])
@pytest.mark.parametrize("groups", [[[0], [1], [2], [3]], [[0, 1], [2], [3]]])
def test_rows_that_a_shuffle_makes_equal_stay_tied(groups, widths, dtype, device):
    kinds = np.array(list(itertools.product([0.1, 0.7, 1.3], repeat=4)), dtype)
    rng = np.random.default_rng(0)
    X = kinds[rng.integers(len(kinds), size=333)]
    y = X[:, 0] - X[:, 1] + X[:, 2] * X[:, 3] + rng.normal(size=len(X)) > 0.5
    model = fit(perceptron(MLPClassifier, widths), X, y)
    scores = dict(zip(map(bytes, kinds), model.predict_proba(kinds)[:, 1], strict=True))

    def auc(X):
        own = np.array([scores[bytes(row)] for row in X], float)
        signs = np.sign(own[y][:, None] - own[~y])
        return (signs.mean() + 1) / 2

    options = {"metric": "auc", "engine": "network", "features": dict(enumerate(groups))}
    result = run(model, X, y, device, **options)
    reference.assert_matches(result, reference.loop(auc, X, groups), 1e-12)


@pytest.mark.parametrize("widths", [(24,), (24, 19)])
def test_a_constant_column_has_no_importance(widths):
    model, X, y = regression(widths)
    X[:, 1] = 0.3
    with path("cpu", widths):
        assert not run(model, X, y, "cpu", engine="network").importances[1].any()


@pytest.mark.parametrize("widths", [(24,), (24, 19)])
def test_exact_equals_the_mean_over_all_donors(widths, device):
    model, X, y = regression(widths, n_rows=37)
    with path(device, widths):
        result = run(model, X, y, device, n_repeats="exact", engine="network")
    donors = reference.every_donor(len(X))
    baseline, scores = reference.loop(
        lambda X: np.mean((model.predict(X) - y) ** 2), X, donors=donors
    )
    reference.assert_matches(result, (baseline, scores.mean(axis=1, keepdims=True)), 1e-9)


@pytest.mark.parametrize("options", [{"confidence": 0.9, "per_row": True}, {"conditional": True}])
def test_other_questions_get_the_stacked_engines_answers(options, device):
    model, X, y = regression((24, 19), n_rows=300)
    X[:, 1] += 2 * X[:, 0]
    ours, theirs = (run(model, X, y, device, engine=e, **options) for e in ("network", "stacked"))
    pd.testing.assert_frame_equal(ours.to_frame(), theirs.to_frame(), rtol=1e-7)


@pytest.mark.parametrize(
    ("widths", "activation"), [((64,), "relu"), ((64, 32, 8), "relu"), ((24,), "identity")]
)
def test_the_limit_that_an_error_asks_for_is_kept(widths, activation):
    X, y = rows(20_000, 40)
    steps = StandardScaler(), perceptron(MLPRegressor, widths, activation=activation)
    model = fit(make_pipeline(*steps), X[:200], y[:200])
    options = {"engine": "network", "features": [0], "n_jobs": 1}
    with pytest.raises(ValueError, match="memory_limit") as error:
        run(model, X, y, "cpu", memory_limit=1000, **options)
    limit = int(re.search(r"about ([\d,]+)", str(error.value))[1].replace(",", ""))
    with streaming():
        result, peak = peak_bytes(lambda: run(model, X, y, "cpu", memory_limit=limit, **options))
    assert peak <= limit
    reference.assert_matches(result, squared_errors(model, X, y, [[0]]), 1e-9)


def test_an_outlier_leaves_no_rounding_behind(device):
    model, X, y = regression(dtype=np.float32)
    X[3, 0] = 1e6
    bounded = gpu_pfi.Metric(
        lambda y, p: float(abs(y - p).clip(0, 9).mean()), greater_is_better=False
    )
    result = run(model, X, y, device, metric=bounded, engine="network")
    expected = reference.loop(lambda X: abs(y - model.predict(X)).clip(0, 9).mean(), X)
    reference.assert_matches(result, expected, 1e-6)
    X[3, 0] = 1e15
    assert "dwarf" in run(model, X, y, device).engine_reason


def test_what_it_cannot_speed_up_is_left_to_the_stacked_engine():
    X, y = rows(200, 40)
    flags = sparse.csr_array(X > 2, dtype=float)
    for model, data, options, reason in [
        (perceptron(MLPRegressor, (24, 200, 200)), (X, y), {}, "too little"),
        (perceptron(MLPRegressor), (flags, y), {}, "too little"),
        (perceptron(MLPRegressor), (X, y), {"features": {"all": list(range(40))}}, "most of"),
    ]:
        result = run(fit(model, *data), *data, "cpu", **options)
        assert result.engine == "stacked" and reason in result.engine_reason


def test_the_check_finds_a_misread_layer(monkeypatch, device):
    model, X, y = regression()
    read = readers._READERS["sklearn.MLPRegressor"]
    misread = {"sklearn.MLPRegressor": lambda m: replace(read(m), bias=m.intercepts_[0] + 1e-3)}
    monkeypatch.setattr(readers, "_READERS", misread)
    with pytest.warns(gpu_pfi.FallbackWarning, match="differs"):
        assert run(model, X, y, device).engine == "stacked"
