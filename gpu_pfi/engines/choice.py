"""Which engine serves a model."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from gpu_pfi.data import Table, as_table
from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.forest import ForestEngine
from gpu_pfi.engines.linear import LinearEngine
from gpu_pfi.engines.margins import transformed_groups
from gpu_pfi.engines.packing import Packed, pack
from gpu_pfi.engines.stacked import StackedEngine
from gpu_pfi.engines.trust import disagreement
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import Model, adapt
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.pipelines import Split, split_pipeline
from gpu_pfi.models.readers import read


class Reading:
    """A model, with what has been read from it. Tables with the same columns can share one."""

    def __init__(self, model: Model, names: Sequence[Hashable]) -> None:
        self.model, self._names = model, names

    @cached_property
    def split(self) -> Split | None:
        return split_pipeline(self.model.original, self._names)

    @cached_property
    def form(self) -> Forest | Linear | Unsupported:
        try:
            whole = self.model.original
            return read(self.split.final if self.split else whole, whole, self._names)
        except Unsupported as reason:
            return type(reason)(str(reason))  # its traceback would keep the callers' arrays alive
        except Exception as error:
            return EngineFailure(f"the model could not be read ({type(error).__name__}: {error})")

    @cached_property
    def _packed(self) -> Packed:
        assert isinstance(self.form, Forest)
        return pack(self.form)

    def fast_engine(self, job: Job, given: Table, asked: str) -> Engine:
        """Raises `Unsupported`. `given` is X as the user gave it, for the check."""
        form = self.form
        engine: Engine
        if isinstance(form, Unsupported):
            raise type(form)(str(form))
        if isinstance(form, Forest) and asked != "linear":
            engine = ForestEngine(job, form, self.split, self._packed)
        elif isinstance(form, Linear) and asked != "forest":
            engine = LinearEngine(job, form, self.split)
        else:
            raise Unsupported(f"it is a {type(form).__name__.lower()} model")
        if fault := disagreement(engine, self.model, given):
            if isinstance(engine, LinearEngine) and engine.rounds_visibly():
                raise Unsupported("its terms cancel, so that its own rounding shows")
            raise EngineFailure(fault)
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
        engine = StackedEngine(job, final, transformed, transformed_groups(job.groups, split))
        return None if disagreement(engine, self.model, table) else engine
