"""An `Evaluator` in a loop: the data is prepared once, and nothing builds up."""

import gc
import pickle
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numba.core import event
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import Ridge

import gpu_pfi
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.data import as_table
from gpu_pfi.data.targets import Targets
from gpu_pfi.shuffles.donors import Shuffles

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1000, 4))
Y = X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(size=1000)


@pytest.fixture(params=["linear", "forest", "stacked"])
def engine(request):
    return request.param


def model_at(step, engine):
    """Later steps give other weights, or more and deeper trees."""
    if engine != "forest":
        return Ridge(100.0 * step).fit(X, Y)
    return GradientBoostingRegressor(n_estimators=2 * step, max_depth=step + 2).fit(X, Y)


def test_a_changed_model_is_read_again(engine, device):
    options = {"engine": engine, "device": device, "n_samples": 500, "confidence": 0.9}
    evaluator, model = gpu_pfi.Evaluator(X, Y, **options), model_at(1, engine)
    before = evaluator(model)
    after = evaluator(model.fit(X, Y + 3 * X[:, 3]))
    expected = gpu_pfi.permutation_importance(model, X, Y, seed=before.seed, **options)
    assert after.baseline != before.baseline
    np.testing.assert_array_equal(after.scores, expected.scores)
    np.testing.assert_allclose(after.interval, expected.interval)


@pytest.mark.parametrize(
    ("engine", "threads"), [("linear", 0), ("forest", 0), ("stacked", 0), ("stacked", 1)]
)
def test_200_calls_leave_memory_flat(engine, threads, device, monkeypatch):
    monkeypatch.setattr("gpu_pfi.engines.stacked.engine.WORTH_THREADS", 0 if threads else np.inf)
    evaluator = gpu_pfi.Evaluator(X, Y, engine=engine, device=device, n_repeats=2, n_jobs=1)
    models = [model_at(step, engine) for step in (1, 2)]

    not_snapshots = [tracemalloc.Filter(False, tracemalloc.__file__)]

    def held_after(calls):
        for call in range(calls):
            evaluator(models[call % 2])
        gc.collect()
        # Python's cache of attributes keeps names that compiled code has looked up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        pool = Gpu(0).xp.get_default_memory_pool().used_bytes() if device == "cuda" else 0
        return tracemalloc.take_snapshot().filter_traces(not_snapshots), pool

    for model in models:
        evaluator(model)
    tracemalloc.start()
    try:
        (early, early_pool), (late, late_pool) = held_after(20), held_after(180)
    finally:
        tracemalloc.stop()
    lines = late.compare_to(early, "lineno")
    growth = sum(line.size_diff for line in lines) + late_pool - early_pool
    assert growth < 180 * 400, lines[:5]  # less than one small array a call


def test_a_model_is_let_go_at_once(engine, device):
    evaluator, model = gpu_pfi.Evaluator(X, Y, engine=engine, device=device), model_at(1, engine)
    evaluator(model_at(1, engine))
    gone = weakref.ref(model)
    gc.disable()  # a cycle would keep a GPU's memory from training until the collector came by
    try:
        evaluator(model)
        del model
        assert gone() is None
    finally:
        gc.enable()


def test_a_changed_model_compiles_nothing(engine, device):
    evaluator = gpu_pfi.Evaluator(X, Y, engine=engine, device=device)
    evaluator(model_at(1, engine))
    # The lock is taken to load a function from the disk cache too.
    with event.install_recorder("numba:compiler_lock") as compiled:
        for step in 2, 4, 9:
            assert evaluator(model_at(step, engine)).engine == engine
    assert not compiled.buffer


def test_data_targets_and_shuffles_are_prepared_once(engine, device, monkeypatch):
    made = []

    def spy(kind, name, counts=lambda self: True):
        method = getattr(kind, name)

        def counted(self, *arguments):
            made.extend([name] * counts(self))
            return method(self, *arguments)

        monkeypatch.setattr(kind, name, counted)

    spy(type(as_table(X)), "on_gpu", lambda table: table.n_rows == len(X))
    spy(Shuffles, "table", lambda shuffles: shuffles.n_rows == len(X))
    spy(Targets, "__init__")
    evaluator = gpu_pfi.Evaluator(X, Y, engine=engine, device=device)
    for step in 1, 2, 3:
        evaluator(model_at(step, engine))
    uploads = device == "cuda" and engine != "stacked"  # scikit-learn predicts on the host
    assert sorted(made) == ["__init__", *["on_gpu"] * uploads, "table"]


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
def test_a_pickled_one_has_the_same_rows_and_shuffles(container, engine, device):
    options = {"metric": ["mse", "r2"], "n_samples": 500, "sample_weight": np.abs(Y)}
    features = (column for column in (0, 2))
    evaluator = gpu_pfi.Evaluator(
        container(X), Y, engine=engine, device=device, features=features, **options
    )
    model = model_at(1, engine)
    expected = evaluator(model)["r2"]
    found = pickle.loads(pickle.dumps(evaluator))(model)["r2"]
    assert (found.features, found.seed) == ([0, 2], expected.seed)
    np.testing.assert_array_equal(found.rows, expected.rows)
    np.testing.assert_array_equal(found.scores, expected.scores)


def test_threads_may_share_it(engine, device):
    options = {"engine": engine, "device": device, "seed": 0}
    models = [model_at(step, engine) for step in (1, 2, 3)] * 2
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(gpu_pfi.Evaluator(X, Y, **options), models))
    for model, result in zip(models, results, strict=True):
        expected = gpu_pfi.permutation_importance(model, X, Y, **options)
        np.testing.assert_array_equal(result.scores, expected.scores)
