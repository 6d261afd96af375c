"""Both engines under a memory limit, in the drop-in and on a cluster."""

import numpy as np
import pytest
from sklearn import inspection
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from gpu_pfi.integrations.sklearn import permutation_importance
from tests.engines.distances.cases import data
from tests.support.engines import run
from tests.support.memory import peak_bytes
from tests.support.paths import streaming, taking

MODELS = {"kernel": SVC, "neighbours": lambda: KNeighborsClassifier(15, weights="distance")}


@pytest.mark.parametrize("limit", [700_000, 4_000_000])
@pytest.mark.parametrize("engine", MODELS)
def test_rows_by_points_are_never_held_whole(engine, limit):
    *fitted, X, y = data(3, n_rows=1500, n_fitted=800, n_columns=20)
    model, X = MODELS[engine]().fit(*fitted), np.asfortranarray(X)
    options = {"metric": "accuracy", "engine": engine, "n_jobs": 2, "features": [0, 1]}
    with streaming(limit < 1_000_000):
        found, peak = peak_bytes(lambda: run(model, X, y, "cpu", memory_limit=limit, **options))
    assert peak <= limit
    np.testing.assert_allclose(found.scores, run(model, X, y, "cpu", **options).scores, rtol=1e-12)


@pytest.mark.parametrize(("engine", "kernel"), [("kernel", "series"), ("neighbours", "search")])
def test_the_drop_in_equals_scikit_learn(engine, kernel):
    *fitted, X, y = data(2, n_rows=200, n_fitted=300, n_columns=8)
    model, options = MODELS[engine]().fit(*fitted), {"scoring": "roc_auc", "random_state": 0}
    with taking(kernel):
        found = permutation_importance(model, X, y, **options)
    expected = inspection.permutation_importance(model, X, y, **options)
    np.testing.assert_allclose(found.importances, expected.importances, atol=1e-12)


def test_equal_rows_on_different_workers_keep_equal_scores():
    distributed, array = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    from gpu_pfi.integrations.dask import permutation_importance

    *fitted, X, y = data(2, n_rows=60, n_fitted=300)
    X[30:, 1:], X[:, 0] = X[:30, 1:], X[:, 0].round()
    lazy = array.from_array(X, chunks=(30, 4)), array.from_array(y, chunks=30)
    cluster = {"processes": False, "n_workers": 2, "protocol": "tcp://", "host": "127.0.0.1"}
    cluster |= {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(**cluster) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        for engine, make in MODELS.items():
            model, options = make().fit(*fitted), {"metric": "auc", "n_repeats": 5, "seed": 0}
            found = permutation_importance(
                model, *lazy, client=client, engine=engine, device="cpu", **options
            )
            expected = run(model, X, y, "cpu", engine="stacked", **options)
            np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-12)
