"""The client's side of a call: it checks the options, settles the engine and makes the results."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.data import as_table
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.features import resolve_features
from gpu_pfi.data.targets import RowData
from gpu_pfi.errors import Unsupported
from gpu_pfi.evaluation import Evaluation
from gpu_pfi.evaluation.fallback import on_fastest
from gpu_pfi.evaluation.reporting import make_result
from gpu_pfi.execution.outcome import Outcome
from gpu_pfi.execution.progress import Progress, progress_line
from gpu_pfi.execution.tiling import TooLittleMemory
from gpu_pfi.integrations.dask import steps
from gpu_pfi.integrations.dask.cluster import ClusterRun
from gpu_pfi.integrations.dask.partitions import Partitions
from gpu_pfi.integrations.dask.tasks import Tasks
from gpu_pfi.integrations.dask.worker import CallSpec, Resident, Terms
from gpu_pfi.metrics.base import Scorer
from gpu_pfi.metrics.selection import define_all
from gpu_pfi.options import OptionKeywords, Options, checked_options, require
from gpu_pfi.results import Result

ON_ONE_MACHINE = "use gpu_pfi.permutation_importance on a sample that fits on one machine"


class _Outline(Dataset):
    """What the client knows of the data: a sample of X and, once the task is known, y's summary."""

    def __init__(self, partitions: Partitions, options: Options) -> None:
        table, unknown = as_table(partitions.sample.result()), RowData(np.empty((0, 1)), None)
        names, groups = resolve_features(options.features, table)
        super().__init__(options, table, unknown, names, groups, partitions.n_rows, partitions.rows)
        self._partitions = partitions

    def labels(self) -> HostArray:
        return self._partitions.by_label.labels()


def evaluate(
    tasks: Tasks, model: Any, X: Any, y: Any, keywords: OptionKeywords
) -> dict[Hashable, Result]:
    """A result for each metric."""
    options = checked_options(keywords)
    _refuse_unserved(options)
    partitions = Partitions(tasks, X, y, options)
    data = _Outline(partitions, options)
    evaluation = Evaluation(data)
    adapted = evaluation.read(model).model
    data.row_data = partitions.by_moments if adapted.classes is None else partitions.by_label
    scorers = evaluation.bind_metrics(adapted, Device())

    passed_on = "metric", "n_repeats", "pos_label", "engine", "batch_size"
    told: Any = {name: getattr(options, name) for name in passed_on}
    told["n_jobs"] = options.n_jobs or -1  # each worker counts its own threads
    # The model goes as it was given, since adapters need not pickle.
    tasks.install(
        Resident(CallSpec(model, told, data.names, data.groups, data.n_rows, data.row_data))
    )
    with progress_line(options.progress) as progress:
        try:
            attempt = partial(_attempt, tasks, partitions, evaluation, scorers, progress)
            (outcomes, trial), reason = on_fastest(options.engine, attempt)
        except TooLittleMemory as shortage:
            raise ValueError(
                "memory_limit is too small for one step of this job on a worker. Pass at least "
                f"{4 * shortage.args[0]:,} bytes, or fewer rows with n_samples."
            ) from None
    results = [make_result(each, data, trial.device, trial.engine, reason) for each in outcomes]
    return dict(zip(evaluation.keys, results, strict=True))


def _refuse_unserved(options: Options) -> None:
    for option in ("conditional", "confidence", "per_row"):
        if getattr(options, option):
            raise ValueError(
                f"{option} needs all rows in one place, so a cluster does not serve it. Leave "
                f"it out, or {ON_ONE_MACHINE}."
            )
    for key, definition in define_all(options.metric, options.pos_label):
        if definition and not definition.outputs:
            raise ValueError(
                f"metric {key!r} calls the model itself on all of X, so a cluster does not "
                f"serve it. Pass a name or a gpu_pfi.Metric, or {ON_ONE_MACHINE}."
            )
    device = options.device
    require(":" not in device, "device", device, '"cuda", which is each worker\'s own GPU')


def _attempt(
    tasks: Tasks,
    partitions: Partitions,
    evaluation: Evaluation,
    scorers: Sequence[Scorer],
    progress: Progress,
    fast: bool,
) -> tuple[list[Outcome], steps.Trial]:
    """A whole run with all workers on one engine, which raises if it refuses any step's rows."""
    data, options = evaluation.data, evaluation.options
    limit = options.memory_limit and int(options.memory_limit)
    terms = Terms(tasks.name, fast, options.device, limit)
    trial = tasks.submit(steps.try_out, terms, partitions.sample).result()
    if isinstance(trial, Unsupported):
        raise trial
    run = ClusterRun(tasks, partitions, data.table.row_bytes, trial, scorers, progress)
    found = run.exact() if options.exact else run.shuffled(options)
    n_repeats = 1 if options.exact else options.n_repeats
    outcomes = [Outcome(s, len(data.groups), n_repeats, evaluation.by_row) for s in scorers]
    for outcome, scores in zip(outcomes, found, strict=True):
        outcome.record(trial.used, scores)
    return outcomes, trial
