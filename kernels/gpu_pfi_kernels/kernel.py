"""How one function becomes both a compiled CPU loop and a CUDA kernel.

A kernel's body takes a `Team`, then arrays and numbers. It shares its items among the teams with
`range(team.number, n_items, team.size)`, and an item's work among a team's lanes with
`range(team.lane, size, team.lanes)`. On CUDA a team is a block and a lane is a thread. On the CPU
there is one team of one lane, so the lane loop is a plain loop that the compiler vectorises; it
runs without the GIL, and callers run several at once.
"""

import hashlib
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

from gpu_pfi_kernels.disk_cache import make_safe
from gpu_pfi_kernels.inlining import HELPER_OPTIONS, KernelCompiler
from gpu_pfi_kernels.simd import prefetch

Array: TypeAlias = Any
Integer: TypeAlias = Any
"""Compiled, Python's and NumPy's integers are one and the same."""

wide: Callable[[Any], Integer] = np.int64
"""Casts to int64, so that all branches give a variable the same type."""

Function = TypeVar("Function", bound=Callable[..., Any])


class Team(NamedTuple):
    """Where a lane is in the launch, and the operations that differ between the devices."""

    number: int
    size: int
    """This team's number, and how many teams there are."""

    lane: int
    lanes: int
    shared: Array
    """Fast int32 memory that the team's lanes share."""

    add: Callable[[Array, Any, Any], None]
    """`add(array, position, value)`, safe when other lanes add at the same position."""

    wait: Callable[[], None]
    """Returns once every lane of the team has called it."""

    prefetch: Callable[[Array], None]
    """Says that a contiguous row will be read soon. The CPU starts to fetch it."""


def portable(function: Function) -> Function:
    """Mark a function that compiled code may call on either device."""
    return cast(Function, register_jitable(**HELPER_OPTIONS, error_model="numpy")(function))


def optimised_alone(function: Function) -> Function:
    """As `portable`, for loops that come out faster if they are optimised before being inlined."""
    options = {name: value for name, value in HELPER_OPTIONS.items() if name != "pipeline_class"}
    return cast(Function, register_jitable(**options, error_model="numpy")(function))


@cache
def _source_stamp() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def cached_jit(jit: Callable[..., Any], function: Any, name: str, **options: Any) -> Any:
    """Compile with `jit`, keeping the machine code on disk where a folder allows it."""
    # The disk cache is named after the function and watches only that function's own file. A name
    # with a hash of all our files keeps kernels apart, and fresh when a helper changes.
    function.__name__ = function.__qualname__ = f"{name}_{_source_stamp()}"
    try:
        dispatcher = jit(cache=True, **options)(function)
    except (RuntimeError, OSError):  # no folder is writable, so compile in each process
        return jit(**options)(function)
    make_safe(dispatcher)
    return dispatcher


_cpu_jit = partial(
    numba.njit, nogil=True, _nrt=False, no_cfunc_wrapper=True, pipeline_class=KernelCompiler
)


def host_function(function: Function) -> Function:
    """Compile a function that only the CPU runs."""
    return cast(Function, cached_jit(_cpu_jit, function, function.__name__, error_model="numpy"))


@portable
def _add_alone(array: Array, position: Any, value: Any) -> None:
    array[position] += value


@portable
def _wait_for_nobody() -> None:
    pass


@portable
def _prefetch_row(row: Array) -> None:
    """Prefetch each cache line of 64 bytes. A `range` with this stride would cost a division."""
    position, stride = 0, 16 if row.itemsize == 4 else 8
    while position < len(row):
        prefetch(row, position)
        position += stride
    prefetch(row, len(row) - 1)


class Kernel:
    """A body, with the lanes that a team of it has on CUDA."""

    def __init__(self, body: Callable[..., None], lanes: int, reorder_sums: bool) -> None:
        # The disk cache's key holds the body's pickle, which is stable only if it goes by name.
        body.__qualname__ += ".body"
        self.body = portable(body)
        self.lanes = lanes
        self._reorder_sums = reorder_sums

    @cached_property
    def on_cpu(self) -> Callable[[Array, tuple[Any, ...]], None]:
        """The compiled `run(shared, arguments)`."""
        body = self.body

        def run(shared: Array, arguments: tuple[Any, ...]) -> None:
            body(Team(0, 1, 0, 1, shared, _add_alone, _wait_for_nobody, _prefetch_row), *arguments)

        # The other fast-math flags would change what NaN means.
        fastmath = {"reassoc"} if self._reorder_sums else False
        compiled = cached_jit(_cpu_jit, run, f"{body.__name__}_cpu", fastmath=fastmath)
        return cast(Callable[[Array, tuple[Any, ...]], None], compiled)


def kernel(lanes: int = 256, reorder_sums: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    """Make a `Kernel` of a body.

    `lanes` is the size of a block on CUDA. `reorder_sums` lets the CPU add floats in any fixed
    order, without which a sum cannot vectorise.
    """
    return lambda body: Kernel(body, lanes, reorder_sums)


@portable
def first_thread(team: Team) -> int:
    """This lane's number among those of all teams, for work that needs no shared memory."""
    return team.number * team.lanes + team.lane


@portable
def all_threads(team: Team) -> int:
    return team.size * team.lanes
