"""One call's tasks on a cluster."""

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

from distributed import Client, Future, WorkerPlugin

AHEAD = 2
"""Steps under way for each worker, so that the rows of one travel while another is computed."""


class Tasks(ExitStack):
    """Leaves nothing on the cluster when its `with` block ends."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self.client, self.name = client, f"gpu-pfi-{uuid.uuid4().hex}"
        self._futures: WeakSet[Future] = WeakSet()
        self.callback(self._release)

    def submit(
        self, function: Callable[..., Any], *arguments: Any, on: str | None = None, rank: int = 0
    ) -> Future:
        """`on` is only a preference, as that worker may die. A higher `rank` runs first."""
        place = {"workers": [on], "allow_other_workers": True} if on else {}
        future = self.client.submit(function, *arguments, pure=False, priority=rank, **place)
        self._futures.add(future)
        return future

    def compute(self, delayed: list[Any]) -> list[Future]:
        futures: list[Future] = self.client.compute(delayed)
        self._futures.update(futures)
        return futures

    def each(self, function: Callable[..., Any], items: Iterable[Future]) -> list[Any]:
        return list(self.client.gather([self.submit(function, item) for item in items]))

    def workers(self) -> list[str]:
        self.client.wait_for_workers(1)
        return sorted(self.client.nthreads())

    def in_order(self, steps: Iterable[Future]) -> Iterator[Any]:
        """Results of futures that are made on demand, which bounds the memory that they hold."""
        started: deque[Future] = deque()
        most = AHEAD * len(self.workers())
        for step in steps:
            started.append(step)
            if len(started) >= most:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

    def install(self, plugin: WorkerPlugin) -> None:
        """Unlike scattered data, a plugin is never dropped, and reaches workers that restart."""
        self.client.register_plugin(plugin, name=self.name)
        self.callback(self.client.unregister_worker_plugin, self.name)
        self.callback(self._release)  # first, as tasks need the plugin

    def _release(self) -> None:
        # `Client.cancel` drops the client's connection if it meets a task that has no future left.
        for future in list(self._futures):
            future.release()
