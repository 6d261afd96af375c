"""What a worker keeps for one call, and the ordinary engines run on an excerpt of the rows."""

import pickle
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from distributed import WorkerPlugin, get_worker
from distributed.protocol.pickle import dumps

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.data import as_table
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import RowData
from gpu_pfi.engines.base import Engine
from gpu_pfi.engines.linear.engine import LinearEngine
from gpu_pfi.evaluation import Evaluation, placing
from gpu_pfi.execution.exact import SAY_INDEPENDENT
from gpu_pfi.integrations.dask.summaries import join_observed
from gpu_pfi.integrations.dask.transfer import Block
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.options import OptionKeywords, checked_options


class CallSpec(NamedTuple):
    """What every worker is told once."""

    model: Any
    keywords: OptionKeywords
    names: list[Hashable]
    groups: list[HostArray]
    n_rows: int
    summary: RowData


@dataclass(frozen=True)
class Terms:
    """What all tasks must agree on, or equal rows would get predictions that are not tied."""

    name: str
    """Of the `Resident`."""

    fast: bool
    device: str
    limit: int | None
    rounder: float | None = None


class Resident(WorkerPlugin):  # type: ignore[misc]
    """The model stays pickled until a task needs it: plugins are loaded in the event loop."""

    def __init__(self, spec: CallSpec) -> None:
        self._pickled = dumps(spec)

    def setup(self, worker: Any) -> None:
        self.lock = threading.Lock()
        self.parsed: ParsedModel | None = None
        self._brief: CallSpec | None = None

    def spec(self) -> CallSpec:
        if self._brief is None:
            self._brief, self._pickled = pickle.loads(self._pickled), b""
        return self._brief


class WorkerContext:
    """The model and the metrics, on some rows."""

    def __init__(self, resident: Resident, terms: Terms, X: Block, row_data: RowData) -> None:
        spec, worker, self._terms = resident.spec(), get_worker(), terms
        keywords: OptionKeywords = {**spec.keywords, "device": terms.device}
        if (n_jobs := keywords.get("n_jobs") or -1) < 0:
            keywords["n_jobs"] = max(1, worker.state.nthreads + 1 + n_jobs)
        options = checked_options(keywords)
        self.data = Dataset(options, as_table(X), row_data, spec.names, spec.groups, spec.n_rows)
        evaluation = Evaluation(self.data)
        self.parsed = resident.parsed = resident.parsed or evaluation.read(spec.model)
        self.device = placing.device_for(self.parsed, self.data)
        with self.device.active():
            self.scorers = evaluation.bind_metrics(self.parsed.model, self.device)
            self.limit = terms.limit or self._default_limit(worker.memory_manager.memory_limit)

    def _default_limit(self, allowance: int | None) -> int:
        free = self.device.free_memory()
        # Workers on one machine share its memory, and are restarted if they exceed their own.
        shared = allowance and not isinstance(self.device, Gpu)
        return min(free, allowance or free) // 3 if shared else free // 2

    def engine(self) -> Engine:
        """It gets half of the memory. The rest is for rows and predictions in transit."""
        half = self.limit // 2
        job = placing.make_job(self.data, self.scorers, self.limit, half)
        if self._terms.fast:
            engine = placing.fast_engine(self.parsed, self.data, job, half)
            if isinstance(engine, LinearEngine) and self._terms.rounder is not None:
                engine.rounder = self._terms.rounder
            return engine
        # A worker starts no processes.
        return placing.stacked_engine(self.parsed, self.data, replace(job, n_processes=1), half)

    def engine_for(self, n_rows: int) -> Engine:
        """An engine that may predict the first `n_rows` rows apart from the other workers'."""
        engine, model = self.engine(), self.parsed.model
        engine.choose_batching(n_rows)
        if not engine.allow_blocks(n_rows, n_rows):
            rows = self.data.table_for(model).stack(slice(0, n_rows))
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
        return engine


@contextmanager
def worker_context(
    terms: Terms, X: Block, row_data: Sequence[RowData] = (), whole: bool = False
) -> Iterator[WorkerContext]:
    """One at a time on each worker, which keeps to its memory and never shares the model.

    Unless `observed` is `whole`, the summary of y follows it. Those rows are never scored, but
    with them every worker knows the same labels and binds the same metrics.
    """
    resident = get_worker().plugins[terms.name]
    with resident.lock:
        summary = [] if whole else [resident.spec().summary]
        made = WorkerContext(resident, terms, X, join_observed(*row_data, *summary))
        with made.device.active():
            yield made
            made.device.wait()
