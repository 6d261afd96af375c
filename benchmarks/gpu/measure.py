"""Clocks and memory gauges for work that runs on the GPU."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import cupy

from benchmarks import measure

T = TypeVar("T")


def timed(call: Callable[[], T]) -> tuple[float, T]:
    cupy.cuda.runtime.deviceSynchronize()
    return measure.timed(lambda: _finish(call))


def median_seconds(call: Callable[[], object]) -> float:
    """The median of five warm calls, or of fewer once they have taken a second."""
    cupy.cuda.runtime.deviceSynchronize()
    return measure.median_seconds(lambda: _finish(call), runs=5, least=0, patience=1)


def with_peak_bytes(call: Callable[[], T]) -> tuple[int, T]:
    """The peaks of what CuPy and torch allocate during a call, added, and the call's value."""
    torch = sys.modules.get("torch")
    if torch:
        torch.cuda.reset_peak_memory_stats()
        torch_before = torch.cuda.memory_allocated()
    gauge = _Gauge()
    with gauge:
        value = call()
    torch_peak = torch.cuda.max_memory_allocated() - torch_before if torch else 0
    return gauge.peak + torch_peak, value


class _Gauge(cupy.cuda.MemoryHook):  # type: ignore[misc]
    name = "peak"

    def __init__(self) -> None:
        self.peak = 0
        self._live: dict[int, int] = {}

    def malloc_postprocess(self, **block: Any) -> None:
        self._live[block["mem_ptr"]] = block["mem_size"]
        self.peak = max(self.peak, sum(self._live.values()))

    def free_postprocess(self, **block: Any) -> None:
        self._live.pop(block["mem_ptr"], None)


def _finish(call: Callable[[], T]) -> T:
    value = call()
    cupy.cuda.runtime.deviceSynchronize()
    return value
