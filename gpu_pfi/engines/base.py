"""What an engine is, to the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.arrays import Array, HostArray, namespace, to_host
from gpu_pfi.data import Table
from gpu_pfi.devices import Device, Workspace
from gpu_pfi.donors import Distinct, Donors, Variants
from gpu_pfi.models import Output

Predictions: TypeAlias = dict[Output, Array]
"""Arrays of shape (variants, outputs, rows) on the device, valid until the thread's next tile."""

Predict: TypeAlias = Callable[[slice, Array], Predictions]
"""From some rows, and their donors as a `Draw` gives them."""


@dataclass(frozen=True)
class Job:
    """What an engine is asked for, apart from the model."""

    table: Table
    groups: Sequence[HostArray]
    """Each feature's columns in the table."""

    names: Sequence[Any]
    """Each feature's name, for errors."""

    outputs: frozenset[Output]
    width: int
    """The most values that the model predicts for a row."""

    device: Device
    memory: int
    n_jobs: int

    owed: int = 0
    """How much of `memory` is beyond the limit. It is lent for building the engine, after which
    an error can say what the whole job needs."""

    kernels_used: set[str] = field(default_factory=set)
    """By earlier jobs on the same data. An engine adds its own."""


class Tile(NamedTuple):
    """How many variants and rows are predicted at once."""

    variants: int
    rows: int


class Engine(ABC):
    name: str

    used: HostArray
    """The features that can change a prediction. The others are never run."""

    batch: int
    """How many (variant, row) pairs to work on at once."""

    held = 0
    """The bytes that it keeps for the whole run."""

    good_rows = 1
    """Below this many rows, a tile had better lose variants."""

    whole_rows = False
    """Whether a tile must hold all rows."""

    baseline_alone = False
    """Whether the baseline gets its own tiles, which show bad input before any heavy work."""

    most_pairs: int
    """The most (row, donor) pairs that "exact" may take for features with many distinct values."""

    def __init__(self, job: Job) -> None:
        self.job, self.device = job, job.device
        self.workspace = Workspace(job.device)
        self.row_bytes = 8 * job.width
        """The most that one output for one row takes."""

    @abstractmethod
    def best_tile(self, n_variants: int, donors: Donors) -> Tile: ...

    @abstractmethod
    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        """The working memory of one thread."""

    @abstractmethod
    def threads(self, n_predictions: int) -> int:
        """How many threads should share so many (variant, row) pairs; 0 is the caller's own."""

    @abstractmethod
    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        """Prepare for these variants. Threads share the function that this returns."""

    def try_all_rows(self) -> None:  # noqa: B027
        """Make sure of `whole_rows`, which a sample of the rows has settled so far."""

    def halve(self, batch: int) -> None:
        """Go on with half of this batch, and let go of the buffers for the whole."""
        self.batch, self.workspace = batch // 2, Workspace(self.device)

    def running(self) -> AbstractContextManager[object]:
        """Held around all tiles."""
        return nullcontext()

    def raise_faults(self) -> None:  # noqa: B027
        """Raise for faults that tiles only noted, so as not to wait for a GPU."""

    def distinct(self, feature: int) -> Distinct:
        table, columns = self.job.table, self.job.groups[feature]
        return distinct_codes(lambda: table.codes(columns, slice(0, table.n_rows)))

    def few_values(self, feature: int) -> bool:
        """Whether the model itself bounds the feature's distinct values, however many the rows."""
        return False


def distinct_codes(make_codes: Callable[[], Array]) -> Distinct:
    """From codes that run from 0 with no gaps. They are made again if needed, not kept."""
    codes = make_codes()
    _, rows, counts = namespace(codes).unique(codes, return_index=True, return_counts=True)
    return Distinct(to_host(rows), to_host(counts), make_codes)


def spread(n_rows: int, count: int) -> HostArray:
    """At most `count` rows, evenly spaced from the first to the last."""
    return np.linspace(0, n_rows - 1, min(count, n_rows)).astype(np.int64)


def agree(first: Array, second: Array, precision: Any = None) -> bool:
    """Whether two predictions of the same rows differ by no more than a model's rounding."""
    if first.shape != second.shape or first.dtype.kind != "f":
        return bool(namespace(first).array_equal(first, second))
    epsilon = max(np.finfo(kind).eps for kind in (first.dtype, second.dtype, precision or float))
    with np.errstate(invalid="ignore"):
        errors = abs(first - second)
        return bool((errors <= epsilon**0.55 * _reach(first) + 256 * epsilon * abs(first)).all())


def _reach(values: Array) -> Any:
    """How large the terms behind each value may be: rounding grows with the terms of a sum, which
    may be far larger than its result. A few huge values must not excuse errors in the rest."""
    xp, lowest, highest = namespace(values), float(values.min()), float(values.max())
    if lowest >= 0 and highest <= 1:  # probabilities may all be tiny
        return highest - lowest
    away = abs(values - xp.sort(values, axis=None)[values.size // 2])
    apart = xp.sort(away[away != 0])
    usual = apart[len(apart) // 2] if len(apart) else 0
    return xp.minimum(xp.maximum(away, 100 * float(usual)), highest - lowest)
