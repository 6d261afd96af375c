"""Which engine serves a model."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import TypeVar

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
from gpu_pfi.models import Model, adapt
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.pipelines import Split, split_pipeline
from gpu_pfi.models.readers import read

Found = TypeVar("Found")


class ParsedModel:
    """A model, with what has been read from it. Tables with the same columns can share one."""

    def __init__(self, model: Model, names: Sequence[Hashable]) -> None:
        self.model, self._names = model, names

    @property
    def split(self) -> Split | None:
        return None if isinstance(self._split, Unsupported) else self._split

    @cached_property
    def _split(self) -> Split | Unsupported | None:
        return _or_reason(split_pipeline, self.model.original, self._names)

    @cached_property
    def form(self) -> Forest | Linear | Unsupported:
        if isinstance(self._split, Unsupported):
            return self._split
        whole = self.model.original
        return _or_reason(read, self.split.final if self.split else whole, whole, self._names)

    @cached_property
    def _packed(self) -> Packed:
        assert isinstance(self.form, Forest)
        with reading_model():
            return pack(self.form)

    def fast_engine(self, job: Job, given: Table, asked: str) -> Engine:
        """Raises `Unsupported`. `given` is X as the user gave it, for the check."""
        form = self.form
        engine: MarginEngine
        if isinstance(form, Unsupported):
            raise type(form)(str(form))
        if isinstance(form, Forest) and asked != "linear":
            engine = ForestEngine(job, form, self.split, self._packed)
        elif isinstance(form, Linear) and asked != "forest":
            kind = SparseLinearEngine if is_sparse_enough(job, self.split) else LinearEngine
            engine = kind(job, form, self.split)
        else:
            raise Unsupported(f"it is a {type(form).__name__.lower()} model")
        check_engine(engine, self.model, given)
        return engine

    def stacked_engine(self, job: Job) -> Engine:
        return self._after_transform(job) or StackedEngine(job, self.model, job.table, job.groups)

    def _after_transform(self, job: Job) -> Engine | None:
        """An engine that transforms the rows once, and stacks for a pipeline's last step alone."""
        split, table = self.split, job.table
        if split is None or split.transform is None:
            return None
        final = adapt(split.final)
        classes = np.asarray(final.classes), np.asarray(self.model.classes)
        if not job.outputs <= final.outputs or not np.array_equal(*classes):
            return None
        if 24 * len(split.sources) * table.n_rows > job.memory:  # unless it is sparse, too large
            sample = as_table(split.transform(table.view(slice(0, 256))))
            if 4 * (sample.row_bytes + table.row_bytes) * table.n_rows > job.memory:
                return None
        transformed = as_table(split.transform(table.view(slice(0, table.n_rows))))
        # A last step that is not known gets no rows but the run's.
        if final.rowwise and not split_holds(job, self.model, split, final, transformed):
            return None
        return StackedEngine(job, final, transformed, transformed_groups(job.groups, split))


def _or_reason(function: Callable[..., Found], *arguments: object) -> Found | Unsupported:
    try:
        with reading_model():
            return function(*arguments)
    except Unsupported as reason:
        return type(reason)(str(reason))  # Its traceback would keep the callers' arrays alive.
