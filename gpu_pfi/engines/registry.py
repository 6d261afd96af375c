"""Which engine serves a model."""

import numpy as np

from gpu_pfi.data import Table, as_table
from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.check import check_engine, split_holds
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.forest.packing import Packed, pack
from gpu_pfi.engines.linear.engine import LinearEngine
from gpu_pfi.engines.linear.sparse import SparseLinearEngine, is_sparse_enough
from gpu_pfi.engines.margins import MarginEngine, transformed_groups
from gpu_pfi.engines.stacked.engine import StackedEngine
from gpu_pfi.errors import Unsupported, reading_model
from gpu_pfi.models import adapt
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.parsed import ParsedModel


def fast_engine(parsed: ParsedModel, job: Job, given: Table, asked: str) -> Engine:
    """Raises `Unsupported`. `given` is X as the user gave it, for the check."""
    form = parsed.form
    engine: MarginEngine
    if isinstance(form, Unsupported):
        raise type(form)(str(form))
    if isinstance(form, Forest) and asked != "linear":
        engine = ForestEngine(job, form, parsed.split, _packed(parsed))
    elif isinstance(form, Linear) and asked != "forest":
        kind = SparseLinearEngine if is_sparse_enough(job, parsed.split) else LinearEngine
        engine = kind(job, form, parsed.split)
    else:
        raise Unsupported(f"it is a {type(form).__name__.lower()} model")
    check_engine(engine, parsed.model, given)
    return engine


def stacked_engine(parsed: ParsedModel, job: Job) -> Engine:
    return _after_transform(parsed, job) or StackedEngine(job, parsed.model, job.table, job.groups)


def _after_transform(parsed: ParsedModel, job: Job) -> Engine | None:
    """An engine that transforms the rows once, and stacks for a pipeline's last step alone."""
    split, table = parsed.split, job.table
    if split is None or split.transform is None:
        return None
    final = adapt(split.final)
    classes = np.asarray(final.classes), np.asarray(parsed.model.classes)
    if not job.outputs <= final.outputs or not np.array_equal(*classes):
        return None
    if 24 * len(split.sources) * table.n_rows > job.memory:  # unless it is sparse, too large
        sample = as_table(split.transform(table.view(slice(0, 256))))
        if 4 * (sample.row_bytes + table.row_bytes) * table.n_rows > job.memory:
            return None
    transformed = as_table(split.transform(table.view(slice(0, table.n_rows))))
    # A last step that is not known gets no rows but the run's.
    if final.rowwise and not split_holds(job, parsed.model, split, final, transformed):
        return None
    return StackedEngine(job, final, transformed, transformed_groups(job.groups, split))


def _packed(parsed: ParsedModel) -> Packed:
    assert isinstance(parsed.form, Forest)
    if "packed" not in parsed.cache:
        with reading_model():
            parsed.cache["packed"] = pack(parsed.form)
    packed: Packed = parsed.cache["packed"]
    return packed
