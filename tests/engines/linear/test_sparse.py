"""The linear engine on sparse rows, against the plain loop on their dense copy."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import gpu_pfi
from tests.support.paths import taking
from tests.support.reference import assert_matches, every_donor, loop, model_score

GROUPS = [[0], [1], [79], [1, 2, 3], list(range(0, 80, 2))]


def draw(seed, n_rows):
    """Small whole numbers, so that rows tie. The first columns are set often, the last never."""
    random = np.random.default_rng(seed)
    shares = np.r_[[0.3] * 4, [0.01] * 75, 0]
    X = random.integers(-2, 4, (n_rows, 80)) * (random.random((n_rows, 80)) < shares)
    return X.astype(float), X @ random.normal(size=80) + random.normal(size=n_rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("metric", ["mse", "mae", "auc", "logloss", "accuracy"])
def test_shuffles_equal_the_loop(metric, seed, device, n_rows=300):
    X, y = draw(seed, n_rows)
    classes = {"auc": y > 0, "logloss": np.digitize(y, [-1, 1]), "accuracy": y > 0}
    y, model = (classes[metric], LogisticRegression()) if metric in classes else (y, Ridge())
    model = (make_pipeline(MaxAbsScaler(), model) if seed == 1 else model).fit(X, y)
    given = (sparse.csr_array, sparse.csc_matrix, sparse.coo_array)[seed](X)
    options = {"metric": metric, "features": dict(enumerate(GROUPS)), "n_repeats": 3, "seed": 0}
    limit = 1_000_000 if seed == 2 else None
    with taking("sparse"):
        result = gpu_pfi.permutation_importance(
            model, given, y, device=device, memory_limit=limit, **options
        )
    expected = loop(lambda X: model_score(model, sparse.csr_array(X), y, metric), X, GROUPS)
    assert_matches(result, expected, 1e-10)


@pytest.mark.parametrize("metric", ["mse", "mae", "logloss"])
def test_exact_equals_brute_force(metric, device):
    X, y = draw(0, 40)
    y, model = (y > 0, LogisticRegression()) if metric == "logloss" else (y, Ridge())
    options = {"metric": metric, "features": dict(enumerate(GROUPS)), "n_repeats": "exact"}
    with taking("sparse" if metric == "logloss" else "closed form"):
        result = gpu_pfi.permutation_importance(
            model.fit(X, y), sparse.csr_array(X), y, device=device, **options
        )
    baseline, scores = loop(
        lambda X: model_score(model, X, y, metric), X, GROUPS, donors=every_donor(40)
    )
    assert_matches(result, (baseline, scores.mean(axis=1, keepdims=True)), 1e-10)


@pytest.mark.parametrize("options", [{"conditional": True}, {"confidence": 0.9}])
def test_other_options_equal_those_of_the_stacked_engine(options):
    X, y = draw(0, 300)
    X[:, 1] = X[:, 0]
    model = Ridge().fit(X, y)
    options = options | {"features": [0, 2], "seed": 0}
    with taking("sparse"):
        found = gpu_pfi.permutation_importance(model, sparse.csr_array(X), y, **options)
    expected = gpu_pfi.permutation_importance(
        model, sparse.csr_array(X), y, engine="stacked", **options
    )
    np.testing.assert_allclose(found.to_frame(), expected.to_frame(), rtol=1e-8)


def test_a_wide_matrix_is_never_made_dense():
    random = np.random.default_rng(0)
    cells = random.integers([20_000, 3000], size=(30_000, 2)).T
    X = sparse.csr_array((random.normal(size=30_000), cells))
    y = X @ random.normal(size=3000)
    model = Ridge().fit(X, y)
    tracemalloc.start()
    try:
        with taking("sparse"):
            gpu_pfi.permutation_importance(model, X, y, n_repeats=2, n_jobs=1, device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 2 * X.shape[0] * X.shape[1]
    finally:
        tracemalloc.stop()
