"""The client's side of a call: it checks the options, settles the engine and makes the results."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from gpu_pfi.arrays import HostArray
from gpu_pfi.data import as_table
from gpu_pfi.devices import Device
from gpu_pfi.engines.choice import Reading
from gpu_pfi.errors import Unsupported
from gpu_pfi.evaluator import Evaluator
from gpu_pfi.features import resolve_features
from gpu_pfi.integrations.dask import steps
from gpu_pfi.integrations.dask.partitions import Partitions
from gpu_pfi.integrations.dask.run import ClusterRun
from gpu_pfi.integrations.dask.tasks import Tasks
from gpu_pfi.integrations.dask.worker import Brief, Resident, Terms
from gpu_pfi.metrics.base import Scorer
from gpu_pfi.options import Keywords, Options, require
from gpu_pfi.prepared import Prepared
from gpu_pfi.results import Result
from gpu_pfi.running.outcome import Outcome
from gpu_pfi.running.plan import TooLittleMemory
from gpu_pfi.running.progress import Progress, progress_line
from gpu_pfi.targets import Observed

ON_ONE_MACHINE = "use gpu_pfi.permutation_importance on a sample that fits on one machine"


class _Outline(Prepared):
    """What the client knows of the data: a sample of X and, once the task is known, y's summary."""

    def __init__(self, partitions: Partitions, options: Options) -> None:
        table = as_table(partitions.sample.result())
        self.names, self.groups = resolve_features(options.features, table)
        self.rows, self._partitions = partitions.rows, partitions
        self._hold(table, Observed(np.empty((0, 1)), None), partitions.n_rows, options)

    def labels(self) -> HostArray:
        return self._partitions.by_label.labels()


class ClusterEvaluator(Evaluator):
    """For one call."""

    def __init__(self, tasks: Tasks, X: Any, y: Any, **options: Unpack[Keywords]) -> None:
        self._tasks = tasks
        self._n_jobs = options.get("n_jobs", -1)  # each worker counts its own threads
        super().__init__(X, y, **options)

    def _prepare(self, X: Any, y: Any) -> Prepared:
        self._refuse_unserved()
        self._partitions = Partitions(self._tasks, X, y, self.options)
        return _Outline(self._partitions, self.options)

    def _refuse_unserved(self) -> None:
        for option in ("conditional", "confidence", "per_row"):
            if getattr(self.options, option):
                raise ValueError(
                    f"{option} needs all rows in one place, so a cluster does not serve it. Leave "
                    f"it out, or {ON_ONE_MACHINE}."
                )
        for key, definition in self._metrics:
            if definition and not definition.outputs:
                raise ValueError(
                    f"metric {key!r} calls the model itself on all of X, so a cluster does not "
                    f"serve it. Pass a name or a gpu_pfi.Metric, or {ON_ONE_MACHINE}."
                )
        device = self.options.device
        require(":" not in device, "device", device, '"cuda", which is each worker\'s own GPU')

    def __call__(self, model: Any) -> Any:
        self._model = model  # as it was given, since adapters need not pickle
        return super().__call__(model)

    def evaluate(self, reading: Reading) -> dict[Hashable, Result]:
        data, options, partitions = self.data, self.options, self._partitions
        regression = reading.model.classes is None
        data.observed = partitions.by_moments if regression else partitions.by_label
        scorers = self.bind_metrics(reading.model, Device())
        keywords: Any = {
            name: getattr(options, name) for name in ("metric", "n_repeats", "pos_label", "engine")
        }
        keywords["n_jobs"] = self._n_jobs
        brief = Brief(self._model, keywords, data.names, data.groups, data.n_rows, data.observed)
        self._tasks.install(Resident(brief))
        with progress_line(options.progress) as progress:
            try:
                return self._on_one_engine(scorers, progress)
            except TooLittleMemory as shortage:
                raise ValueError(
                    "memory_limit is too small for one step of this job on a worker. Pass at least "
                    f"{4 * shortage.args[0]:,} bytes, or fewer rows with n_samples."
                ) from None

    def _on_one_engine(
        self, scorers: Sequence[Scorer], progress: Progress
    ) -> dict[Hashable, Result]:
        """If the fast engine refuses the rows of any one step, all start again without it."""
        if self.options.engine == "stacked":
            return self._run(scorers, progress, None)
        try:
            return self._run(scorers, progress, None, fast=True)
        except Unsupported as refusal:
            reason = self._fall_back(refusal)
        return self._run(scorers, progress, reason)

    def _run(
        self, scorers: Sequence[Scorer], progress: Progress, reason: str | None, fast: bool = False
    ) -> dict[Hashable, Result]:
        options, tasks, partitions = self.options, self._tasks, self._partitions
        limit = options.memory_limit and int(options.memory_limit)
        terms = Terms(tasks.name, fast, options.device, limit)
        trial = tasks.submit(steps.try_out, terms, partitions.sample).result()
        if isinstance(trial, Unsupported):
            raise trial
        run = ClusterRun(tasks, partitions, self.data.table.row_bytes, trial, scorers, progress)
        found = run.exact() if options.exact else run.shuffled(options)
        results, n_repeats = {}, 1 if options.exact else options.n_repeats
        for (key, _), scorer, scores in zip(self._metrics, scorers, found, strict=True):
            outcome = Outcome(scorer, len(self.data.groups), n_repeats, self._by_row)
            outcome.record(trial.used, scores)
            results[key] = replace(self._result(outcome, trial.engine, reason), device=trial.device)
        return results
