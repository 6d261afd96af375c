"""What comes before any run: the model is parsed, the device chosen and the metrics bound."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend import device_choice
from gpu_pfi.backend.devices import Device, device_of
from gpu_pfi.backend.memory import Budget
from gpu_pfi.data import Table
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.engines.base import Job
from gpu_pfi.engines.composed.builder import forms_in
from gpu_pfi.engines.stacked.batching import fixed_rows
from gpu_pfi.errors import is_out_of_memory
from gpu_pfi.execution.row_inputs import check_row_inputs
from gpu_pfi.metrics import selection
from gpu_pfi.metrics.base import CallingScorer, Definition, Scorer, SumScorer
from gpu_pfi.models import Model, adapt
from gpu_pfi.models.adapters.columns import check_table
from gpu_pfi.models.parsed import ParsedModel

FEW_ROWS = 8
"""Enough to see the shape of a model's output, where all rows do not fit in memory."""

OVERHEAD_BYTES = 1 << 16
COLUMN_BYTES = 400
"""What a run's small objects take, in all and for each column."""


def metrics_of(data: Dataset) -> dict[Hashable, Definition | None]:
    """By each metric's key in a `Comparison`. None stands for "auto"."""
    metric, pos_label = data.options.metric, data.options.pos_label
    return data.keep("metrics", Device(), lambda: dict(selection.define_all(metric, pos_label)))


def memory_limit(data: Dataset, device: Device) -> int:
    return int(data.options.memory_limit or device.free_memory() // 2)


def table_for(model: Model, data: Dataset) -> Table:
    """The table as the user gave it, or on the host for a model that reads nothing else."""
    return data.table_on_host() if model.gpu == "never" else data.table


def parse_model(model: Any, data: Dataset) -> ParsedModel:
    """The model with its task and classes known, checked against the data's columns."""
    if isinstance(model, ParsedModel):
        return model
    adapted, table, options = adapt(model), data.table, data.options
    check_table(adapted, table, options.feature_names)

    def sample(n_rows: int, filled: bool = False) -> Any:
        own = table_for(adapted, data)
        if filled and own.n_rows < n_rows:
            own = own.take(np.resize(np.arange(own.n_rows), n_rows))
        with own.stack(slice(0, n_rows)).swapped([]) as rows:
            return rows

    def fitting_sample() -> Any:
        """A model that is not known may take nothing but all rows, so it gets as many as fit."""
        budget = Budget(memory_limit(data, table_device))
        fitting = max(budget.fitting(2 * table.row_bytes), FEW_ROWS)
        return sample(min(options.batch_size or fitting, fitting))

    table_device = device_of(table.gpu_index)
    with table_device.active():
        adapted = adapted.for_data(lambda: table_for(adapted, data).view(slice(0, table.n_rows)))
        infer_task = partial(adapted.infer_task, selection.needs_of(metrics_of(data).values()))
        with adapted.predicting():
            # Every call under batch_size has one shape, and a network is dear to call on all rows.
            size = fixed_rows(data) or FEW_ROWS * adapted.is_network_of(table.view(slice(0, 1)))
            if size:
                # A model may take only X's own rows. Any other error comes again below.
                with suppress(Exception):
                    inferred = infer_task(data.labels, partial(sample, size, True))
                    return ParsedModel(inferred, table.names)
            try:
                inferred = infer_task(data.labels, fitting_sample)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                inferred = infer_task(data.labels, partial(sample, FEW_ROWS))
    return ParsedModel(inferred, table.names)


def device_for(parsed: ParsedModel, data: Dataset) -> Device:
    model, table, options = parsed.model, data.table, data.options
    given = model.gpu == "as given" and table.gpu_index is not None
    resident = table.gpu_index if model.gpu_index is None else model.gpu_index
    size = data.n_rows * len(data.groups) * (10 if options.exact else options.n_repeats)
    # Looking inside a wrapper takes time, so that is left out where no GPU could be chosen.
    is_large = size >= device_choice.SMALLEST_GPU_JOB
    matters = resident is not None or (is_large and device_choice.count_gpus() > 0)
    fast = matters and options.engine != "stacked" and any(forms_in(parsed, table.names))
    able = fast or given or model.gpu == "able"
    return device_choice.choose_device(options.device, resident, able, size)


def bind_metrics(model: Model, data: Dataset, device: Device) -> list[Scorer]:
    """A scorer for each of `metrics_of`. Raises for one that does not suit the model or options."""
    options, targets = data.options, data.targets(model.classes, device)
    scorers = selection.bind_all(metrics_of(data).values(), model, targets, options.pos_label)
    check_row_inputs(model, data.row_data, scorers)
    for scorer in scorers:
        selection.check_serves(scorer, options.exact, options.interval_option, options.per_row)
        if options.stops_early and scorer.grows_with_rows:
            raise ValueError(
                "tolerance and time_limit score samples of the rows, and "
                f'{scorer.definition.name!r} is a sum over all. Give the loss reduction="mean".'
            )
        if scorer.definition.by_query and data.rows is not None:
            raise ValueError(
                f"n_samples would split the queries that metric {scorer.definition.name!r} ranks. "
                "Pass n_samples=None, and for a shorter run all rows of fewer queries."
            )
    return scorers


def make_job(data: Dataset, scorers: Sequence[Scorer], budget: Budget) -> Job:
    targets, table = scorers[0].targets, data.table
    # Each scorer keeps about as much again as the targets, and so do the codes of classes.
    budget.reserve(targets.nbytes * (2 + len(scorers)) + sum(s.resident_bytes for s in scorers))
    # A stack of the fewest rows that the check against the model works with.
    budget.reserve(min(128, 6 * table.n_rows) * table.row_bytes)
    budget.reserve(OVERHEAD_BYTES + COLUMN_BYTES * len(table.names))
    return Job(
        data,
        table,
        frozenset(s.output for s in scorers if not isinstance(s, CallingScorer)),
        max(len(targets.classes), targets.n_targets, data.row_data.y.shape[1]),
        scorers[0].device,
        budget,
        data.options.engine,
        data.options.n_processes,
        compares_rows=not all(isinstance(s, SumScorer | CallingScorer) for s in scorers),
    )
