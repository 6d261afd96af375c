"""A worker runs a pipeline's steps on only some of the rows."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from tests.support.reference import assert_matches

distributed = pytest.importorskip("distributed")

import dask.array as da  # noqa: E402

from gpu_pfi.integrations.dask import permutation_importance  # noqa: E402

pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    options |= {"protocol": "tcp://", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(processes=False, host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("steps", "n_repeats", "engine"),
    [
        ([OneHotEncoder(), Ridge()], 2, "auto"),
        ([OneHotEncoder(), Ridge()], "exact", "auto"),
        ([OneHotEncoder(), DecisionTreeRegressor()], 2, "auto"),
        ([OneHotEncoder(), DecisionTreeRegressor()], "exact", "auto"),
        ([OneHotEncoder(), Ridge()], "exact", "stacked"),
        ([FunctionTransformer(lambda X: np.c_[X, X[:, 0] * X[:, 1]]), Ridge()], 2, "auto"),
    ],
)
def test_a_flag_that_only_one_worker_holds(steps, n_repeats, engine, client):
    X = np.random.default_rng(0).integers(3, size=(6000, 3)).astype(float)
    X[:, 1] = np.arange(6000) == 5555
    y = X @ [1, 100, 2]
    model = make_pipeline(*steps).fit(X, y)
    options = {"metric": "mse", "n_repeats": n_repeats, "seed": 0, "engine": engine}
    spread = da.from_array(X, (3000, 3)), da.from_array(y, 3000)
    found = permutation_importance(model, *spread, client=client, device="cpu", **options)
    local = gpu_pfi.permutation_importance(model, X, y, **options)
    assert found.importances_mean[1] > 1
    assert_matches(found, (local.baseline, local.scores), 1e-9)
