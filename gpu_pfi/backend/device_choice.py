"""Which device a call runs on."""

import ctypes
import sys
from functools import cache

import numpy as np

from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.errors import warn_of_fallback
from gpu_pfi_kernels.permutations import shuffle

INSTALL = (
    'Install CuPy and numba-cuda by running pip install ".[cuda13]" in a clone of gpu_pfi '
    '(".[cuda12]" for a CUDA 12 driver)'
)

SMALLEST_GPU_JOB = 500_000
WORTH_STARTING_CUDA = 50_000_000
"""In rows x features x repeats. Below the first, host data is done sooner where it is. Below the
second, that still holds in a process that has yet to load CuPy."""


def choose_device(asked: str, resident: int | None, able: bool, size: int) -> Device:
    """`resident` is the GPU that the data or the model is on, and `able` whether the model can be
    served on a GPU at all."""
    if asked == "cpu":
        return Device()
    if asked != "auto":
        named = asked.partition(":")[2]
        gpu = Gpu(int(named) if named else _current_gpu() if resident is None else resident)
        if fault := _fault(gpu):
            raise RuntimeError(f'device={asked!r} cannot be used: {fault} Or pass device="cpu".')
        return gpu
    least = SMALLEST_GPU_JOB if "cupy" in sys.modules else WORTH_STARTING_CUDA
    if not able or (resident is None and (size < least or not count_gpus())):
        return Device()
    return _gpu_or_warning(_current_gpu() if resident is None else resident)


@cache
def count_gpus() -> int:
    """Asks the driver itself, so that a GPU is noticed even where CuPy is not installed."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def _current_gpu() -> int:
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.Device().id) if cupy and cupy.cuda.is_available() else 0


@cache
def _gpu_or_warning(index: int) -> Device:
    if fault := _fault(Gpu(index)):
        message = f"A GPU is present but cannot be used, so the CPU is: {fault}"
        warn_of_fallback(message)
        return Device()
    return Gpu(index)


_proven: set[Gpu] = set()


def _fault(gpu: Gpu) -> str | None:
    """Why a GPU cannot be used. Only a real launch shows that its compilers work."""
    if gpu in _proven:
        return None
    if gpu.index >= count_gpus():
        return f"the NVIDIA driver shows {count_gpus()} GPUs. With a GPU: {INSTALL}."
    try:
        with gpu.active():
            donors = gpu.xp.zeros((1, 2), np.int64)
            gpu.run(shuffle, 1, gpu.xp.zeros(1, np.uint64), donors)
            donors.sum().get()
    except Exception as error:
        return f"{type(error).__name__}: {error}. {INSTALL}."
    _proven.add(gpu)
    return None
