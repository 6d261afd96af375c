"""The kernels of the linear engine: shifted margins, and squared errors summed at once."""

from functools import partial

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import gpu_pfi
from gpu_pfi.engines.linear import fused
from gpu_pfi.metrics import catalogue
from gpu_pfi.metrics.base import Definition, Distances
from gpu_pfi.metrics.losses import SquaredError
from tests.support import reference
from tests.support.engines import regression, run
from tests.support.paths import taking


@pytest.mark.parametrize("features", [None, {0: [0, 1], 1: [1, 2]}], ids=["single", "groups"])
def test_ties_of_a_linear_model_on_binary_features_stay_ties(features, device):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(400, 4)).astype(float)
    y = (X @ [1.3, -0.7, 0.4, 2.1] + rng.normal(size=400) > 1.5).astype(int)
    model = LogisticRegression().fit(X, y)

    def area(X):  # A matrix product may round equal rows differently, and this sum cannot.
        margins = sum(weight * column for weight, column in zip(model.coef_[0], X.T, strict=True))
        return reference.score("auc", y, np.stack([-margins, margins], axis=1), [0, 1])

    with taking("shift"):
        result = run(model, X, y, device, metric="auc", features=features)
    reference.assert_matches(result, reference.loop(area, X, features and features.values()), 1e-12)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-6)])
def test_squared_errors_summed_at_once_equal_the_loop(
    dtype, tolerance, weighted, device, monkeypatch
):
    monkeypatch.setattr(fused, "VALUES_AT_ONCE", {"cpu": 400, "gpu": 400})
    n_rows, rng = 70, np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 5)).round(1).astype(dtype)
    y = (X @ rng.normal(size=(5, 2)) + rng.normal(size=(n_rows, 2))).astype(dtype)
    model, weights = Ridge().fit(X, y), rng.integers(3, size=n_rows) if weighted else None
    X[:, 3] = 2
    options = {"features": [4, 3, 0], "sample_weight": weights, "n_repeats": 3, "seed": 0}
    with taking("fused"):
        results = gpu_pfi.permutation_importance(
            model, X, y, metric=["mse", "rmse", "r2"], device=device, **options
        )
    for metric, result in results.items():
        evaluate = partial(reference.model_score, model, y=y, metric=metric, weights=weights)
        reference.assert_matches(result, reference.loop(evaluate, X, [[4], [3], [0]]), tolerance)
        assert not result.importances[1].any()


class SquaredErrorOfSizes(SquaredError):
    """It inherits `squared`, and has another loss: (|prediction| - |y|)²."""

    def distances(self, predictions, rows):
        return Distances(abs(predictions), abs(self.targets.truth), squared=True)


@pytest.mark.parametrize("beside_mse", [False, True])
@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_a_subclass_of_squared_error_gets_its_own_loss(n_repeats, beside_mse, device, monkeypatch):
    definition = Definition("sizes", SquaredErrorOfSizes, ("value",), False, 0.0, "regression")
    monkeypatch.setitem(catalogue.BY_NAME, "sizes", definition)
    model, X, y = regression("linear", 30)
    with taking("shift"):
        metrics = ["mse"] * beside_mse + ["sizes"]
        result = run(model, X, y, device, metric=metrics, n_repeats=n_repeats)["sizes"]
    donors = reference.every_donor(len(X)) if result.exact else None
    baseline, scores = reference.loop(
        lambda X: np.mean((abs(model.predict(X)) - abs(y)) ** 2), X, donors=donors
    )
    scores = scores.mean(axis=1, keepdims=True) if result.exact else scores
    reference.assert_matches(result, (baseline, scores), 1e-12)
