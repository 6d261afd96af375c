"""Fewer passes over memory for the later layers that torch runs again."""

import sys
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.models.graphs.chains import as_line, dense_layer
from gpu_pfi.models.graphs.operators import Call, Slot
from gpu_pfi.models.graphs.recording import Graph, Step

MATRIX_PRODUCTS = {"addmm", "mm"}
_IN_PLACE = {"add", "elu", "gelu", "leaky_relu", "mul", "relu", "sigmoid", "silu", "tanh"}


def fused(graph: Graph, steps: Sequence[Step]) -> list[Step]:
    """Scalings, such as BatchNorm, go into the products beside them, and a product's result is
    overwritten by the one step that reads it."""
    readers = Counter([graph.output, *(n for step in steps for n in step.call.slots())])
    made: list[Step] = []
    for step in steps:
        follows = made and readers[made[-1].results[0]] == 1
        if follows and (one := _as_one_product(graph, made[-1], step)):
            made[-1] = one
        else:
            made.append(step)
    spare: set[int] = set()
    for at, (call, results) in enumerate(made):
        if writing := _in_place(graph, call, results[0], spare):
            made[at] = Step(writing, results)
        if (writing or call.name in MATRIX_PRODUCTS) and readers[results[0]] == 1:
            spare.add(results[0])
    return made


def _as_one_product(graph: Graph, first: Step, second: Step) -> Step | None:
    given = first.call.slots()
    if len(given) != 1 or second.call.slots() != [first.results[0]] or first.call.writes:
        return None
    tensors = [graph.tensors[n] for n in (given[0], first.results[0], second.results[0])]
    if any(each.ndim != 2 or each.dtype != tensors[0].dtype for each in tensors):
        return None

    def line(call: Call, at: int) -> tuple[HostArray, HostArray] | None:
        return as_line(call, tensors[at]) if tensors[at].shape == tensors[at + 1].shape else None

    if first.call.name in MATRIX_PRODUCTS and (after := line(second.call, 1)):
        _, weights, bias = dense_layer(first.call)
        weights, bias = weights * after[0], bias * after[0] + after[1]
    elif second.call.name in MATRIX_PRODUCTS and (before := line(first.call, 0)):
        _, weights, bias = dense_layer(second.call)
        weights, bias = before[0][:, None] * weights, bias + before[1] @ weights
    else:
        return None
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):  # A mask may add infinity.
        return None
    addmm, new = sys.modules["torch"].ops.aten.addmm.default, tensors[0].new_tensor
    return Step(Call(addmm, (new(bias), Slot(given[0]), new(weights)), {}), second.results)


def _in_place(graph: Graph, call: Call, result: int, spare: set[int]) -> Call | None:
    """The call, writing to an argument that nothing else reads or shares memory with."""
    if call.name not in _IN_PLACE or call.writes:
        return None
    orders, made = [call.arguments], graph.tensors[result]
    if call.name in ("add", "mul") and len(call.arguments) == 2 and not call.options:
        orders.append(call.arguments[::-1])
    for arguments in orders:
        if isinstance(arguments[0], Slot) and arguments[0].number in spare:
            own = graph.tensors[arguments[0].number]
            if (own.shape, own.dtype) == (made.shape, made.dtype):
                overloads = getattr(sys.modules["torch"].ops.aten, f"{call.name}_")
                return Call(
                    getattr(overloads, call.operator._overloadname), arguments, call.options
                )
    return None
