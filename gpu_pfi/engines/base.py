"""What an engine is, to the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_host
from gpu_pfi.backend.devices import Device, Workspace
from gpu_pfi.data import Table
from gpu_pfi.models import Model, Output
from gpu_pfi.shuffles.donors import Distinct, Donors, Variants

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
    """How many threads it may use."""

    n_processes: int = 1
    batch_size: int | None = None

    owed: int = 0
    """How much of `memory` is beyond the limit. It is lent for building the engine, after which
    an error can say what the whole job needs."""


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

    resident_bytes = 0
    """The bytes that it keeps for the whole run."""

    good_rows = 1
    """Below this many rows, a tile had better lose variants."""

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

    def pass_nanoseconds(self) -> float:
        """Roughly what each pass over the rows costs a row, however few its variants."""
        return 0.0

    @abstractmethod
    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        """Prepare for these variants. Threads share the function that this returns."""

    @property
    def whole_rows(self) -> bool:
        """Whether a tile must hold all rows."""
        return False

    @property
    def repeats_rows(self) -> bool:
        """Whether all rows may be given one donor's value, which no real shuffle does."""
        return True

    def choose_batching(self, n_rows: int) -> None:  # noqa: B027
        """Settle those two, by any trials that the model needs on the table's first `n_rows`."""

    def allow_blocks(self, n_rows: int, size: int) -> bool:
        """For rows that do not fit at once: stop needing `whole_rows`, if a trial allows that."""
        return True

    def halve(self, batch: int) -> None:
        """Go on with half of this batch, and let go of the buffers for the whole."""
        self.batch, self.workspace = batch // 2, Workspace(self.device)

    def running(self, n_threads: int) -> AbstractContextManager[object]:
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


def with_scores(outputs: frozenset[Output], model: Model) -> frozenset[Output]:
    """For a check: labels show few errors, so a model's scores are compared too if it has any."""
    scores: list[Output] = [each for each in ("probability", "decision") if each in model.outputs]
    return outputs | set(scores[:1]) if outputs == {"label"} else outputs
