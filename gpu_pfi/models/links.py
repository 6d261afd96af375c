"""Functions from margins, shaped (variants, outputs, rows), to predictions. They work in place."""

import numpy as np

from gpu_pfi.arrays import Array, namespace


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
