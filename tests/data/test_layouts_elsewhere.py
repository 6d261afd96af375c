"""What estimators, fast engines, callbacks and clusters make of parts, names and regions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import gpu_pfi
from tests.support.reference import assert_matches, loop, score

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)), columns=[*"abcd"])
FLAT = FRAME.to_numpy()
CUBE, Y = FLAT.reshape(-1, 2, 2), FLAT @ [1.0, 2.0, 3.0, 4.0]
OPTIONS = {"metric": "mse", "n_repeats": 3, "seed": 0}


def run(model, X, **options):
    return gpu_pfi.permutation_importance(model, X, Y, **OPTIONS | options)


def test_an_estimator_of_one_table_is_told_to_get_one():
    with pytest.raises(ValueError, match=r"Ridge was fitted on one table.*DataFrame\(X\)"):
        run(Ridge().fit(FRAME, Y), dict(FRAME))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_models_own_names_in_another_order_are_refused():
    ridge = Ridge().fit(FRAME, Y)
    assert run(ridge, FLAT, feature_names=[*"ABdc"]).features == [*"ABdc"]
    with pytest.raises(ValueError, match="another order"):
        run(ridge, FLAT, feature_names=[*"abdc"])


@pytest.mark.parametrize(
    ("X", "options", "reason"),
    [
        ((FLAT[:, :2], FLAT[:, 2:]), {"features": [0, 1]}, "tuple of parts"),
        (CUBE, {"axis": 1}, "axis or a region"),
        (CUBE, {"features": {"top": np.s_[:1], "bottom": np.s_[1:]}}, "axis or a region"),
    ],
)
def test_no_fast_engine_reads_such_a_table(X, options, reason):
    def flattened(X):
        return np.hstack(X) if isinstance(X, tuple) else X.reshape(len(X), -1)

    model, ridge = make_pipeline(FunctionTransformer(flattened), Ridge()), Ridge().fit(FLAT, Y)
    result = run(model.fit(X, Y), X, **options)
    assert result.engine == "stacked"
    assert reason in result.engine_reason
    expected = loop(lambda X: score("mse", Y, ridge.predict(X)), FLAT, [[0, 1], [2, 3]])
    assert_matches(result, expected, 1e-9)
    with pytest.raises(ValueError, match=f"engine='linear' cannot serve.*{reason}"):
        run(model, X, engine="linear", **options)


def test_a_boosters_callback_takes_a_loader_and_names():
    xgboost, torch = pytest.importorskip("xgboost"), pytest.importorskip("torch")
    from gpu_pfi.integrations.xgboost import ImportanceCallback

    rows = torch.utils.data.TensorDataset(torch.tensor(FLAT), torch.tensor(Y))
    batches = torch.utils.data.DataLoader(rows, batch_size=16, shuffle=True)
    callback = ImportanceCallback(batches, every=2, feature_names=[*"abcd"], **OPTIONS)
    booster = xgboost.train({}, xgboost.DMatrix(FLAT, Y), 2, callbacks=[callback])
    assert callback.history[2].features == [*"abcd"]
    assert_allclose(callback.history[2].scores, run(booster, FLAT).scores)


def test_a_cluster_takes_names_and_refuses_an_axis_and_regions():
    distributed, arrays = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    from gpu_pfi.integrations.dask import permutation_importance

    ridge, named = Ridge().fit(FLAT, Y), {"feature_names": [*"abcd"], "features": ["c", "a"]}
    ports = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(processes=False, n_workers=1, **ports):
        result = permutation_importance(ridge, arrays.from_array(FLAT, 30), Y, **OPTIONS | named)
        for name, options in {"axis": {"axis": 1}, "region": {"features": {0: np.s_[1:]}}}.items():
            with pytest.raises(ValueError, match=f"(?=.*{name}).*cluster does not serve"):
                permutation_importance(ridge, arrays.from_array(CUBE, 30), Y, **options)
    assert result.features == ["c", "a"]
    assert_allclose(result.scores, run(ridge, FLAT, **named).scores)
