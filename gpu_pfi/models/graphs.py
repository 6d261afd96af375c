"""What an exported or traced torch module has fixed for good: its mode and its batch size."""

import sys
from collections.abc import Iterator
from typing import Any

from gpu_pfi.backend.arrays import is_instance

_Call = tuple[str, dict[str, Any]]
"""An operator's name, and its arguments by name."""


def check_not_recorded_in_training(module: Any) -> None:
    for name, arguments in _recorded_calls(module):
        if _trains(arguments):
            raise ValueError(
                f"model was exported or traced in training mode, so its {name} would act as in "
                "training and eval() cannot change that. Call eval() on the original module and "
                "export or trace it again, or pass the original."
            )


def fixed_input_shape(module: Any) -> tuple[int, ...] | None:
    """The shape of an exported module's one input, if it takes no other number of rows."""
    inputs = [node.meta.get("val") for node in _fx_nodes(module) if node.op == "placeholder"]
    shape = getattr(inputs[0], "shape", ()) if len(inputs) == 1 else ()
    return tuple(shape) if shape and isinstance(shape[0], int) else None


def _trains(arguments: dict[str, Any]) -> bool:
    def is_positive(name: str) -> bool:
        return isinstance(arguments.get(name), float) and arguments[name] > 0

    # The flag is also set where it does nothing, as in an LSTM without dropout.
    flagged = any(arguments.get(name) is True for name in ("train", "training", "use_input_stats"))
    random = any(map(is_positive, ("p", "dropout", "upper")))
    tracks = arguments.get("running_mean") is not None
    return (flagged and (random or tracks)) or is_positive("dropout_p")


def _recorded_calls(module: Any) -> Iterator[_Call]:
    if is_instance(module, "torch.jit", "ScriptModule") and hasattr(module, "inlined_graph"):
        yield from _script_calls(module.inlined_graph)
        return
    for node in _fx_nodes(module):
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in schema.arguments] if schema else []
        if getattr(node.target, "__name__", None) == "batch_norm":  # of torch.nn.functional
            names = ["input", "running_mean"]
        name = getattr(node.target, "__name__", str(node.target))
        yield name, dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    for child in module.children():
        yield from _recorded_calls(child)


def _fx_nodes(module: Any) -> list[Any]:
    if is_instance(module, "torch.jit", "ScriptModule"):
        return []
    graph = getattr(module, "graph", None)
    return list(graph.nodes) if is_instance(graph, "torch.fx", "Graph") else []  # type: ignore[union-attr]


def _script_calls(graph: Any) -> Iterator[_Call]:
    """A scripted module reads its mode when it runs, so only a traced one has constant flags."""
    parse_schema = sys.modules["torch"]._C.parse_schema
    for node in graph.nodes():
        if node.kind().startswith("aten::") and "(no schema)" not in node.schema():
            names = [argument.name for argument in parse_schema(node.schema()).arguments]
            values = [
                value.toIValue() if value.node().kind() == "prim::Constant" else value
                for value in node.inputs()
            ]
            yield node.kind(), dict(zip(names, values, strict=False))
