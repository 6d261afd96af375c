"""Cutting a pipeline after the last step that keeps raw columns apart."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.pipelines.ownership import Columns, trace
from gpu_pfi.models.recognition import flat_steps, is_passthrough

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


def split_pipeline(model: object, names: Sequence[Hashable]) -> Split | None:
    """Split a pipeline, search or frozen estimator; None if there is nothing to take off.

    `names` are the names of X's columns, or their positions.
    """
    *steps, last = flat_steps(model) or [None]
    if last is model or is_passthrough(last):
        return None
    from sklearn import get_config
    from sklearn.pipeline import make_pipeline

    steps = [step for step in steps if not is_passthrough(step)]
    named = all(isinstance(name, str) for name in names)
    columns = Columns(np.arange(len(names)), list(names) if named else None)
    n_traced = 0
    for step in steps:
        try:
            traced = trace(step, columns)
        except Unsupported:
            break
        if not len(traced.sources):
            break
        columns = traced
        n_traced += 1

    front, rest = steps[:n_traced], steps[n_traced:]
    if rest and not front:
        return None
    return Split(
        final=make_pipeline(*rest, last) if rest else last,
        transform=partial(_transform, front, get_config()) if front else None,
        sources=columns.sources,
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
