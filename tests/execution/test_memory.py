"""Working memory stays within `memory_limit`, and the limit that an error asks for is enough."""

import re
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi

N_ROWS = 10_000
X = np.random.default_rng(0).normal(size=(N_ROWS, 8))
VALUES = X.sum(axis=1)
TARGETS = {"values": VALUES, "two": VALUES > 0, "many": VALUES.argsort().argsort() * 12 // N_ROWS}
WORST = gpu_pfi.Metric(lambda y, predicted: abs(y - predicted).max(), greater_is_better=False)

# The kind of y, the rows, and the options.
JOBS = {
    "mse": ("values", N_ROWS, {"metric": "mse", "n_repeats": 10}),
    "own metric": ("values", N_ROWS, {"metric": WORST}),
    "many repeats": ("values", 200, {"n_repeats": 500}),
    "exact": ("values", 500, {"n_repeats": "exact"}),
    "intervals": ("values", N_ROWS, {"confidence": 0.9}),
    "auc intervals": ("two", N_ROWS, {"confidence": 0.9, "sample_weight": abs(VALUES)}),
    "logloss": ("many", N_ROWS, {"metric": "logloss"}),
    "brier": ("many", N_ROWS, {"metric": "brier"}),
    "f1": ("many", N_ROWS, {"metric": "f1"}),
}


@cache
def fitted(kind, forest):
    model = Ridge() if kind == "values" else LogisticRegression(tol=0.01)
    if forest:
        trees = RandomForestRegressor if kind == "values" else RandomForestClassifier
        model = trees(3, max_depth=5, random_state=0)
    return model.fit(X[:500], TARGETS[kind][:500])


def assert_keeps_to_the_limit_it_asks_for(model, X, y, **options):
    options = {"n_repeats": 2, "seed": 0, "n_jobs": 2, "device": "cpu"} | options
    with pytest.raises(ValueError, match="too small") as caught:
        gpu_pfi.permutation_importance(model, X, y, memory_limit=1000, **options)
    limit = int(re.search(r"about ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert_keeps_to(limit, model, X, y, **options)


def assert_keeps_to(limit, model, X, y, **options):
    gpu_pfi.permutation_importance(model, X, y, memory_limit=limit, **options)  # loads the kernels
    tracemalloc.start()
    try:
        result = gpu_pfi.permutation_importance(model, X, y, memory_limit=limit, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= limit
    roomy = gpu_pfi.permutation_importance(model, X, y, **options)
    np.testing.assert_allclose(result.scores, roomy.scores, rtol=1e-9)


@pytest.mark.parametrize("engine", ["linear", "forest", "stacked"])
@pytest.mark.parametrize("job", JOBS)
def test_every_engine_and_kind_of_metric_keeps_to_the_limit(job, engine):
    kind, n_rows, options = JOBS[job]
    model, y = fitted(kind, engine == "forest"), TARGETS[kind][:n_rows]
    assert_keeps_to_the_limit_it_asks_for(model, X[:n_rows].round(1), y, engine=engine, **options)


@pytest.mark.parametrize("container", [pd.DataFrame, sparse.csr_array, np.asfortranarray])
def test_data_larger_than_the_limit_is_never_copied_whole(container):
    wide = container(np.tile(X, 10))
    model = make_pipeline(StandardScaler(with_mean=False), Ridge()).fit(wide[:500], VALUES[:500])
    assert_keeps_to_the_limit_it_asks_for(model, wide, VALUES, features=[0, 1], n_repeats=1)


@pytest.mark.parametrize("limit", [700_000, 3_000_000, 20_000_000])
def test_merging_a_wide_one_hot_group_keeps_to_the_limit(limit):
    xgboost, width = pytest.importorskip("xgboost"), 500
    one_hot, y = np.eye(width, dtype=np.float32), VALUES[:width]
    model = xgboost.XGBRegressor(n_estimators=200, max_depth=3, learning_rate=1, n_jobs=1)
    options = {"features": {"all": range(width)}, "n_repeats": 2, "seed": 0, "device": "cpu"}
    assert_keeps_to(limit, model.fit(one_hot, y), one_hot[:30], y[:30], n_jobs=1, **options)
