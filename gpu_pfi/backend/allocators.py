"""Where CuPy gets a thread's GPU memory. The setting of the whole process is never changed."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


@contextmanager
def pooled(cupy: Any) -> Iterator[None]:
    """Use CuPy's pool in this thread if importing cuDF or cuML has left it with no pool at all."""
    if not _is_rapids_default(cupy.cuda.get_allocator()):
        yield
        return
    try:
        with cupy.cuda.using_allocator(from_pool):
            yield
    finally:
        cupy.get_default_memory_pool().free_all_blocks()  # cuDF and cuML cannot use those blocks.


def from_pool(size: int) -> Any:
    """The allocator of `pooled`, which can be told from the user's own choice of that pool."""
    return sys.modules["cupy"].get_default_memory_pool().malloc(size)


def unpooled(cupy: Any) -> AbstractContextManager[object]:
    """Undo `pooled` for a large array that outlives it, whose memory would stay in the pool."""
    if cupy.cuda.get_allocator() is not from_pool:
        return nullcontext()
    return using(cupy, sys.modules["rmm.allocators.cupy"].rmm_cupy_allocator)


def using(cupy: Any, allocator: Any) -> AbstractContextManager[object]:
    """The context in which this thread has another's allocator."""
    # CuPy refuses `set_allocator`, which importing cuDF calls, inside `using_allocator`.
    is_same = allocator == cupy.cuda.get_allocator()
    return nullcontext() if is_same else cupy.cuda.using_allocator(allocator)


def _is_rapids_default(allocator: Any) -> bool:
    """Whether each array costs a `cudaMalloc` and a `cudaFree`, which waits for the whole GPU.

    Any other allocator, or any other resource of RMM, is the user's choice.
    """
    rmm_cupy = sys.modules.get("rmm.allocators.cupy")
    if rmm_cupy is None or allocator is not rmm_cupy.rmm_cupy_allocator:
        return False
    resources = sys.modules["rmm"].mr
    return type(resources.get_current_device_resource()) is resources.CudaMemoryResource
