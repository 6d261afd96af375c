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
    pool = cupy.get_default_memory_pool()
    try:
        with cupy.cuda.using_allocator(pool.malloc):
            yield
    finally:
        pool.free_all_blocks()  # cuDF and cuML cannot use what the pool holds.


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
