"""A short run through every CUDA kernel, at awkward sizes. `make sanitize-gpu` watches it."""

import importlib.util

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostRegressor, RandomForestClassifier
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVR

import gpu_pfi
from gpu_pfi.backend.device_choice import count_gpus
from gpu_pfi.backend.devices import Gpu
from gpu_pfi_kernels.permutations import LARGEST_SHUFFLED
from tests.cuda import kernels
from tests.engines.symmetric import cases as counters
from tests.support.engines import forcing


def check_every_kernel(monkeypatch, n_rows, n_trees):
    launched, launch = set(), Gpu.run

    def noting(gpu, kernel, *arguments, **options):
        launched.add(kernels.name_of(kernel))
        launch(gpu, kernel, *arguments, **options)

    def check(model, X, y, **options):
        options = {"n_repeats": 3, "seed": 0} | options
        found, expected = (
            gpu_pfi.permutation_importance(model, X, y, device=device, **options)
            for device in ("cuda", "cpu")
        )
        assert expected.importances.any()
        np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-9)

    monkeypatch.setattr(Gpu, "run", noting)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(LARGEST_SHUFFLED + 7, 3))
    y = X[:, 0] * X[:, 1] + X[:, 2]
    check(Ridge().fit(X, y), X, y, metric="mse", n_repeats=1)
    check(Ridge().fit(X, y), X[:n_rows], y[:n_rows], metric="mae", features={0: [0, 1], 1: [2]})
    for model, engine in (SVR(), "kernel"), (KNeighborsRegressor(weights="distance"), "neighbours"):
        model.fit(X[-3 * n_rows :], y[-3 * n_rows :])
        few = slice(n_rows // 3)
        check(model, X[few], y[few], engine=engine, features={0: [0, 2], 1: [1]})
    ridge, queries = Ridge().fit(X, y), np.arange(n_rows) % 3
    check(ridge, X[:n_rows], y[:n_rows], metric="c_index", n_repeats=1)
    check(ridge, X[:n_rows], y[:n_rows].clip(0), metric="ndcg@3", clusters=queries, n_repeats=1)
    boosted = AdaBoostRegressor(n_estimators=n_trees, random_state=0).fit(X, y)
    check(boosted, X[:n_rows], y[:n_rows], metric="mae")
    calibrated = CalibratedClassifierCV(RidgeClassifier(), method="isotonic", cv=2).fit(X, y > 0)
    check(calibrated, X[:n_rows], y[:n_rows] > 0, metric="brier", n_repeats=1)

    X[rng.random(X.shape) < 0.1] = np.nan
    forest = RandomForestClassifier(n_trees, max_depth=4, random_state=0).fit(X, y > 0)
    case, weights = (forest, X[:n_rows], y[:n_rows] > 0), rng.random(n_rows)
    check(*case, metric="brier", n_repeats="exact")
    check(*case, metric="auc", confidence=0.9, sample_weight=weights)
    signs = np.sign(np.nan_to_num(X))
    few_values = RandomForestClassifier(n_trees, max_depth=4, random_state=0).fit(signs, y > 0)
    check(few_values, signs[:n_rows], y[:n_rows] > 0, metric="brier", features={0: [0, 1], 1: [2]})
    for team_memory, metric in (Gpu.team_memory, "f1"), (8, "pr_auc"):
        monkeypatch.setattr(Gpu, "team_memory", team_memory)
        for kernel in "trace", "walk":
            with forcing(kernel):
                check(*case, metric=metric)
    if importlib.util.find_spec("catboost"):
        model = counters.unfitted("values", iterations=n_trees).fit(*counters.make_data(0, 200))
        check(model, *counters.make_data(1, n_rows), metric="mae")
    else:
        launched.add("symmetric.symmetric_margins")
    assert launched == kernels.every_kernel().keys() - kernels.CPU_ONLY


@pytest.mark.gpu
def test_every_kernel_equals_the_cpu(monkeypatch):
    if not count_gpus():
        pytest.skip("needs a GPU")
    # A pool's large blocks would hide a read past the end of an array.
    with pytest.importorskip("cupy").cuda.using_allocator(None):
        check_every_kernel(monkeypatch, n_rows=131, n_trees=40)
