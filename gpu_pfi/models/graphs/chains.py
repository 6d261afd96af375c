"""A graph's later steps as plain dense layers, where they are no more than that."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.models import links
from gpu_pfi.models.graphs.operators import BATCH_NORMS, PRODUCTS, Call, Slot, is_tensor
from gpu_pfi.models.graphs.recording import Graph, Step
from gpu_pfi.models.perceptrons import Layer, relu

_SCALINGS = {"add", "div", "mul", "neg", "rsub", "sub", *BATCH_NORMS}
_SAME_VALUES = {"alias", "clone", "detach", "view"}
_LINKS = {"sigmoid": links.sigmoid, "_softmax": links.softmax}


def dense_layer(call: Call, activation: Callable[[Array], Array] = links.identity) -> Layer:
    """A matrix product's constants, as float64 on the host."""
    weights = _on_host(call.arguments[PRODUCTS[call.name] + 1])
    weights = weights.reshape(len(weights), -1)
    if call.name != "addmm":
        return Layer(activation, weights, np.zeros(weights.shape[1]))
    bias = np.broadcast_to(_on_host(call.arguments[0]), weights.shape[1])
    return Layer(activation, weights * call.argument("alpha"), bias * call.argument("beta"))


def as_chain(
    graph: Graph, steps: Sequence[Step]
) -> tuple[list[Layer], Callable[[Array], Array]] | None:
    """The layers of steps that start with a product, and the link that ends them. Scalings, such as
    BatchNorm, are folded into the weights."""
    (first, (current,)), *others = steps
    layers, dtype = [dense_layer(first)], graph.tensors[current].dtype
    activation: Callable[[Array], Array] = links.identity
    link: Callable[[Array], Array] = links.identity
    scale, shift = np.ones(1), np.zeros(1)  # What has followed the activation so far.
    for call, results in others:
        before, after = graph.tensors[current], graph.tensors[results[0]]
        if call.slots() != [current] or after.dtype != dtype or after.ndim > 2:
            return None
        keeps_shape, is_linear = after.numel() == before.numel(), activation is links.identity
        if call.name in _SAME_VALUES or (call.name == "select" and keeps_shape):
            pass
        elif link is not links.identity:
            return None
        elif call.name in PRODUCTS:
            _, weights, bias = dense_layer(call)
            bias = bias + np.broadcast_to(shift, len(weights)) @ weights
            layers.append(Layer(activation, scale[:, None] * weights, bias))
            activation, scale, shift = links.identity, np.ones(1), np.zeros(1)
        elif call.name == "relu" and is_linear:
            activation = relu
        elif call.name in _LINKS and is_linear:
            link = _LINKS[call.name]
        elif keeps_shape and (line := as_line(call, before)):
            if is_linear:
                own, weights, bias = layers.pop()
                layers.append(Layer(own, weights * line[0], bias * line[0] + line[1]))
            else:
                scale, shift = scale * line[0], shift * line[0] + line[1]
        else:
            return None
        current = results[0]
    return (layers, link) if current == graph.output and activation is links.identity else None


def as_line(call: Call, before: Any) -> tuple[HostArray, HostArray] | None:
    """The slopes and intercepts of a call that scales and shifts each value by constants."""
    torch = sys.modules["torch"]
    if call.name not in _SCALINGS or call.argument("rounding_mode"):
        return None
    if call.name == "div" and not isinstance(call.arguments[0], Slot):
        return None
    call = call.mapped(lambda leaf: leaf.cpu().double() if is_tensor(leaf) else leaf)
    if call.name in BATCH_NORMS:
        call = call._replace(operator=torch.ops.aten.native_batch_norm.default)
    points = torch.ones((2, *before.shape[1:]), dtype=torch.float64, device="cpu")
    points[0] = 0
    at_zero, at_one = call.run({call.slots()[0]: points})[0].reshape(2, -1).numpy()
    return at_one - at_zero, at_zero


def _on_host(tensor: Any) -> HostArray:
    return np.array(tensor.cpu().numpy(), np.float64, order="C")
