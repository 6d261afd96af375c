"""What an engine is, to the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_host
from gpu_pfi.backend.devices import Device, Workspace
from gpu_pfi.backend.memory import Budget
from gpu_pfi.data import Table
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import Loss, Targets
from gpu_pfi.errors import Unsupported, is_out_of_memory
from gpu_pfi.models import Model, Output
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.recognition import may_use_gpu
from gpu_pfi.shuffles.donors import Distinct, Donors, Variants

Predictions: TypeAlias = dict[Output, Array]
"""Arrays of shape (variants, outputs, rows) on the device, valid until the thread's next tile."""

Predict: TypeAlias = Callable[[slice, Array], Predictions]
"""From some rows, and their donors as a `Draw` gives them."""


class WrapperRefusal(Unsupported):
    """Why a wrapper or a part of it is slow. It says more than that no reader knows the wrapper."""


@contextmanager
def unless_memory_runs_out() -> Iterator[None]:
    """Around a step that only makes the run faster. Others may have taken the budget's memory."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


@dataclass
class Job:
    """What an engine is asked for, apart from the model."""

    data: Dataset

    table: Table
    """The data's table, on the device or the host: wherever the engine is to read it."""

    outputs: frozenset[Output]

    width: int
    """The most values that the model predicts for a row."""

    device: Device
    budget: Budget

    engine: str
    """The name of the engine to build, or "auto". Names joined with "+" are a wrapper's."""

    n_processes: int

    rounding: Any = None
    """An `Engine.rounding` to copy. Workers must agree on it, or equal rows would not tie."""

    original: "Job | None" = None
    """For a part of a model, the job of the whole. It has the user's own columns."""

    compares_rows: bool = True
    """Whether a metric may rank the rows, so that rows which the model ties must stay tied."""

    def __post_init__(self) -> None:
        options = self.data.options
        self.groups, self.names, self.n_jobs = self.data.groups, self.data.names, options.n_threads
        self.batch_size: int | None = options.batch_size and int(options.batch_size)
        self.offset, self.unseen = self.data.row_data.offset, self.data.row_data.unseen
        """What each row brings to the model beside X. A part's table may have further rows, which
        only give values; positions among those wrap around."""

    def on_device(self) -> "Job":
        """The job with its table on its device, if there is room for it."""
        with unless_memory_runs_out():
            return replace(self, table=self.data.table_on(self.device, self.budget))
        return replace(self, table=self.data.table)

    def for_model(self, model: Model) -> "Job":
        """The job with its table where the model's own code can read it."""
        table = self.data.table_on_host() if model.gpu == "never" else self.table
        # Each process would open a CUDA context, and hold its own copy of the model there.
        on_host = table.gpu_index is model.gpu_index is model.ready_on is None
        may_copy = self.n_processes > 1 and on_host and not may_use_gpu(model.original)
        return replace(self, table=table, n_processes=self.n_processes if may_copy else 1)

    def codes(self, feature: int, n_rows: int) -> Array:
        """Numbers from 0 for a feature's first rows, equal where no model could tell them apart."""
        job = self.original or self
        return job.table.codes(job.groups[feature], slice(0, n_rows))


class Expected(NamedTuple):
    """A feature's losses, averaged over all rows as donors."""

    sums: HostArray
    """The weighted sum over rows, for each target."""

    received: Array
    donated: Array
    """Each row's mean change in loss as a receiver and, if asked for, as a donor."""


class ClosedForm(Protocol):
    """An engine's way to "exact" without a prediction for each pair of rows."""

    @property
    def margins(self) -> Array:
        """The baseline's predictions, shaped (outputs, rows)."""

    @property
    def contributions(self) -> Callable[[int], Array]:
        """What each row gives as a feature's donor, shaped like the margins. Under the squared
        loss, any values with the same mean and variance may stand for them."""

    def expected(
        self, loss: Loss, targets: Targets, feature: int, donors: Array | None, by_row: bool
    ) -> Expected:
        """`donors` are contributions; by default those of the engine's own rows."""


class Tile(NamedTuple):
    """How many variants and rows are predicted at once."""

    variants: int
    rows: int


class Engine(ABC):
    """Predicts tiles. What it keeps for the whole run, it reserves from its job's budget."""

    name: str

    used: HostArray
    """The features that can change a prediction. The others are never run."""

    batch: int
    """How many (variant, row) pairs to work on at once."""

    rounding: Any = None
    """A choice that it made from its rows, and that the last bits of its predictions depend on.
    For a wrapper it is a tuple, with the name and the rounding of each part's engine."""

    precision: Any = np.float64
    """The dtype whose rounding its predictions carry, if that is coarser than their own."""

    refusal: Unsupported | None = None
    """Why no faster engine serves the model, or a part of it."""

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
    def kernel(self, exact: bool) -> str:
        """The name of the way in which it predicts, for the log."""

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

    def narrowed(self, donors: Donors) -> "Engine | None":
        """A form of it for many sweeps over all rows, each with few features, if it has one.

        That must be given the baseline first, and all of its rows before any later set of variants.
        """
        return None

    def binned_rows(self) -> Array | None:
        """The table as small integers, if those mean the same to its engine for any other rows."""
        return None

    def on_bins(self, bins: Array) -> "Engine":
        """A copy whose table is what such engines gave as `binned_rows`."""
        raise NotImplementedError("It has no binned rows.")

    @abstractmethod
    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        """Prepare for these variants. Threads share the function that this returns."""

    def fused_sums(
        self, loss: Loss, targets: Targets, donors: Donors, features: HostArray, rows: slice
    ) -> HostArray | None:
        """Each variant's summed loss for each target, if it can make those without predictions."""
        return None

    def closed_form(self) -> ClosedForm | None:
        """For a metric that declares its loss, if it has one."""
        return None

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
        """The feature's values that the model can tell apart, for "exact"."""
        return distinct_codes(partial(self.job.codes, feature, self.job.table.n_rows))

    def few_values(self, feature: int) -> bool:
        """Whether the model itself bounds the feature's distinct values, however many the rows."""
        return False


Build: TypeAlias = Callable[[ParsedModel, Job], Engine]
"""The registry's choice of an engine, for a builder to call on a part of its model."""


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


def comparable(output: Output, theirs: HostArray, ours: HostArray) -> tuple[HostArray, HostArray]:
    """For a check: two classes may have a column each, or one for the second."""
    if output != "value" and {theirs.shape[1], ours.shape[1]} == {1, 2}:
        return theirs[:, -1:], ours[:, -1:]
    return theirs, ours
