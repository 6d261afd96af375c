"""Clocks and memory gauges."""

import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MEMORY_NOTE = (
    "Peak memory is what Python, NumPy and Numba allocate during a separate, untimed call; "
    "it leaves out the data and a model library's own buffers."
)


def timed(call: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    value = call()
    return time.perf_counter() - start, value


def median_seconds(
    call: Callable[[], object], *, runs: int = 7, least: float = 3, patience: float = 10
) -> float:
    """The median of `runs` warm calls, or of fewer once they have taken `patience` seconds.

    Quick calls go on for `least` seconds, so that one busy moment cannot hold them all.
    """
    seconds: list[float] = []
    while (len(seconds) < runs or sum(seconds) < least) and sum(seconds) < patience:
        seconds.append(timed(call)[0])
    return statistics.median(seconds)


def in_turns(*calls: Callable[[], object]) -> list[float]:
    """Each call's median over 4 s. Taken in turns, they share any drift in the machine's speed."""
    rounds: list[list[float]] = []
    while len(rounds) < 5 or sum(map(sum, rounds)) < 4:
        rounds.append([timed(call)[0] for call in calls])
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def peak_bytes(call: Callable[[], object]) -> int:
    # The resident size would miss whatever the allocator kept from an earlier call.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
