"""Kernel machines and neighbours, tiny, through the whole CUDA path."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.svm import SVC, SVR

from gpu_pfi.engines.distances import series
from tests.engines.distances.cases import assert_predicts, assert_scores, data, fit
from tests.support.paths import taking

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")

SIZES = {"n_rows": 7, "n_fitted": 15, "n_columns": 3}


def test_the_series_with_twins_and_an_outlier(monkeypatch):
    monkeypatch.setattr(series, "DIRECT_NANOSECONDS", np.inf)
    *fitted, X, y = data(3, **SIZES)
    X[0, 0], X[1, 1:] = 1e6, X[2, 1:]
    model = SVC(gamma=0.1).fit(*fitted)
    with taking("series"):
        assert_predicts(model, X, y, "kernel", "cuda", "decision_function", n_repeats=2)


def test_probabilities_and_votes():
    if "probability" not in SVC().get_params():
        pytest.skip("needs a scikit-learn whose SVC has probabilities")
    *fitted, X, y = data(3, **SIZES)
    model = fit(SVC(kernel="poly", probability=True, random_state=0), *fitted)
    assert_predicts(model, X, y, "kernel", "cuda", n_repeats=1)


def test_float32_and_groups():
    *fitted, X, y = data(**SIZES)
    assert_scores(SVR().fit(*fitted), X.astype(np.float32), y, "kernel", "cuda", "mae", [[0, 2]])


def test_neighbours_with_ties():
    X, y, rows, truth = data(3, **SIZES)
    X, rows = (each.round().astype(np.float32) for each in (X, rows))
    model = KNeighborsClassifier(2, weights="distance", algorithm="brute")
    model.fit(X, np.c_[y, y > 0])
    assert_predicts(model, rows, np.c_[truth, truth > 0], "neighbours", "cuda", n_repeats=2)


def test_the_mean_of_neighbours():
    X, y, rows, truth = data(**SIZES)
    model = KNeighborsRegressor(2).fit(X, y)
    assert_predicts(model, rows, truth, "neighbours", "cuda", n_repeats=1)
