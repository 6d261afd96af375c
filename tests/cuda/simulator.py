"""A pytest plugin that makes Numba's simulator and the stand-in for CuPy look like one small GPU.

It needs a process of its own, with `NUMBA_ENABLE_CUDASIM=1`.
"""

import pickle
import sys
import threading
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from tests.cuda import cupy_double

LANES, TEAMS = 4, 2
"""The simulator has a Python thread for each lane."""


def pytest_addoption(parser):
    parser.addoption("--launches", type=Path, help="gets the argument types of each kernel")


def complete_the_simulator():
    """It lacks external streams, options that shape machine code, and NumPy's scalar types."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        from numba import cuda
        from numba.cuda.simulator.kernel import BlockThread
        from numba.cuda.simulator.kernelapi import FakeCUDAShared

    jit, array = cuda.jit, FakeCUDAShared.array
    FakeCUDAShared.array = lambda self, shape, dtype: array(self, shape, np.dtype(dtype))
    cuda.jit = lambda *function, device=False, **options: jit(*function, device=device)
    cuda.external_stream = lambda pointer: cuda.stream()

    def is_alive(lane):
        # The simulator polls its lanes in a tight loop, which keeps the GIL from them.
        lane.join(1e-4)
        return threading.Thread.is_alive(lane)

    BlockThread.is_alive = is_alive


@pytest.fixture(autouse=True, scope="session")
def simulated_gpu(pytestconfig):
    from gpu_pfi.backend import device_choice
    from gpu_pfi.backend.devices import Gpu
    from tests.cuda import kernels

    complete_the_simulator()
    from gpu_pfi_kernels import cuda

    launches, launch, one_at_a_time = defaultdict(set), cuda.launch, threading.Lock()

    def launch_on_memory(kernel, *parameters):
        parameters = cupy_double.unwrap(parameters)  # which refuses host arrays
        (arguments,) = (each for each in parameters if isinstance(each, tuple))
        with one_at_a_time:
            launches[kernels.name_of(kernel)].add(kernels.describe(arguments))
            launch(kernel, *parameters)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy_double)
        patch.setattr(device_choice, "count_gpus", lambda: 1)
        patch.setattr(cuda, "launch", launch_on_memory)
        patch.setattr(cuda, "MIN_BLOCKS", TEAMS)
        patch.setattr(Gpu, "MAX_TEAMS", TEAMS)
        for kernel in kernels.every_kernel().values():
            patch.setattr(kernel, "lanes", LANES)
        yield
    if path := pytestconfig.getoption("launches"):
        path.write_bytes(pickle.dumps(dict(launches)))
