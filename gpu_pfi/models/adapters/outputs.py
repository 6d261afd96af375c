"""From whatever a model returns to the arrays that `Output` describes."""

import dataclasses
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, on_gpu, to_current_gpu, to_host
from gpu_pfi.data.conversion import as_array
from gpu_pfi.errors import NoClass
from gpu_pfi.models import links

_RANGE_SLACK = 1e-6  # Rounding in float32 can take a probability this far past 0 or 1.
_SUM_SLACK = 0.01  # Probabilities in bfloat16 are this coarse.


def as_rows(returned: Any, n_rows: int, call: str) -> Array:
    """What the code `call` returned for `n_rows` rows, as an array of shape (n_rows, ...)."""
    array = returned
    if type(array) is not np.ndarray or array.dtype.kind != "f":  # Cheap models skip this.
        if returned is None or _first_part(returned) is not None:
            kind = "None" if returned is None else f"a {type(returned).__name__}"
            raise TypeError(
                f"The model returned {kind}, not an array with {_wanted(n_rows)}. "
                f"{_forward_remedy(returned, call)}"
            )
        array = as_array(returned)
        if on_gpu(array):  # The model may live on another GPU.
            array = to_current_gpu(array)
    if n_rows == 1 and array.ndim < 2 and array.shape != (1,):
        return array.reshape(1, -1)  # The model has squeezed away the axis of rows.
    if array.ndim == 0 or len(array) != n_rows:
        raise _wrong_shape(array.shape, n_rows, returned, call)
    return array


def as_columns(returned: Any, n_rows: int, call: str) -> Array:
    """The same with shape (n_rows, k), for output that may have no more dimensions."""
    array = as_rows(returned, n_rows, call)
    if array.ndim > 2 and sum(size != 1 for size in array.shape[1:]) > 1:
        raise _wrong_shape(array.shape, n_rows, returned, call)
    return array.reshape(n_rows, -1)


def _wanted(n_rows: int) -> str:
    return f"one prediction for each row, of shape ({n_rows},) or ({n_rows}, k)"


def _wrong_shape(shape: tuple[int, ...], n_rows: int, returned: Any, call: str) -> ValueError:
    own_loss = " Scores of more dimensions need a torch loss as the metric, or output='value'."
    return ValueError(
        f"The model returned shape {shape} for {n_rows} rows. It must return {_wanted(n_rows)}. "
        f"{_forward_remedy(returned, call)}{own_loss * (len(shape) > 2 and shape[0] == n_rows)}"
    )


def _first_part(returned: Any) -> str | None:
    """The code that takes the likeliest part from several outputs; None for a single output."""
    if isinstance(returned, Mapping):
        return f"[{_likeliest(returned, '...')!r}]"
    if dataclasses.is_dataclass(returned):
        parts = {each.name: getattr(returned, each.name) for each in dataclasses.fields(returned)}
        return f".{_likeliest(parts, 'name')}"
    if isinstance(returned, tuple):
        return f"[{_likeliest(dict(enumerate(returned)), 0)}]"
    # A list of numbers is one output. A list of tensors with a row for each row of X is several.
    is_listed = isinstance(returned, list) and returned and hasattr(returned[0], "requires_grad")
    return "[0]" if is_listed and returned[0].ndim > 1 else None


def _likeliest(parts: Mapping[Any, Any], default: Any) -> Any:
    """Models often put a loss or None first, so the first part with rows is taken."""
    with_rows = (key for key, part in parts.items() if getattr(part, "ndim", 0))
    return next(with_rows, next(iter(parts), default))


def _forward_remedy(returned: Any, call: str) -> str:
    part = _first_part(returned)
    return (
        "Say how to get the predictions, as in "
        f"gpu_pfi.Predictor(model, forward=lambda model, X: {call + part if part else '...'})."
    )


def as_numbers(columns: Array, *, copy: bool) -> Array:
    """The columns as float32 or float64. Copy if the model may return its input or reuse memory."""
    try:
        kind = columns.dtype.kind
        if kind not in "biufO":
            raise TypeError(columns.dtype)
        narrow = kind == "f" and columns.itemsize <= 4
        return columns.astype(np.float32 if narrow else np.float64, copy=copy)
    except (TypeError, ValueError):
        raise ValueError(
            f"The model returned {columns.dtype} values such as {to_host(columns[0]).item(0)!r} "
            "where real numbers are needed. For class labels, use a metric such as 'accuracy'."
        ) from None


def check_width(scores: Array, classes: HostArray) -> None:
    """Raise ValueError unless scores have a column for each class, or one for two classes."""
    width = scores.shape[1]
    if width != len(classes) and (width, len(classes)) != (1, 2):
        raise ValueError(
            f"The model returned {width} column(s) for {len(classes)} classes. It must return one "
            "for each class or, with two classes, a lone one for the second."
        )


def check_probabilities(probabilities: Array, *, sums: bool, function: str) -> None:
    """Raise ValueError unless the values lie in [0, 1] and, with `sums`, each row adds up to 1.

    NaN passes, because only the caller can name the feature whose shuffle caused it.
    """
    remedy = f"If they are logits, pass gpu_pfi.Predictor({function}, output='logit')."
    low, high = float(probabilities.min()), float(probabilities.max())
    if low < -_RANGE_SLACK or high > 1 + _RANGE_SLACK:
        raise ValueError(
            f"The model's probabilities run from {low:.4g} to {high:.4g}, outside [0, 1]. {remedy}"
        )
    if sums and probabilities.shape[1] > 1:
        gap = float(abs(probabilities.sum(axis=1) - 1).max())
        if gap > _SUM_SLACK:
            raise ValueError(
                f"The model's probabilities do not sum to 1: a row is off by {gap:.4g}. {remedy}"
            )


def as_decision(scores: Array) -> Array:
    """Two classes' scores become one column, their difference, which is what ranks the rows."""
    return scores[:, 1:] - scores[:, :1] if scores.shape[1] == 2 else scores


def logits_to_probabilities(logits: Array) -> Array:
    return (links.sigmoid if logits.shape[1] == 1 else links.softmax)(logits.copy())


def first_largest(scores: Array, threshold: float, multilabel: bool = False) -> Array:
    """The labels that scores imply. A target's lone column gives its second class above
    `threshold`."""
    lone = multilabel or scores.shape[1] == 1
    return (scores > threshold if lone else scores.argmax(axis=1)[:, None]).astype(np.int32)


def check_no_nan(scores: Array) -> None:
    """Check scores that are about to become labels, since a label would hide a NaN."""
    if (missing := namespace(scores).isnan(scores)).any():
        error = NoClass("The model predicted NaN, from which no class follows.")
        error.row = int(missing.any(axis=1).argmax())
        raise error


def positions_in(classes: HostArray, labels: Array, remedy: str) -> Array:
    """The int32 position of each label in `classes`."""
    kinds = {classes.dtype.kind, labels.dtype.kind}
    if kinds <= set("biuf") or kinds == {"U"}:
        xp = namespace(labels)
        order = np.argsort(classes).astype(np.int32)
        ascending = xp.asarray(classes[order].astype(np.result_type(classes, labels.dtype)))
        ranks = xp.searchsorted(ascending[:-1], labels.astype(ascending.dtype, copy=False))
        positions, unknown = xp.asarray(order)[ranks], ascending[ranks] != labels
    else:
        labels = to_host(labels)
        known = {label: position for position, label in enumerate(classes.astype(object))}
        found = map(known.get, labels.astype(object).ravel(), repeat(-1))
        positions = np.fromiter(found, np.int32, labels.size).reshape(labels.shape)
        unknown = positions < 0
    if unknown.any():
        raise ValueError(
            f"The model predicted {to_host(labels[unknown]).item(0)!r}, which is not one of the "
            f"classes {listing(classes.tolist())}. {remedy}"
        )
    return positions


def listing(items: list[Any]) -> str:
    """The first few items, for a message."""
    more = f", and {len(items) - 8} more" if len(items) > 8 else ""
    return f"[{', '.join(map(repr, items[:8]))}{more}]"
