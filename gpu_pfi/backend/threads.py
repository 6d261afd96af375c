"""Running tasks side by side."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from gpu_pfi.backend.devices import Device

Task = TypeVar("Task")
Answer = TypeVar("Answer")


def in_order(
    work: Callable[[Task], Answer], tasks: Iterable[Task], device: Device, n_threads: int
) -> Iterator[Answer]:
    """`map` on threads, or on the caller's own with `n_threads=0`.

    Answers come in the order of the tasks, so that sums repeat. Few tasks are started ahead, and
    none is waited for after Ctrl-C.
    """
    if not n_threads:
        yield from map(work, tasks)
        return

    allocator = device.allocator()

    def complete(task: Task) -> Answer:
        with device.own_stream(allocator):
            return work(task)

    # scikit-learn keeps its settings for each thread, and some change what a pipeline returns.
    sklearn = sys.modules.get("sklearn")
    settings = partial(sklearn.set_config, **sklearn.get_config()) if sklearn else None
    pool = ThreadPoolExecutor(n_threads, "gpu_pfi", settings)
    started: deque[Future[Answer]] = deque()
    try:
        for task in tasks:
            device.wait()  # what this thread has queued may be the task's input
            started.append(pool.submit(complete, task))
            if len(started) > 2 * n_threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt), cancel_futures=True)


def do_all(
    work: Callable[[Task], object], tasks: Sequence[Task], device: Device, n_jobs: int
) -> None:
    deque(in_order(work, tasks, device, n_jobs if min(n_jobs, len(tasks)) > 1 else 0), maxlen=0)


def blocks(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


class _BlasLimit:
    """Threads that each start BLAS threads of their own get in each other's way. The setting is
    the whole process's, so the last of several runs to end restores it."""

    def __init__(self) -> None:
        self._lock, self._runs, self._limit = threading.Lock(), 0, ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._runs:
                self._limit.enter_context(_thread_pools("blas").limit(limits=1))
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    self._limit.close()


ONE_BLAS_THREAD = _BlasLimit()


def one_openmp_thread() -> Any:
    """A context. Unlike that of BLAS, this setting is the calling thread's own."""
    return _thread_pools("openmp").limit(limits=1)


@cache
def _thread_pools(api: str) -> Any:
    """Of one kind only, as a limit restores all that it knows, over other threads' limits."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api=api)
