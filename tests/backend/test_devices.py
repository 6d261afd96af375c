"""Streams, memory pools and second cards, which only real GPUs have."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import gpu_pfi
from gpu_pfi.backend.devices import Gpu

X = np.random.default_rng(0).normal(size=(300, 4))
Y = 2 * X[:, 0] + X[:, 1] * X[:, 2]
OPTIONS = {"metric": "mse", "n_repeats": 2, "seed": 0}
MODELS = {
    "linear": lambda: Ridge().fit(X, Y),
    "host only": lambda: KNeighborsRegressor(metric="cosine").fit(X, Y),
    "function": lambda: lambda X: X[:, 0] + X[:, 1] * X[:, 2],
}


def assert_as_on_the_host(model, data, y, device):
    expected = gpu_pfi.permutation_importance(model, X, Y, device="cpu", **OPTIONS)
    found = gpu_pfi.permutation_importance(model, data, y, device=device, **OPTIONS)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-6)


SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@pytest.mark.parametrize("name", MODELS)
def test_the_users_stream_is_waited_for_and_stays_current(cupy, name):
    model, ready, data = MODELS[name](), cupy.asarray(X), cupy.zeros(X.shape)
    # Compiling and allocating would wait for the stream too, so a first call does those.
    assert_as_on_the_host(model, ready, Y, "auto")
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(10**9),))  # About half a second.
        cupy.copyto(data, ready)
        assert not stream.done
        assert_as_on_the_host(model, data, Y, "auto")
        assert cupy.cuda.get_current_stream().ptr == stream.ptr


@pytest.mark.parametrize("asked", ["auto", "cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize("name", MODELS)
def test_data_on_a_second_gpu_serves_any_device(cupy, name, asked):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        data = cupy.asarray(X), cupy.asarray(Y)
    assert_as_on_the_host(MODELS[name](), *data, asked)
    assert cupy.cuda.Device().id == 0


def test_free_memory_keeps_to_the_limit_of_the_pool(cupy):
    pool = cupy.get_default_memory_pool()
    before = pool.get_limit()
    pool.set_limit(pool.used_bytes() + (1 << 26))
    try:
        assert 0 < Gpu(0).free_memory() <= pool.get_limit() - pool.used_bytes()
    finally:
        pool.set_limit(before)
