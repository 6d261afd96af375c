"""Kernel machines against the plain loop."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

from tests.engines.distances.cases import assert_predicts, assert_scores, data, fit
from tests.support import reference
from tests.support.engines import run
from tests.support.paths import taking


def process(kernel, **options):
    return GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None, **options)


REGRESSORS = {
    "SVR": (SVR(gamma=0.05), "series"),
    "narrow": (SVR(gamma=5), "direct"),
    "NuSVR": (NuSVR(kernel="poly", degree=4, coef0=1), "direct"),
    "linear": (SVR(kernel="linear"), "shift"),
    "degree 1": (SVR(kernel="poly", degree=1, coef0=2), "shift"),
    "ridge": (KernelRidge(kernel="rbf", gamma=0.05), "series"),
    "polynomial ridge": (KernelRidge(kernel="polynomial"), "direct"),
    "linear ridge": (KernelRidge(), "shift"),
    "process": (process(None), "series"),
    "scales": (process(2 * RBF([4, 0.3, 9, 5]) + WhiteKernel() + 3, normalize_y=True), "series"),
    "dot product": (process((DotProduct(2) + 1) * 0.5), "shift"),
    "squared dot product": (process(DotProduct() ** 2), "direct"),
}


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressors(name, device, n_rows=40):
    (model, kernel), (*fitted, X, y) = REGRESSORS[name], data(n_rows=n_rows)
    with taking(kernel):
        engine = "linear" if kernel == "shift" else "kernel"
        assert_predicts(model.fit(*fitted), X, y, engine, device, n_repeats=4)


@pytest.mark.parametrize("kind", [KernelRidge(kernel="rbf"), process(RBF(4), normalize_y=True)])
def test_several_targets(kind, device):
    X, y, rows, truth = data()
    model = kind.fit(X, np.c_[y, 5 + X[:, 2]])
    assert_predicts(model, rows, np.c_[truth, truth], "kernel", device)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear"])
def test_classifiers(kernel, n_classes, device, n_rows=40, n_fitted=150):
    *fitted, X, y = data(n_classes, n_rows, n_fitted)
    if "probability" not in SVC().get_params():
        pytest.skip("needs a scikit-learn whose SVC has probabilities")
    model = fit(SVC(kernel=kernel, gamma=0.05, C=10, probability=True, random_state=0), *fitted)
    for method in "predict", "decision_function", "predict_proba":
        engine = "linear" if kernel == "linear" else "kernel"
        assert_predicts(model, X, y, engine, device, method, n_repeats=4)


def test_tied_votes_go_as_the_model_sends_them(device):
    X, y, rows, truth = data(5)
    y = np.random.default_rng(0).permutation(y)
    models = [NuSVC(break_ties=each).fit(X, y) for each in (False, True)]
    assert (models[0].predict(rows) != models[1].predict(rows)).any()
    for model in *models, NuSVC(decision_function_shape="ovo").fit(X, y):
        assert_predicts(model, rows, truth, "kernel", device)


@pytest.mark.parametrize("metric", ["accuracy", "auc"])
def test_one_class(metric, device):
    fitted, _, X, _ = data()
    model, y = OneClassSVM().fit(fitted), np.where(abs(X).max(axis=1) > 1.5, -1, 1)
    found, expected = (
        run(model, X, y, device, metric=metric, engine=each) for each in ("kernel", "stacked")
    )
    reference.assert_matches(found, (expected.baseline, expected.scores), 1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_outliers_and_any_scale(seed, device):
    """Taking an outlier's factor out of a kernel that underflowed would leave 0."""
    rng, (fitted, y, X, truth) = np.random.default_rng(seed), data(seed=seed, n_fitted=300)
    for rows in (X, fitted)[: 1 + seed % 2]:
        at = rng.integers(len(rows), size=8), rng.integers(1 + 3 * (rows is X), size=8)
        rows[at] *= [3, 8, 20, 50, 200, 1e4, 1e9, 1e30]
    X[0] = fitted[abs(fitted).max(axis=1).argmax()]
    shift, scale = rng.choice([0, 1e3, 1e7], 4), 10.0 ** rng.integers(-3, 4)
    model = SVR(gamma=[0.01, 0.1, 1][seed % 3] / scale**2).fit((fitted + shift) * scale, y)
    with taking(*["series", "direct"][: 1 + (seed % 3 > 0)]):
        assert_predicts(model, (X + shift) * scale, truth, "kernel", device, n_repeats=6)


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("memory_limit", [None, 400_000])
def test_equal_rows_keep_equal_scores(kernel, memory_limit, device, n_rows=150):
    fitted, y, X, truth = data(2, n_rows)
    X[: 2 * n_rows // 3] = X[: 2 * n_rows // 3].round() * 0.7
    model = SVC(kernel=kernel, gamma=0.05, coef0=1).fit(fitted, y)
    assert_scores(model, X, truth, "kernel", device, "auc", n_repeats=5, memory_limit=memory_limit)


def test_a_constant_column_has_no_importance_at_all(device):
    *fitted, X, y = data()
    X[:, 1] = 0.3
    assert not run(SVR(gamma=0.05).fit(*fitted), X, y, device, engine="kernel").importances[1].any()


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_groups_and_weights(kernel, device, n_rows=40):
    *fitted, X, y = data(n_columns=6, n_rows=n_rows)
    model, groups = SVR(kernel=kernel).fit(*fitted), [[0, 5], [1, 2, 4], [2], [0, 1, 2, 3, 4, 5]]
    assert_scores(model, X, y, "kernel", device, "mae", groups, np.arange(n_rows) + 1.0)


@pytest.mark.parametrize("options", [{"n_repeats": "exact"}, {"confidence": 0.9, "n_repeats": 20}])
def test_exact_and_intervals(options, device):
    *fitted, X, y = data()
    model = SVR(gamma=0.1).fit(*fitted)
    found, expected = (run(model, X, y, device, engine=e, **options) for e in ("kernel", "stacked"))
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-10)
    if "confidence" in options:
        np.testing.assert_allclose(found.interval, expected.interval, rtol=1e-8)


@pytest.mark.parametrize("density", [0, 1])
def test_a_pipeline_that_makes_dense_or_sparse_rows(density, device):
    X, y, _, _ = data(2, n_fitted=100)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(b=(2 * X[:, 1]).round().astype(str))
    steps = (OneHotEncoder(), ["b"]), (StandardScaler(), ["a", "d"])
    model = make_pipeline(make_column_transformer(*steps, sparse_threshold=density), SVC())
    assert_scores(model.fit(frame, y), frame, y, "kernel", device, "auc", n_repeats=2)


def test_a_job_of_some_size_takes_the_engine_and_threads_change_nothing(device):
    *fitted, X, y = data(n_rows=1500, n_fitted=300, n_columns=10)
    model, X = SVR().fit(*fitted), X.astype(np.float32)
    one, two = (run(model, X, y, device, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert one.engine == two.engine == "kernel"
    np.testing.assert_allclose(one.scores, two.scores, rtol=1e-12)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (SVR(kernel="sigmoid"), "kernel is not"),
        (KernelRidge(kernel="poly", degree=2.5, coef0=50), "degree 2.5"),
        (process(Matern()), "kernel is not"),
        (process(RBF() + RBF(3)), "kernel is not"),
        (SVR(epsilon=100), "no support vectors"),
        (GaussianProcessRegressor(DotProduct(), optimizer=None), "own rounding"),
    ],
)
def test_what_is_left_to_the_model(model, reason):
    *fitted, X, y = data()
    result = run(model.fit(*fitted), X, y, "cpu")
    assert result.engine == "stacked" and reason in result.engine_reason


def test_a_model_whose_terms_cancel_falls_back_quietly():
    *fitted, X, y = data(n_rows=500)
    model = GaussianProcessRegressor(RBF(30), optimizer=None).fit(*fitted)
    assert "own rounding" in run(model, X, y, "cpu", n_repeats=10).engine_reason


def test_the_model_refuses_sparse_rows_itself():
    *fitted, X, y = data()
    with pytest.raises(ValueError, match="sparse input"):
        run(SVR().fit(*fitted), sparse.csr_matrix(X), y, "cpu")
