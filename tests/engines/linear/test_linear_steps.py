"""Linear steps before a linear model fold into its weights."""

import pytest
from sklearn import decomposition, random_projection
from sklearn import preprocessing as prep
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

import gpu_pfi
from tests.support.paths import taking
from tests.support.pipeline_cases import dense, fitted, mixed, mostly_zero, usual_columns
from tests.support.reference import assert_matches, every_donor, loop, model_score


def off_centre(rng):
    X, signal = dense(rng)
    return X * [1, 2, 3, 4, 5] + 7, signal


CASES = {
    "pca": (off_centre, prep.StandardScaler(), decomposition.PCA(3), prep.StandardScaler()),
    "whitened": (off_centre, decomposition.PCA(4, whiten=True), SelectKBest(k=2)),
    "incremental": (off_centre, decomposition.IncrementalPCA(3), prep.MinMaxScaler()),
    "independent": (off_centre, decomposition.FastICA(2, random_state=0, tol=1)),
    "gaussian": (
        off_centre,
        random_projection.GaussianRandomProjection(4, random_state=0),
        prep.RobustScaler(),
        decomposition.PCA(2),
    ),
    "sparse": (mostly_zero, random_projection.SparseRandomProjection(3, random_state=0)),
    "svd": (mostly_zero, decomposition.TruncatedSVD(3, random_state=0), prep.MaxAbsScaler()),
    "uncentred": (off_centre, decomposition.TruncatedSVD(3), prep.StandardScaler(with_mean=False)),
    "discriminant": (off_centre, LinearDiscriminantAnalysis(n_components=1)),
    "eigen": (off_centre, LinearDiscriminantAnalysis("eigen")),
    "encoded": (mixed, usual_columns(), decomposition.PCA(4)),
}


@pytest.mark.parametrize("name", CASES)
def test_linear_steps_equal_the_loop(name, device):
    data, *steps = CASES[name]
    model, X, y = fitted(make_pipeline(*steps, LogisticRegression(max_iter=999)), 0, data, 3)
    options = {"metric": "logloss", "n_repeats": 2, "seed": 0, "device": device}
    with taking("shift", "sparse"):
        result = gpu_pfi.permutation_importance(model, X, y, **options)
    expected = loop(lambda X: model_score(model, X, y, "logloss"), X, n_repeats=2)
    assert_matches(result, expected, 1e-9)


def test_exact_has_its_closed_form(device):
    model, X, y = fitted(make_pipeline(decomposition.PCA(3), Ridge()), 0, off_centre)
    X, y = X[:12], y[:12]
    with taking("closed form"):
        result = gpu_pfi.permutation_importance(
            model, X, y, metric="mse", n_repeats="exact", device=device
        )
    baseline, scores = loop(lambda X: model_score(model, X, y, "mse"), X, donors=every_donor(12))
    assert_matches(result, (baseline, scores.mean(axis=1, keepdims=True)), 1e-10)


def test_a_scaler_that_clips_is_not_linear():
    steps = decomposition.PCA(3), prep.MinMaxScaler(clip=True), Ridge()
    model, X, y = fitted(make_pipeline(*steps), 0, dense)
    result = gpu_pfi.permutation_importance(model, 3 * X, y, metric="mse", n_repeats=3, seed=0)
    assert result.engine == "stacked"
    assert_matches(result, loop(lambda X: model_score(model, X, y, "mse"), 3 * X), 1e-10)
