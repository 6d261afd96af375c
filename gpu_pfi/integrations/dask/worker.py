"""The tasks that use the model or the metrics, and what a worker keeps for them."""

import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from dask.sizeof import sizeof
from distributed import WorkerPlugin, get_worker
from distributed.protocol.pickle import dumps

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.backend.memory import Budget
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data import as_table
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import RowData
from gpu_pfi.engines.base import Engine
from gpu_pfi.engines.registry import Built, build
from gpu_pfi.errors import Unsupported
from gpu_pfi.execution.accumulate import Totals, accumulate
from gpu_pfi.execution.exact import SAY_INDEPENDENT, every_value, has_closed_form
from gpu_pfi.execution.setup import bind_metrics, device_for, make_job, parse_model, table_for
from gpu_pfi.integrations.dask.summaries import two_points
from gpu_pfi.integrations.dask.transfer import (
    Block,
    RowBatch,
    WithDonors,
    join_cuts,
    join_like,
    take,
    unpack,
)
from gpu_pfi.metrics.base import WholeScorer
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.options import Options
from gpu_pfi.shuffles.donors import Distinct, Donors, EveryRow, EveryValue, GivenDonors

ENGINE_SHARE = 0.5
"""Of a worker's memory limit. The rest is for rows and predictions in transit."""

Histograms: TypeAlias = dict[int, tuple[HostArray, HostArray]]
"""For each feature, an example row of each distinct value, and how many rows have that value."""


@sizeof.register(Totals)  # type: ignore[untyped-decorator]
def _size_of(totals: Totals) -> int:
    """Dask places and spills results by their size, which it cannot see inside our classes."""
    return int(sizeof([totals.sums, totals.predictions]))


class CallSpec(NamedTuple):
    """What every worker is told once."""

    model: Any
    options: Options
    names: list[Hashable]
    groups: list[HostArray]
    n_rows: int
    summary: RowData


@dataclass(frozen=True)
class Settings:
    """What all tasks must agree on, or equal rows would get predictions that are not tied."""

    plugin: str
    """The name of the `CallPlugin`."""

    engine: str
    device: str
    limit: int | None
    rounding: Any = None


class Trial(NamedTuple):
    """What an engine makes of a sample of the rows."""

    settings: Settings
    refusal: Unsupported | None
    device: str
    gpu: int | None
    used: HostArray

    has_moments: bool
    """Whether "exact" follows from the moments of each feature's contribution."""

    bins: tuple[int, int] | None
    """If rows can travel as bins, the count of those in a row and the bytes of each."""


class CallPlugin(WorkerPlugin):  # type: ignore[misc]
    """The model stays pickled until a task needs it: plugins are loaded in the event loop."""

    def __init__(self, spec: CallSpec) -> None:
        self._pickled = dumps(spec)

    def setup(self, worker: Any) -> None:
        self.lock = threading.Lock()
        self.parsed: ParsedModel | None = None
        self._spec: CallSpec | None = None

    def spec(self) -> CallSpec:
        if self._spec is None:
            self._spec, self._pickled = pickle.loads(self._pickled), b""
        return self._spec


class WorkerContext:
    """The model and the metrics, on some rows."""

    def __init__(self, plugin: CallPlugin, settings: Settings, X: Block, row_data: RowData) -> None:
        spec, worker, self._settings = plugin.spec(), get_worker(), settings
        options, n_jobs = spec.options, spec.options.n_jobs or -1
        n_jobs = n_jobs if n_jobs > 0 else max(1, worker.state.nthreads + 1 + n_jobs)
        options = replace(options, engine=settings.engine, device=settings.device, n_jobs=n_jobs)
        self.data = Dataset(options, as_table(X), row_data, spec.names, spec.groups, spec.n_rows)
        self.parsed = plugin.parsed = plugin.parsed or parse_model(spec.model, self.data)
        self.device = device_for(self.parsed, self.data)
        with self.device.active():
            self.scorers = bind_metrics(self.parsed.model, self.data, self.device)
            self.limit = settings.limit or self._default_limit(worker.memory_manager.memory_limit)

    def _default_limit(self, allowance: int | None) -> int:
        free = self.device.free_memory()
        # Workers on one machine share its memory, and are restarted if they exceed their own.
        shared = allowance and not isinstance(self.device, Gpu)
        return min(free, allowance or free) // 3 if shared else free // 2

    def build(self) -> Built:
        job = make_job(self.data, self.scorers, Budget(self.limit, ENGINE_SHARE))
        return build(self.parsed, replace(job, n_processes=1, rounding=self._settings.rounding))

    def divide_rows(self, engine: Engine, n_rows: int) -> None:
        """Raise unless the engine may predict the first `n_rows` apart from other workers' rows."""
        model = self.parsed.model
        engine.choose_batching(n_rows)
        if not engine.allow_blocks(n_rows, n_rows):
            rows = table_for(model, self.data).stack(slice(0, n_rows))
            with rows.swapped([]) as X, model.predicting():
                model.predict(X, engine.job.outputs)  # a model that fails should say why itself
            raise ValueError(
                "The model's prediction for a row depends on the rows that come with it, so the "
                "rows cannot be divided among workers. Make it deterministic and row by row, or "
                "use gpu_pfi.permutation_importance on one machine."
            )
        if self.data.options.exact and not engine.repeats_rows:
            raise ValueError(
                'n_repeats="exact" on a cluster gives all rows one value, which is wrong for a '
                "model that looks at other rows or the index. Pass a number of repeats. "
                + SAY_INDEPENDENT
                * (not engine.job.batch_size)
            )

    def distinct_values(self) -> dict[int, Distinct]:
        return every_value(self.build().engine, self.data.n_rows).distinct

    def accumulate(self, donors: Donors, features: HostArray, bins: Array | None = None) -> Totals:
        engine = self.build().engine
        if bins is not None:
            engine = engine.on_bins(bins)
        self.divide_rows(engine, donors.n_rows)
        return accumulate(engine, donors, self.scorers, features, slice(0, donors.n_rows))


@contextmanager
def _context(
    settings: Settings, X: Block, row_data: Sequence[RowData] = (), whole: bool = False
) -> Iterator[WorkerContext]:
    """One at a time on each worker, which keeps to its memory and never shares the model.

    Unless `row_data` is `whole`, the summary of y follows it. Those rows are never scored, but
    with them every worker knows the same labels and binds the same metrics.
    """
    plugin = get_worker().plugins[settings.plugin]
    with plugin.lock:
        summary = [] if whole else [plugin.spec().summary]
        if (
            summary
            and row_data
            and row_data[0].y.dtype.kind in "biu"
            and summary[0].y.dtype == float
        ):
            # Moments must not turn whole numbers into floats, as a user's loss may index with y.
            summary = [replace(summary[0], y=summary[0].y.astype(row_data[0].y.dtype))]
        context = WorkerContext(plugin, settings, X, RowData.concat([*row_data, *summary]))
        with context.device.active():
            yield context
            context.device.wait()


def try_out(settings: Settings, sample: Block) -> Trial | Unsupported:
    with _context(settings, sample) as context:
        try:
            (engine, refusal), device = context.build(), context.device
        except Unsupported as reason:
            return reason  # An ordinary answer, which the worker should not log as a failure.
        context.divide_rows(engine, context.data.table.n_rows)
        gpu = device.index if isinstance(device, Gpu) else None
        side = "cpu" if gpu is None else "cuda"
        agreed = Settings(settings.plugin, engine.name, side, context.limit, engine.rounding)
        squared = all(scorer.definition.loss == "squared" for scorer in context.scorers)
        closed = context.data.options.exact and squared and has_closed_form(engine, context.scorers)
        bins = engine.binned_rows()
        sizes = None if bins is None else (bins.shape[1], bins.itemsize)
        return Trial(agreed, refusal, device.name, gpu, engine.used, closed, sizes)


def bin_rows(settings: Settings, template: Block, cuts: Sequence[slice], *blocks: Block) -> Array:
    """Building the engine checks it against the model on these rows."""
    with _context(settings, join_cuts(template, cuts, blocks)) as context:
        bins = context.build().engine.binned_rows()
        if bins is None:
            raise Unsupported("only some of its rows can be turned into bins")
        return to_host(bins) if context.data.table.gpu_index is None else bins


def shuffle(
    settings: Settings,
    sample: Block | None,
    features: HostArray,
    row_data: RowData,
    template: Block,
    *batches: RowBatch,
) -> Totals:
    """The batches hold the rows to score, then their donors for one repeat after another.

    With a `sample` of X to build the engine on, they hold the rows' bins.
    """
    rows, n_own = unpack(template, *batches), len(row_data.y)

    def donors(device: Device) -> Array:
        return device.xp.arange(n_own, rows.shape[0], dtype=np.int64).reshape(-1, n_own)

    return _shuffle(settings, sample, features, row_data, rows, donors)


def shuffle_among_all(
    settings: Settings,
    sample: Block | None,
    features: HostArray,
    row_data: RowData,
    template: Block,
    wanted: WithDonors,
    cuts: Sequence[slice],
    *blocks: Block,
) -> Totals:
    """The cuts hold all rows, from the first to score to the end, and then from the start."""

    def donors(device: Device) -> Array:
        given = wanted.donors(device)
        given -= wanted.rows.start
        given %= wanted.n_rows
        return given

    return _shuffle(settings, sample, features, row_data, join_cuts(template, cuts, blocks), donors)


def _shuffle(
    settings: Settings,
    sample: Block | None,
    features: HostArray,
    row_data: RowData,
    rows: Block,
    donors: Callable[[Device], Array],
) -> Totals:
    X, bins = (rows, None) if sample is None else (sample, rows)
    with _context(settings, X, [row_data]) as context:
        given = GivenDonors(donors(context.device), context.device)
        return context.accumulate(given, features, bins)


def only_sums(totals: Totals) -> Totals:
    return Totals(totals.sums)


def only_predictions(totals: Totals, variants: slice) -> Totals:
    return Totals({}, {key: values[variants].copy() for key, values in totals.predictions.items()})


def score(settings: Settings, template: Block, row_data: RowData, *shares: Totals) -> Totals:
    """The metrics that need all rows, for the few variants in these shares."""
    with _context(settings, template, [row_data], whole=True) as context:
        whole = {n: s for n, s in enumerate(context.scorers) if isinstance(s, WholeScorer)}
        first, device = list(shares[0].predictions.values()), context.device
        scoring = max(scorer.bytes_per_prediction for scorer in whole.values())
        each = len(row_data.y) * (scoring + sum(v.shape[1] * v.itemsize for v in first))
        budget = Budget(context.limit, 0.75)  # The shares themselves take up to a quarter.
        budget.reserve((1 + len(whole)) * context.scorers[0].targets.nbytes)
        budget.require(each)
        scores: dict[int, list[HostArray]] = {number: [] for number in whole}
        for at in blocks(len(first[0]), budget.fitting(each)):
            merged = Totals.merge([only_predictions(share, at) for share in shares])
            for number, scorer in whole.items():
                predictions = device.put(merged.predictions[scorer.output])
                scores[number].append(to_host(scorer.scores(predictions)))
        return Totals({number: np.concatenate(parts) for number, parts in scores.items()})


def count_values(settings: Settings, template: Block, batch: RowBatch) -> tuple[Block, Histograms]:
    X = unpack(template, batch)
    with _context(settings, X) as context:
        distinct = context.distinct_values()
        return _examples_only(X, {f: (each.rows, each.counts) for f, each in distinct.items()})


def merge_values(
    settings: Settings, template: Block, *parts: tuple[Block, Histograms]
) -> tuple[Block, Histograms]:
    starts = np.cumsum([0, *(examples.shape[0] for examples, _ in parts)])
    X = join_like(template, [examples for examples, _ in parts], np.arange(starts[-1]))
    merged: Histograms = {}
    with _context(settings, X) as context:
        for feature, each in context.distinct_values().items():
            value, counts = to_host(each.positions()), np.zeros(len(each.rows), np.int64)
            for start, (_, histograms) in zip(starts, parts, strict=False):
                examples, own = histograms[feature]
                np.add.at(counts, value[start + examples], own)
            merged[feature] = each.rows[counts > 0], counts[counts > 0]
        return _examples_only(X, merged)


def _examples_only(X: Block, histograms: Histograms) -> tuple[Block, Histograms]:
    kept = np.unique(np.concatenate([[0], *(examples for examples, _ in histograms.values())]))
    renumbered = {f: (np.searchsorted(kept, at), counts) for f, (at, counts) in histograms.items()}
    return take(X, kept), renumbered


def give_values(
    settings: Settings,
    features: HostArray,
    values: tuple[Block, Histograms],
    row_data: RowData,
    template: Block,
    batch: tuple[Block, HostArray],
) -> Totals:
    """Give each distinct value to a batch's rows. The values' examples follow those rows."""
    n_own, (examples, histograms) = len(row_data.y), values
    X = join_like(template, [batch[0], examples], np.arange(n_own + examples.shape[0]))
    distinct = {
        feature: Distinct(n_own + rows, counts, _no_positions)
        for feature, (rows, counts) in histograms.items()
    }
    with _context(settings, X, [row_data]) as context:
        return context.accumulate(EveryValue(n_own, distinct, context.device), features)


def _no_positions() -> Array:
    raise AssertionError("Only the effects of single rows need their values' positions.")


def summarise_donors(settings: Settings, template: Block, batch: RowBatch) -> HostArray:
    """(features, outputs, 2): values with the mean and variance of these rows' contributions."""
    with _context(settings, unpack(template, batch)) as context:
        engine = context.build().engine
        form = engine.closed_form()
        assert form is not None
        points = [two_points(to_host(form.contributions(f)), None) for f in engine.used.tolist()]
        return np.reshape(points, (len(points), len(form.margins), 2))


def give_summaries(
    settings: Settings,
    features: HostArray,
    contributions: HostArray,
    row_data: RowData,
    template: Block,
    batch: RowBatch,
) -> Totals:
    with _context(settings, unpack(template, batch), [row_data]) as context:
        return context.accumulate(EveryRow(len(row_data.y), contributions), features)
