"""A torch module's flat form, where its input reaches one linear layer and nothing else."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, is_instance
from gpu_pfi.data import Table
from gpu_pfi.errors import Unsupported, describe, is_out_of_memory
from gpu_pfi.models import links
from gpu_pfi.models.adapters.networks import Network, network_of
from gpu_pfi.models.forms import Head
from gpu_pfi.models.graphs.chains import as_chain
from gpu_pfi.models.graphs.operators import MIXED, PRODUCTS, is_tensor
from gpu_pfi.models.graphs.recording import Graph, parts_given, record
from gpu_pfi.models.graphs.replay import Replay, ReplayedLayers
from gpu_pfi.models.perceptrons import Chain, Later, Perceptron
from gpu_pfi.models.pipelines import Split
from gpu_pfi.models.pipelines.known import Layout
from gpu_pfi.models.readers.encoding import Encoding


class ReadModule(NamedTuple):
    form: Perceptron

    split: Split
    """What the module does to each column before its first layer."""


def module_of(model: Network) -> Any:
    return network_of(model.original) or network_of(model.original.model)


def read_module(model: Network, table: Table, n_rows: int) -> ReadModule:
    """From one call on `n_rows` rows. The form gives the module's output as it returns it.

    Raises `Unsupported` with the reason.
    """
    _require_plain(module_of(model))
    if model.outputs == {"label"}:
        raise Unsupported("the module returns labels")
    graph = _graph_of(model, table, n_rows)
    mixes = (bool((graph.sources[results[0]] == MIXED).any()) for _, results in graph.steps)
    at = next((at for at, mixed in enumerate(mixes) if mixed), None)
    if at is None or graph.steps[at].call.name not in PRODUCTS:
        raise Unsupported("the module does not first combine its columns in a linear layer")
    first, (units,) = graph.steps[at]
    read_later = [number for step in graph.steps[at + 1 :] for number in step.call.slots()]
    if min([graph.output, *read_later]) < units:
        raise Unsupported("the module's input also goes around its first layer")
    floats = graph.tensors[units], graph.tensors[graph.output]
    if floats[0].ndim != 2:
        raise Unsupported("the module's first layer does not give a matrix of rows and units")
    if not all(each.is_floating_point() for each in floats):
        raise Unsupported("the module's layers do not give floats")
    if graph.tensors[graph.output].itemsize > min(
        each.itemsize for each in graph.tensors[units:] if each.is_floating_point()
    ):
        raise Unsupported("the module computes in float32 and returns float64")
    (entering,) = first.slots()
    front = Replay(graph, graph.steps[:at], range(graph.n_inputs), entering)
    layout = Layout(graph.sources[entering][0].numpy(), is_source=True)
    split = Split(None, partial(_transform, _calling(model, partial(_replay, front))), layout)
    return ReadModule(_form(graph, at), split)


def _require_plain(module: Any) -> None:
    """A hook may do more than compute, such as count or log, and a compiler hides its operators."""
    shared = sys.modules["torch.nn.modules.module"]
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        raise Unsupported("torch has a global forward hook")
    for part in module.modules():
        if part._forward_hooks or part._forward_pre_hooks:
            raise Unsupported(f"the module's {type(part).__name__} has a forward hook")
        is_compiled = hasattr(part, "_orig_mod") or getattr(part, "_compiled_call_impl", None)
        if is_compiled or is_instance(part, "torch.jit", "ScriptModule"):
            raise Unsupported("the module is compiled or scripted")


def _calling(model: Network, function: Callable[..., Any]) -> Network:
    """The adapter with another function, which so gets the very tensors that the module would."""
    other = copy.copy(model)
    other._function = function
    return other


def _graph_of(model: Network, table: Table, n_rows: int) -> Graph:
    graphs, tables = [], [part for _, part in table.parts.values()] or [table]
    if any(part.irregular or len(part.row_shape) > 1 for part in tables):
        raise Unsupported("the features are not plain columns")

    def recording(*arguments: Any, **options: Any) -> Any:
        parts = parts_given((arguments, options))
        shapes = [part.shape if is_tensor(part) else None for part in parts]
        if shapes != [(n_rows, *part.row_shape) for part in tables]:
            raise Unsupported("the module does not get X as tensors of rows and columns")
        if parts[0].device.type not in ("cpu", "cuda"):
            raise Unsupported(f"the module is on {parts[0].device}")
        graph, returned = record(model._function, arguments, options)
        graphs.append(graph)
        return returned

    with model.predicting(), table.stack(np.arange(n_rows) % table.n_rows).swapped([]) as rows:
        _transform(_calling(model, recording), rows)
    if graphs[0].refusal:
        raise Unsupported(graphs[0].refusal)
    return graphs[0]


def _replay(front: Replay, *arguments: Any, **options: Any) -> Any:
    parts = parts_given((arguments, options))
    return front([part.clone() if front.writes else part for part in parts])


def _transform(model: Network, rows: Any) -> Array:
    try:
        return model._call(rows)
    except Exception as error:
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        # An error of the module's own comes again from the stacked engine.
        raise Unsupported(f"the module could not be traced ({describe(error)})") from None


def _form(graph: Graph, at: int) -> Perceptron:
    steps, output = graph.steps[at:], graph.tensors[graph.output]
    later: Later
    if chain := as_chain(graph, steps):
        (first, *layers), link = chain
        later = Chain(tuple(layers))
    else:
        later = ReplayedLayers(graph, steps)
        first, layers, link = later.first, [], links.identity
    if not all(np.isfinite(each).all() for layer in (first, *layers) for each in layer[1:]):
        raise Unsupported("the module holds values that are not finite")
    head = Head(np.float32 if output.itemsize == 4 else np.float64, link)
    encode = Encoding(dtype=np.float64)
    return Perceptron(first.weights, first.bias, later, output[0].numel(), head, encode)
