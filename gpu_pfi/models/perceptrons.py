"""The flat form of a network: a first layer that is linear in the columns, and what follows it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace
from gpu_pfi.models import links
from gpu_pfi.models.forms import Encoder, Head

PASS = 10
"""About how many of a matrix product's multiply-adds it takes to read and write one value."""


def relu(values: Array) -> Array:
    return namespace(values).maximum(values, 0, out=values)


def tanh(values: Array) -> Array:
    return namespace(values).tanh(values, out=values)


class Later(Protocol):
    """All that follows a network's first layer, which treats each row on its own."""

    @property
    def work(self) -> int:
        """What a row costs, in multiply-adds."""

    @property
    def own_work(self) -> int:
        """What it costs the model itself."""

    @property
    def width(self) -> int:
        """The most values that it holds at once for a row."""

    def shifted(self, own: Array, changes: Array, weights: Array, scratch: Array) -> Array:
        """The margins, (variants x rows, outputs), of the first layer's `own + changes @ weights`.

        Those are shaped (rows, units), (variants, rows, columns) and (variants, columns, units).
        `scratch` is shaped like their result.
        """


class Layer(NamedTuple):
    """`activation(values) @ weights + bias`. The activation may work in place."""

    activation: Callable[[Array], Array]
    weights: Array
    bias: Array


@dataclass(frozen=True)
class Chain:
    """Dense layers, one after another."""

    layers: tuple[Layer, ...]

    @property
    def work(self) -> int:
        # NumPy takes about as long over tanh or exp as over eight plain passes.
        return sum(
            weights.size + len(weights) * PASS * (2 if activation in (relu, links.identity) else 9)
            for activation, weights, _ in self.layers
        )

    @property
    def own_work(self) -> int:
        return self.work

    @property
    def width(self) -> int:
        return 2 * max((len(layer.bias) for layer in self.layers), default=0)

    def converted(self, convert: Callable[[Array], Array]) -> "Chain":
        return Chain(tuple(Layer(a, convert(w), convert(b)) for a, w, b in self.layers))

    def shifted(self, own: Array, changes: Array, weights: Array, scratch: Array) -> Array:
        xp = namespace(own)
        (xp.multiply if changes.shape[2] == 1 else xp.matmul)(changes, weights, out=scratch)
        scratch += own
        return self(scratch.reshape(-1, own.shape[1]))

    def __call__(self, values: Array) -> Array:
        """It uses up `values`."""
        for activation, weights, bias in self.layers:
            values = activation(values.astype(weights.dtype, copy=False)) @ weights
            values += bias
        return values


@dataclass(frozen=True)
class Perceptron:
    """`margin = later(encode(X) @ weights + bias)`."""

    weights: HostArray
    """(columns, units), in the dtype that the model holds them in."""

    bias: HostArray
    later: Later
    n_outputs: int
    head: Head
    encode: Encoder

    @property
    def base(self) -> HostArray:
        """The last layer adds its own constant."""
        return np.zeros(self.n_outputs)
