"""Cutting a pipeline after the steps at its start that work column by column."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.models.pipelines.known import Layout, Step, columnwise_start, layout_of, steps_of

Transform: TypeAlias = Callable[[Any], Any]

# KBinsDiscretizer changes itself while it transforms, and a user's tokenizer may too.
_TRANSFORMING = threading.RLock()


@dataclass(frozen=True)
class Split:
    """A model that predicts as `final` does on `transform(rows)`."""

    final: Any
    """The last estimator, or a pipeline of the steps from the first one that mixes columns."""

    transform: Transform | None
    """Raw rows to what `final` takes; None if it takes them as they are. It treats rows
    independently, never writes to them, and may be called from several threads."""

    layout: Layout
    """Of the transformed columns. `ownership.find_owners` finds out the rest."""

    reason: str | None = None
    """Which step keeps `final` from being the last estimator alone, and why."""


def split_pipeline(model: object, names: Sequence[Hashable]) -> Split | None:
    """Split a pipeline, search or frozen estimator; None if it is none of these.

    `names` are the names of X's columns, or their positions.
    """
    *steps, last = steps_of(model) or [Step("", model)]
    if last.fitted is model:
        return None
    from sklearn.pipeline import Pipeline

    count, reason = columnwise_start(steps)
    return Split(
        final=Pipeline([*steps[count:], last]) if reason else last.fitted,
        transform=transform_of(steps[:count]) if count else None,
        layout=layout_of(steps[:count], len(names)),
        reason=reason,
    )


def transform_of(steps: Sequence[Step], copies: bool = True) -> Transform:
    """What runs these steps in turn, from any thread. It `copies` the rows that it is given."""
    from sklearn import get_config

    return partial(_transform, steps, get_config(), copies and bool(steps))


def private_copy(rows: Any) -> Any:
    """Frames with no `copy` are immutable."""
    if isinstance(rows, np.ndarray):
        return rows.copy(order="K")
    return rows.copy() if hasattr(rows, "copy") else rows


def _transform(steps: Sequence[Step], config: dict[str, Any], copies: bool, rows: Any) -> Any:
    from sklearn import config_context

    rows = private_copy(rows) if copies else rows  # Steps with copy=False write to their input.
    # scikit-learn's settings, such as its output container, belong to the caller's thread.
    with _TRANSFORMING, config_context(**config):
        for step in steps:
            rows = step.fitted.transform(rows)
    return rows
