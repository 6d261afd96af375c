"""Which engine serves a model. A new engine is a folder, and a line in `ENGINES`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.data import as_table
from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.check import check_engine, split_holds
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.linear.sparse import linear_engine
from gpu_pfi.engines.margins import TRANSFORMED_BYTES, MarginEngine, transformed_groups
from gpu_pfi.engines.stacked.engine import StackedEngine
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import adapt
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.parsed import ParsedModel

Builder: TypeAlias = Callable[[ParsedModel, Job], Engine | None]
"""Returns None for a model of another kind. Raises `Unsupported`, with the reason, for one of its
own kind that it cannot serve."""


class Built(NamedTuple):
    engine: Engine

    refusal: Unsupported | None
    """Why no faster engine serves."""


def build(parsed: ParsedModel, job: Job) -> Built:
    """The first engine that `job.engine` allows and that serves. Raises `Unsupported` if none."""
    refusal = None
    for name, builder in ENGINES:
        if job.engine not in ("auto", name):
            continue
        try:
            # An engine that refuses gives back what it had reserved.
            if engine := builder(parsed, replace(job, budget=job.budget.copy())):
                return Built(engine, refusal)
        except Unsupported as reason:
            refusal = refusal or reason.without_traceback()
    raise refusal or Unsupported(f"it is a {type(parsed.form).__name__.lower()} model")


def _from_form(
    kind: type, make: Callable[[Job, ParsedModel], MarginEngine], parsed: ParsedModel, job: Job
) -> Engine | None:
    """An engine that runs on the model's flat form, once it has passed its check."""
    if isinstance(parsed.form, Unsupported):
        raise parsed.form.without_traceback()
    if not isinstance(parsed.form, kind):
        return None
    transforms = parsed.split is not None and parsed.split.transform is not None
    engine = make(job.for_model(parsed.model) if transforms else job.on_device(), parsed)
    check_engine(engine, parsed.model, job.table)
    return engine


def _for_last_step(parsed: ParsedModel, job: Job) -> Engine | None:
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
    part = replace(job, data=data, table=transformed, engine="stacked", original=job)
    return build(ParsedModel(final, transformed.names), part).engine


def _stacked(parsed: ParsedModel, job: Job) -> Engine:
    model = parsed.model
    moves = model.gpu == "able" and job.original is None
    return StackedEngine((job.on_device() if moves else job).for_model(model), model)


ENGINES: list[tuple[str, Builder]] = [
    ("forest", partial(_from_form, Forest, ForestEngine)),
    ("linear", partial(_from_form, Linear, linear_engine)),
    ("stacked", _for_last_step),
    ("stacked", _stacked),
]
"""The fastest first. The names are those that `engine=` takes."""
