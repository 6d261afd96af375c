"""The engine of a pipeline whose steps are run apart from its last estimator."""

from dataclasses import replace

import numpy as np

from gpu_pfi.backend.arrays import is_sparse
from gpu_pfi.engines.base import Build, Engine, Job
from gpu_pfi.engines.check import split_holds
from gpu_pfi.engines.steps.engine import COPIES, MixingEngine
from gpu_pfi.engines.steps.workers import has_all_rows, run_same_features_everywhere
from gpu_pfi.errors import Unsupported, describe
from gpu_pfi.models import Model, adapt
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.pipelines import Split
from gpu_pfi.models.pipelines.known import steps_of
from gpu_pfi.models.pipelines.mixing import stages_of
from gpu_pfi.models.pipelines.ownership import Owners, find_owners, transformed_table

SAMPLED_ROWS = 256


def steps_engine(build: Build, parsed: ParsedModel, job: Job) -> Engine | None:
    split = parsed.split
    if split is None:
        return None
    job = job.for_model(parsed.model)
    if split.transform is not None:
        return _after_columnwise_steps(build, parsed.model, split, job)
    return _with_mixing_steps(build, parsed, split, job) if split.reason else None


def _after_columnwise_steps(build: Build, model: Model, split: Split, job: Job) -> Engine | None:
    """Run those steps once, and build an engine for the rest of the pipeline alone."""
    final, table, budget, transform = adapt(split.final), job.table, job.budget, split.transform
    if transform is None or not _stands_for(final, model, job):
        return None
    sources, transformed = find_owners(transform, split.layout, table, budget)
    if transformed is None:
        if table.n_rows > SAMPLED_ROWS:
            sample = transformed_table(transform, table, slice(0, SAMPLED_ROWS))
            if (sample.row_bytes + table.row_bytes) * table.n_rows > budget.spare:
                return None
        transformed = transformed_table(transform, table, slice(0, table.n_rows))
    if not budget.try_reserve(transformed.n_rows * transformed.row_bytes):
        return None
    # A last step that is not known gets no rows but the run's.
    if final.rowwise and not split_holds(job, model, sources, final, transformed):
        return None
    data = replace(job.data, table=transformed, groups=Owners(sources).outputs_of(job.groups))
    part = replace(job, data=data, table=transformed, original=job)
    engine = build(ParsedModel(final, transformed.names), part)
    if not (split.layout.is_source or has_all_rows(job)):
        run_same_features_everywhere(engine)
        # A feature's contribution would lack the outputs that are constant in these rows.
        engine.closed_form = lambda: None  # type: ignore[method-assign]
    return engine


def _with_mixing_steps(build: Build, parsed: ParsedModel, split: Split, job: Job) -> Engine | None:
    *steps, last = steps_of(split.final)
    final, table, options = adapt(last.fitted), job.table, job.data.options
    if job.engine == "stacked" or not _stands_for(final, parsed.model, job):
        return None
    # Such steps are verified on all rows at once, and by each repeat's donors.
    is_whole = has_all_rows(job) and (job.batch_size or table.n_rows) >= table.n_rows
    fits = 4 * COPIES * table.row_bytes * table.n_rows <= job.budget.spare
    is_dense = table.gpu_index is None and not is_sparse(table.view(slice(0, 1)))
    if options.exact or options.stops_early or not (is_whole and fits and is_dense):
        raise Unsupported(split.reason)
    try:
        with parsed.model.predicting():
            return MixingEngine(build, parsed, job, stages_of(steps, table), final)
    except (Unsupported, Warning):
        raise
    except Exception as error:  # If it is the model's own, it comes again in the run.
        raise Unsupported(f"{split.reason}, and fails apart ({describe(error)})") from error


def _stands_for(final: Model, model: Model, job: Job) -> bool:
    classes = np.asarray(final.classes), np.asarray(model.classes)
    return job.outputs <= final.outputs and np.array_equal(*classes)
