"""What happens around a run: memory, Ctrl-C, threads, processes, progress and absent GPUs."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import SVR

import gpu_pfi
from gpu_pfi.backend import device_choice
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.engines.stacked import engine as stacked
from tests.support.reference import assert_matches, loop, score

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 3))
Y = X[:, 0] * X[:, 1] + 2 * X[:, 2] + RANDOM.normal(size=400)
RUN = {"metric": "mse", "n_repeats": 3, "seed": 0}


def formula(X):
    return X[:, 0] * X[:, 1] + 2 * X[:, 2]


def assert_right(result, X=X):
    assert_matches(result, loop(lambda X: score("mse", Y, formula(X)), X), 1e-12)


@pytest.mark.parametrize("few_values", [False, True])
@pytest.mark.parametrize(("most", "batch_size"), [(500, 4000), (150, None), (20, None)])
@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory.")])
def test_the_batch_is_halved_until_the_model_has_memory_for_it(
    error, most, batch_size, few_values, device
):
    given, refused = (4 * X).round() if few_values else X, []

    def model(X):
        if len(X) > most:
            refused.append(len(X))
            raise error
        return formula(X)

    options = RUN | {"device": device, "batch_size": batch_size}
    assert_right(gpu_pfi.permutation_importance(model, given, Y, **options), given)
    assert refused


@pytest.mark.parametrize("error", [MemoryError, KeyError])
def test_an_error_that_no_batch_avoids_reaches_the_caller(error):
    def model(X):
        raise error("from the model")

    with pytest.raises(error, match="from the model"):
        gpu_pfi.permutation_importance(model, X, Y, **RUN)


@pytest.mark.parametrize("metric", ["mse", lambda model, X, y: model(X).mean()])
@pytest.mark.parametrize("at_call", [1, 8])
def test_ctrl_c_ends_the_run_at_once(at_call, metric):
    calls = []

    def model(X):
        calls.append(len(X))
        if len(calls) == at_call:
            signal.raise_signal(signal.SIGINT)
        return formula(X)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gpu_pfi.permutation_importance(model, X, Y, metric=metric, n_repeats=200, n_jobs=1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(calls) == at_call


def test_ctrl_c_does_not_wait_for_a_worker_thread(monkeypatch):
    model, released, finished = SVR(kernel="sigmoid").fit(X, Y), threading.Event(), []
    first, own = threading.Lock(), SVR._dense_predict

    def stuck(self, X):
        if threading.current_thread() is not threading.main_thread():
            if first.acquire(blocking=False):
                time.sleep(0.1)  # until the caller waits for the answer
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            finished.append(released.wait(20))
        return own(self, X)

    monkeypatch.setattr(SVR, "_dense_predict", stuck)
    monkeypatch.setattr(stacked, "WORTH_THREADS", 0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gpu_pfi.permutation_importance(model, X, Y, n_jobs=2, **RUN)
        assert not finished
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)


def test_calls_from_several_threads_equal_calls_in_turn(device):
    forest = RandomForestRegressor(5, max_depth=4, random_state=0)
    models = [formula, *(model.fit(X, Y) for model in (Ridge(), SVR(), forest))] * 3
    shared = gpu_pfi.Evaluator(X, Y, device=device, **RUN)

    def alone(model):
        return gpu_pfi.permutation_importance(model, X, Y, device=device, **RUN)

    with ThreadPoolExecutor(6) as pool:
        found = [pool.map(call, models) for call in (shared, alone)]
    expected = [alone(model) for model in models[:4]] * 3
    for results in found:
        for result, one in zip(results, expected, strict=True):
            np.testing.assert_allclose(result.scores, one.scores, rtol=1e-12)


def test_global_random_state_is_left_alone():
    before = np.random.get_bit_generator().state
    gpu_pfi.permutation_importance(formula, X, Y, metric="mse", n_samples=100)
    np.testing.assert_equal(np.random.get_bit_generator().state, before)


@pytest.mark.parametrize("metric", ["mse", lambda model, X, y: score("mse", y, model(X))])
def test_progress_shows_the_time_left_only_when_asked_or_watched(metric, capsys):
    for progress in (False, "auto", True):
        options = RUN | {"metric": metric, "progress": progress}
        assert_right(gpu_pfi.permutation_importance(formula, X, Y, **options))
        printed = capsys.readouterr()
        assert not printed.out
        assert "left" in printed.err if progress is True else not printed.err


def test_asking_for_an_absent_gpu_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(device_choice, "count_gpus", lambda: 0)
    monkeypatch.setattr(device_choice, "_proven", set())
    with pytest.raises(RuntimeError, match=r"device='cuda' cannot be used.*pip install"):
        gpu_pfi.permutation_importance(formula, X, Y, device="cuda", **RUN)


def test_an_unusable_gpu_warns_once_and_the_cpu_serves(monkeypatch, request):
    def broken(gpu):
        raise ImportError("No module named 'cupy'")

    monkeypatch.setattr(device_choice, "count_gpus", lambda: 1)
    monkeypatch.setattr(device_choice, "_current_gpu", lambda: 0)
    monkeypatch.setattr(device_choice, "_proven", set())
    monkeypatch.setattr(device_choice, "SMALLEST_GPU_JOB", 0)
    monkeypatch.setattr(device_choice, "WORTH_STARTING_CUDA", 0)
    monkeypatch.setattr(Gpu, "active", broken)
    device_choice._gpu_or_warning.cache_clear()
    request.addfinalizer(device_choice._gpu_or_warning.cache_clear)
    model = Ridge().fit(X, Y)
    with pytest.warns(gpu_pfi.FallbackWarning, match=r"No module named.*pip install") as caught:
        results = [gpu_pfi.permutation_importance(model, X, Y, **RUN) for _ in range(2)]
    assert len(caught) == 1
    assert [result.device for result in results] == ["cpu", "cpu"]
