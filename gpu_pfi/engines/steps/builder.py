"""The engine of a pipeline whose steps are run apart from its last estimator."""

from dataclasses import replace

import numpy as np

from gpu_pfi.data import as_table
from gpu_pfi.engines.base import Build, Engine, Job
from gpu_pfi.engines.check import split_holds
from gpu_pfi.engines.margins import TRANSFORMED_BYTES, transformed_groups
from gpu_pfi.models import adapt
from gpu_pfi.models.parsed import ParsedModel


def steps_engine(build: Build, parsed: ParsedModel, job: Job) -> Engine | None:
    """Run a pipeline's column-wise steps once, and build an engine for the rest of it alone."""
    split, model = parsed.split, parsed.model
    if split is None or split.transform is None:
        return None
    final, job = adapt(split.final), job.for_model(model)
    classes = np.asarray(final.classes), np.asarray(model.classes)
    if not job.outputs <= final.outputs or not np.array_equal(*classes):
        return None
    table, budget = job.table, job.budget
    if TRANSFORMED_BYTES * len(split.sources) * table.n_rows > budget.left:
        sample = as_table(split.transform(table.view(slice(0, 256))))  # It may be sparse.
        if (sample.row_bytes + table.row_bytes) * table.n_rows > budget.spare:
            return None
    transformed = as_table(split.transform(table.view(slice(0, table.n_rows))))
    if not budget.try_reserve(transformed.n_rows * transformed.row_bytes):
        return None
    # A last step that is not known gets no rows but the run's.
    if final.rowwise and not split_holds(job, model, split, final, transformed):
        return None
    data = replace(job.data, table=transformed, groups=transformed_groups(job.groups, split))
    part = replace(job, data=data, table=transformed, original=job)
    return build(ParsedModel(final, transformed.names), part)
