"""Setting apart the steps of a pipeline that may mix columns, so that only they run again."""

import copy
from collections import UserList
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data import Table, as_table
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.pipelines import Transform, transform_of
from gpu_pfi.models.pipelines.known import (
    MIXES,
    Step,
    branches,
    class_of,
    columnwise_start,
    own_fault,
)


class Mixer(NamedTuple):
    """Steps of which nothing is assumed."""

    transform: Transform
    """It may write to its input."""

    table: Table
    """What it is given."""

    columns: HostArray
    """The positions of that table's columns in X."""

    reason: str


class Stages(NamedTuple):
    """The steps before the last: mixers side by side, then steps that work column by column."""

    mixers: list[Mixer]

    finish: Callable[[Sequence[Any]], Any]
    """From the same rows of each mixer's output, and then of X if it `reads_input`, to what the
    last step takes."""

    reads_input: bool

    after: Sequence[Step]
    """The column-wise steps with which `finish` ends."""


def stages_of(steps: Sequence[Step], table: Table) -> Stages:
    """For steps of which the first is not known to work column by column."""
    mixing, after = _cut_end(steps)
    first, finish = mixing[0], transform_of(after)
    reason = columnwise_start(steps)[1] or ""
    if any(own_fault(step.fitted) == MIXES for step in mixing):
        raise Unsupported(reason)  # Every shuffle changes much, so nothing would be saved.
    if (
        mixing[1:]
        or class_of(first.fitted) != "sklearn.ColumnTransformer"
        or own_fault(first.fitted)
    ):
        whole = Mixer(
            transform_of(mixing, copies=False), table, np.arange(len(table.names)), reason
        )
        return Stages([whole], lambda parts: finish(parts[0]), False, after)

    mixers, ends = [], {}
    for label, branch, selection in branches(first):
        if fault := columnwise_start(branch)[1]:
            own, end = _cut_end(branch)
            mixers.append(_branch_mixer(first.fitted, own, selection, table, fault))
            ends[label] = transform_of(end)

    def finish_branches(parts: Sequence[Any]) -> Any:
        made = {label: end(part) for (label, end), part in zip(ends.items(), parts, strict=False)}
        return finish(transform_of([_with_outputs(first, made)])(parts[-1]))

    return Stages(mixers, finish_branches, True, after)


def _cut_end(steps: Sequence[Step]) -> tuple[Sequence[Step], Sequence[Step]]:
    """The first step and any others up to the last that may mix columns; and the rest."""
    count = next(at for at in range(1, len(steps) + 1) if not columnwise_start(steps[at:])[1])
    return steps[:count], steps[count:]


def _branch_mixer(
    holder: Any, steps: Sequence[Step], selection: Any, table: Table, reason: str
) -> Mixer:
    import pandas
    from sklearn.utils import _safe_indexing  # It is public, despite its name.

    if isinstance(selection, UserList):  # scikit-learn 1.6 warns when a remainder's is read.
        selection = selection.data
    names = getattr(holder, "feature_names_in_", None)
    positions = pandas.DataFrame([np.arange(holder.n_features_in_)], columns=names)
    columns = np.ravel(_safe_indexing(positions, selection, axis=1))
    if names is not None and all(isinstance(name, str) for name in table.names):
        columns = np.array([list(table.names).index(name) for name in names[columns]])
    own = as_table(_safe_indexing(table.view(slice(0, table.n_rows)), columns.tolist(), axis=1))
    transform = transform_of(steps, copies=False)
    if np.isscalar(selection):
        return Mixer(lambda rows: transform(_safe_indexing(rows, 0, axis=1)), own, columns, reason)
    return Mixer(transform, own, columns, reason)


def _with_outputs(step: Step, made: dict[str, Any]) -> Step:
    """A copy of a ColumnTransformer in which some branches give what is already made."""
    holder = copy.copy(step.fitted)
    holder.n_jobs = None
    holder.transformers_ = [
        (label, _Giving(part, made[label]) if label in made else part, selection)
        for label, part, selection in step.fitted.transformers_
    ]
    return Step(step.path, holder)


class _Giving:
    """Stands for a branch, whose other methods name the columns."""

    def __init__(self, branch: Any, output: Any) -> None:
        self._branch, self._output = branch, output

    def transform(self, rows: Any) -> Any:
        return self._output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._branch, name)
