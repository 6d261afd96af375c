"""Where a run takes place: its device, its share of memory, and the table that its engine reads."""

from collections.abc import Sequence
from dataclasses import replace

from gpu_pfi.backend.device_choice import choose_device
from gpu_pfi.backend.devices import Device
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.engines import registry
from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.errors import Unsupported
from gpu_pfi.metrics.base import CallingScorer, Scorer
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.recognition import may_use_gpu

OVERHEAD_BYTES = 1 << 16
TO_BUILD_AN_ENGINE = 1 << 17
"""In bytes."""


def device_for(parsed: ParsedModel, data: Dataset) -> Device:
    model, table, options = parsed.model, data.table, data.options
    fast = options.engine != "stacked" and not isinstance(parsed.form, Unsupported)
    given = model.gpu == "as given" and table.gpu_index is not None
    resident = table.gpu_index if model.gpu_index is None else model.gpu_index
    size = data.n_rows * len(data.groups) * (10 if options.exact else options.n_repeats)
    return choose_device(options.device, resident, fast or given or model.gpu == "able", size)


def make_job(data: Dataset, scorers: Sequence[Scorer], limit: int, held: int) -> Job:
    """`held` bytes of the limit are taken already."""
    targets = scorers[0].targets
    # Each scorer keeps about as much again as the targets, and so do the codes of classes.
    held += targets.nbytes * (2 + len(scorers)) + sum(scorer.resident_bytes for scorer in scorers)
    # Lists of columns, and the rows on which an engine is checked against the model.
    held += 400 * len(data.table.names) + min(128, 6 * data.table.n_rows) * data.table.row_bytes
    free = limit - held - OVERHEAD_BYTES
    return Job(
        data.table,
        data.groups,
        data.names,
        frozenset(s.output for s in scorers if not isinstance(s, CallingScorer)),
        max(len(targets.classes), targets.n_targets),
        scorers[0].device,
        max(free, TO_BUILD_AN_ENGINE),
        data.options.n_threads,
        data.options.n_processes,
        data.options.batch_size and int(data.options.batch_size),
        owed=max(TO_BUILD_AN_ENGINE - free, 0),
    )


def fast_engine(parsed: ParsedModel, data: Dataset, job: Job, limit: int) -> Engine:
    """Raises `Unsupported`."""
    if isinstance(parsed.form, Unsupported):  # before the table is moved for nothing
        raise type(parsed.form)(str(parsed.form))
    transforms = parsed.split is not None and parsed.split.transform is not None
    placed = for_model(parsed, data, job) if transforms else _on_device(data, job, limit)
    return registry.fast_engine(parsed, placed, data.table, data.options.engine)


def stacked_engine(parsed: ParsedModel, data: Dataset, job: Job, limit: int) -> Engine:
    able = parsed.model.gpu == "able"
    placed = _on_device(data, job, limit) if able else for_model(parsed, data, job)
    return registry.stacked_engine(parsed, _without_processes_on_gpu(parsed, placed))


def for_model(parsed: ParsedModel, data: Dataset, job: Job) -> Job:
    """The job with its table where the model's own code can read it."""
    return _without_processes_on_gpu(parsed, replace(job, table=data.table_for(parsed.model)))


def _without_processes_on_gpu(parsed: ParsedModel, job: Job) -> Job:
    """Each process would open a CUDA context, and hold its own copy of the model there."""
    model = parsed.model
    places = job.table.gpu_index, model.gpu_index, model.ready_on
    if job.n_processes > 1 and (places != (None,) * 3 or may_use_gpu(model.original)):
        return replace(job, n_processes=1)
    return job


def _on_device(data: Dataset, job: Job, limit: int) -> Job:
    table = data.table_on(job.device, limit)
    copied = table.gpu_index != data.table.gpu_index and table.gpu_index is not None
    return replace(job, table=table, memory=job.memory - copied * table.n_rows * table.row_bytes)
