"""Cutting a pipeline after the last step that works column by column."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.pipelines.ownership import Columns, refusal, trace
from gpu_pfi.models.recognition import named_steps

# KBinsDiscretizer changes itself while it transforms, and a user's tokenizer may too.
_TRANSFORMING = threading.RLock()


@dataclass(frozen=True)
class Split:
    """A model that predicts as `final` does on `transform(rows)`."""

    final: Any
    """The last estimator, or a pipeline of the steps from the first one that mixes columns."""

    transform: Callable[[Any], Any] | None
    """Raw rows to what `final` takes; None if it takes them as they are. It treats rows
    independently, never writes to them, and may be called from several threads."""

    sources: HostArray
    """For each transformed column, the position of the raw column it is made from, or -1 for a
    constant. A raw column that the pipeline drops is not among them."""

    reason: str | None = None
    """Which step keeps `final` from being the last estimator alone, and why."""


def split_pipeline(model: object, names: Sequence[Hashable]) -> Split | None:
    """Split a pipeline, search or frozen estimator; None if there is nothing to take off.

    `names` are the names of X's columns, or their positions. Raises `Unsupported` if the very first
    step is not known to keep the columns apart.
    """
    *steps, (_, last) = named_steps(model) or [("", model)]
    if last is model:
        return None
    from sklearn import get_config
    from sklearn.pipeline import make_pipeline

    named = all(isinstance(name, str) for name in names)
    columns = Columns(np.arange(len(names)), list(names) if named else None)
    front: list[Any] = []
    reason = None
    for path, step in steps:
        try:
            traced = trace(step, columns, path)
            if not len(traced.sources):
                raise refusal(step, path, "returns no columns")
        except Unsupported as error:
            if not front:
                raise
            reason = str(error)
            break
        columns = traced
        front.append(step)

    rest = [step for _, step in steps[len(front) :]]
    return Split(
        final=make_pipeline(*rest, last) if rest else last,
        transform=partial(_transform, front, get_config()) if front else None,
        sources=columns.sources,
        reason=reason,
    )


def _transform(steps: list[Any], config: dict[str, Any], rows: Any) -> Any:
    from sklearn import config_context

    # Steps with copy=False write to their input. Frames with no `copy` are immutable.
    if isinstance(rows, np.ndarray):
        rows = rows.copy(order="K")
    elif hasattr(rows, "copy"):
        rows = rows.copy()
    # scikit-learn's settings, such as its output container, belong to the caller's thread.
    with _TRANSFORMING, config_context(**config):
        for step in steps:
            rows = step.transform(rows)
    return rows
