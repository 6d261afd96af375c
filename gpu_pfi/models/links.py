"""Functions from margins, shaped (variants, outputs, rows), to predictions. They work in place."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpu_pfi.backend.arrays import Array, namespace


def identity(margins: Array) -> Array:
    return margins


def exponential(margins: Array) -> Array:
    return namespace(margins).exp(margins, out=margins)


def sigmoid(margins: Array) -> Array:
    xp = namespace(margins)
    with np.errstate(over="ignore"):
        xp.exp(xp.negative(margins, out=margins), out=margins)
    margins += 1
    return xp.divide(1, margins, out=margins)


def softmax(margins: Array) -> Array:
    margins -= margins.max(axis=1, keepdims=True)
    namespace(margins).exp(margins, out=margins)
    margins /= margins.sum(axis=1, keepdims=True)
    return margins


def step(margins: Array) -> Array:
    margins[...] = margins > 0
    return margins


def sorted_outputs(margins: Array) -> Array:
    return namespace(margins).sort(margins, axis=1)


def signed_square(margins: Array) -> Array:
    margins *= abs(margins)
    return margins


def softplus(margins: Array) -> Array:
    return namespace(margins).log1p(exponential(margins), out=margins)


def normalised_sigmoid(margins: Array) -> Array:
    """One-against-rest probabilities that sum to 1; equal ones where all of them underflow."""
    margins = sigmoid(margins)
    margins += margins.sum(axis=1, keepdims=True) == 0
    margins /= margins.sum(axis=1, keepdims=True)
    return margins


def scaled(link: Callable[[Array], Array], factor: float) -> Callable[[Array], Array]:
    """`link(factor * margins)`."""
    return link if factor == 1 else partial(_scale_then, link, factor)


def _scale_then(link: Callable[[Array], Array], factor: float, margins: Array) -> Array:
    margins *= factor
    return link(margins)
