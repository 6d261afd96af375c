"""The kernels of the linear engine: shifted margins, and squared errors summed at once."""

from functools import partial

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import gpu_pfi
from gpu_pfi.engines.linear import fused
from tests.support import reference
from tests.support.engines import run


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


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-6)])
def test_squared_errors_summed_at_once_equal_the_loop(
    dtype, tolerance, weighted, device, monkeypatch, caplog
):
    monkeypatch.setattr(fused, "VALUES_AT_ONCE", {"cpu": 400, "gpu": 400})
    caplog.set_level("DEBUG", "gpu_pfi")
    n_rows, rng = 70, np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 5)).round(1).astype(dtype)
    y = (X @ rng.normal(size=(5, 2)) + rng.normal(size=(n_rows, 2))).astype(dtype)
    model, weights = Ridge().fit(X, y), rng.integers(3, size=n_rows) if weighted else None
    X[:, 3] = 2
    options = {"features": [4, 3, 0], "sample_weight": weights, "n_repeats": 3, "seed": 0}
    results = gpu_pfi.permutation_importance(
        model, X, y, metric=["mse", "rmse", "r2"], device=device, **options
    )
    assert [record.kernel for record in caplog.records] == ["fused"]
    for metric, result in results.items():
        evaluate = partial(reference.model_score, model, y=y, metric=metric, weights=weights)
        reference.assert_matches(result, reference.loop(evaluate, X, [[4], [3], [0]]), tolerance)
        assert not result.importances[1].any()
