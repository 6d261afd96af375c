"""Different rows whose scores are equal but for rounding are ranked as the model ranks them."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from gpu_pfi.engines.distances import ranks
from tests.support import reference
from tests.support.engines import run
from tests.support.paths import calls_of


def one_hot(rng):
    parts = (np.eye(size)[rng.integers(size, size=260)] for size in (2, 3))
    return np.column_stack([*parts, rng.integers(2, size=260)])


def repeated(rng):
    return rng.normal(size=(40, 6))[rng.integers(40, size=260)]


def continuous(rng):
    return rng.normal(size=(260, 6))


@pytest.mark.parametrize(
    ("model", "engine", "discrete"),
    [
        (SVC(kernel="linear"), "linear", one_hot),
        (SVC(kernel="poly", coef0=1), "kernel", one_hot),
        (KNeighborsClassifier(4, weights="distance", algorithm="brute"), "neighbours", repeated),
    ],
)
def test_auc_is_the_models_own(model, engine, discrete, device):
    def check(make, seed):
        X = make(rng := np.random.default_rng(seed))
        y = X[:, 0] + X[:, 2] * X[:, 5] + 0.25 * rng.normal(size=len(X)) > 0.9
        model.fit(X[:160], y[:160])
        X, y = X[160:], y[160:]
        try:
            result = run(model, X, y, device, metric="auc", engine=engine)
        except ValueError as error:
            assert make is discrete and "own rounding ranks" in str(error)
        else:
            expected = reference.loop(lambda X: reference.model_score(model, X, y, "auc"), X)
            reference.assert_matches(result, expected, 1e-12)

    check(continuous, 0)
    with calls_of(ranks, "_ask") as asked:
        for seed in 2, 4, 5:
            check(discrete, seed)
    assert asked
