"""Compiles and launches kernels on CUDA. Only this module imports numba-cuda.

A kernel's body is wrapped in a function that builds its `Team` from the block and thread indices.
"""

import importlib
import warnings
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import config

from gpu_pfi_kernels.kernel import Array, Kernel, Team, cached_jit, wide

# Numba warns about smaller grids; the surplus blocks return at once.
MIN_BLOCKS = 128

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from numba import cuda  # it uses a form of timedelta that NumPy 2.5 deprecates

if not hasattr(np, "row_stack") and not config.ENABLE_CUDASIM:
    # numba-cuda registers this name, which NumPy 2.5 removed, when it first compiles.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]


def _add(array: Array, position: Any, value: Any) -> None:
    if value != 0:  # The test is cheaper than an atomic addition.
        cuda.atomic.add(array, position, value)


def _wait() -> None:
    cuda.syncthreads()


def _prefetch(row: Array) -> None:
    """A GPU needs no prefetch, since other warps run while one waits for memory."""


_add_atomically = cuda.jit(device=True, forceinline=True)(_add)
_wait_for_block = cuda.jit(device=True, forceinline=True)(_wait)
_ignore_hint = cuda.jit(device=True, forceinline=True)(_prefetch)


@cache
def compiled(kernel: Kernel) -> Any:
    body = kernel.body

    def run(teams: int, arguments: tuple[Any, ...]) -> None:
        number, lane = wide(cuda.blockIdx.x), wide(cuda.threadIdx.x)
        shared = cuda.shared.array(0, np.int32)
        if number < teams:
            lanes = wide(cuda.blockDim.x)
            team = Team(
                number, teams, lane, lanes, shared, _add_atomically, _wait_for_block, _ignore_hint
            )
            body(team, *arguments)

    return cached_jit(cuda.jit, run, f"{body.__name__}_cuda")


@lru_cache
def _stream(gpu: int, handle: int) -> Any:
    """Streams are kept, since Numba sets up a launch anew for each new stream object."""
    return cuda.external_stream(handle)


def launch(
    kernel: Kernel,
    teams: int,
    lanes: int,
    shared: int,
    arguments: tuple[Any, ...],
    gpu: int,
    stream: int,
) -> None:
    """Queue a kernel on a stream of a GPU, with `shared` int32 for each team. It does not wait."""
    with cuda.gpus[gpu]:
        shape = max(teams, MIN_BLOCKS), lanes, _stream(gpu, stream), 4 * shared
        compiled(kernel)[shape](teams, arguments)
