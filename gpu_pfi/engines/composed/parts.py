"""A wrapper as its parts, and the last piece that makes its predictions from theirs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_host
from gpu_pfi.engines.base import Predictions, WrapperRefusal
from gpu_pfi.models import Model, Output, adapt

Outputs: TypeAlias = frozenset[Output]
Convert: TypeAlias = Callable[[Any], Any]
"""From rows in one container to the same rows in another. It keeps the columns apart."""

REACH = 2e-6
"""Within this share of a value, a part's engine may be on another side of it than the part is."""


class Part(NamedTuple):
    name: str
    """How a user would reach it in the wrapper."""

    model: Model
    outputs: Outputs

    take: Convert | None = None
    columns: HostArray | None = None
    """What makes its input, and the column of X that each column of that comes from."""


class Combined(NamedTuple):
    predictions: Predictions

    lead: Array | None = None
    """(variants, 1, rows): how far each label is from a tie, where rounding could decide one."""

    unsure: Array | None = None
    """(variants, parts, rows): where a part's rounding could make every output jump."""


Combine: TypeAlias = Callable[..., Combined]
"""Takes a list of each part's `Predictions`, which it must not write to."""


class Composition(NamedTuple):
    parts: list[Part]

    combine: Combine | None
    """None where the predictions are those of the only part."""

    convert: Convert | None = None
    """What the wrapper does to X before any part sees it."""

    calls: bool = False
    """Whether `combine` calls the model's own code, on the host."""

    known: bool = True
    """Whether `combine` is known to treat rows independently, and to be safe in threads."""

    passthrough: bool = False
    """Whether `combine` also takes the shuffled rows, one variant after another."""

    literal: Combine | None = None
    """For the parts' own predictions, where `combine` does not round just as the model does."""

    bytes_kept: int = 0
    """What `combine` keeps in each thread, for each prediction of its largest call."""

    splits_ties: str | None = None
    """Why the model's own rounding orders rows that `combine` ties, which a ranking would show."""


def part(name: str, estimator: Any, outputs: Iterable[Output], **selection: Any) -> Part:
    model, outputs = adapt(estimator), frozenset(outputs)
    if model.task is None and outputs == {"value"}:
        model = model.infer_task(outputs, None, None)
    if not outputs <= model.outputs or (model.classes is None and outputs != {"value"}):
        wanted = " and ".join(sorted(outputs))
        raise WrapperRefusal(f"its part {name} does not declare a {wanted} output with its classes")
    return Part(name, model, outputs, **selection)


def first_output(estimator: Any, *choices: Output) -> Output:
    """The first of these scores that an estimator has the method for, or else the last."""
    methods = {"probability": "predict_proba", "decision": "decision_function"}
    return next((each for each in choices[:-1] if hasattr(estimator, methods[each])), choices[-1])


def require_classes(parts: list[Part], classes: Any) -> None:
    for each in parts:
        if not np.array_equal(np.asarray(each.model.classes), classes):
            raise WrapperRefusal(f"its part {each.name} has other classes than the whole")


def both_classes(probabilities: Array) -> Array:
    """With a column for each class, where a lone one stood for the second of two."""
    if probabilities.shape[1] > 1:
        return probabilities
    return namespace(probabilities).concatenate([1 - probabilities, probabilities], axis=1)


def average(arrays: list[Array], weights: Any = None) -> Array:
    """In the order and the dtype of `numpy.average`, whose rounding decides a tied vote."""
    dtype = np.result_type(*(each.dtype for each in arrays))
    total = namespace(arrays[0]).zeros(arrays[0].shape, dtype if weights is None else np.float64)
    for number, each in enumerate(arrays):
        total += each if weights is None else each.astype(np.float64, copy=False) * weights[number]
    total /= len(arrays) if weights is None else float(np.sum(weights))
    return total


def mean_probability(
    arrays: list[Array], outputs: Outputs, literal: bool, weights: Any = None
) -> Combined:
    """With `literal`, even the first of two classes has its own mean, as in the model."""
    if (literal and "label" in outputs) or any(each.shape[1] > 1 for each in arrays):
        arrays = [both_classes(each) for each in arrays]
    mean = arrays[0] if len(arrays) == 1 and weights is None else average(arrays, weights)
    is_lone = mean.shape[1] == 1 and "label" in outputs
    return with_labels({"probability": mean}, mean - 0.5 if is_lone else mean, outputs)


def with_labels(predictions: Predictions, scores: Array, outputs: Outputs) -> Combined:
    """Add the first class of the largest score. A lone score gives the second class above 0."""
    if "label" not in outputs:
        return Combined(predictions)
    if scores.shape[1] == 1:
        return Combined(predictions | {"label": (scores > 0).astype(np.int32)}, abs(scores))
    xp, pair = namespace(scores), (scores[:, :1], scores[:, 1:2])
    labels, best, second = (
        (pair[1] > pair[0]).astype(np.int32),
        xp.maximum(*pair),
        xp.minimum(*pair),
    )
    for position in range(2, scores.shape[1]):
        rival = scores[:, position : position + 1]
        xp.maximum(labels, (rival > best) * np.int32(position), out=labels)
        xp.maximum(second, xp.minimum(best, rival), out=second)
        xp.maximum(best, rival, out=best)
    return Combined(predictions | {"label": labels}, best - second)


def as_rows(values: Array) -> HostArray:
    """From (variants, outputs, rows) on the device to (variants x rows, outputs) on the host."""
    return to_host(values).transpose(0, 2, 1).reshape(-1, values.shape[1])


def as_tile(rows: Any, like: Array) -> Array:
    """The reverse, for the variants and the device of `like`."""
    shaped = np.asarray(rows).reshape(len(like), like.shape[2], -1).transpose(0, 2, 1)
    return namespace(like).asarray(shaped)
