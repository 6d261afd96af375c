"""The torch operators that are known to treat each row on its own, and what they do with columns.

Each tensor that depends on X has sources: a tensor of its shape but for one row, which holds the
column of X that each value is made from.
"""

import sys
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple

from gpu_pfi.errors import Unsupported

MIXED = -1
"""The source of a value that several columns make."""

PRODUCTS = {"addmm": 1, "mm": 0, "mv": 0}
"""With the place of the rows among their arguments. The weights come next."""

RESHAPES = {"_unsafe_view", "squeeze", "unsqueeze", "view"}
COPIES = {"_to_copy", "alias", "clone", "detach"}
BATCH_NORMS = {"cudnn_batch_norm", "native_batch_norm"}

# These work value by value, but not every release of torch gives them its `pointwise` tag.
_UNTAGGED = {
    *("_prelu_kernel", "celu", "copy", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "mish", "relu", "silu", "softplus", "threshold"),
}
_REARRANGING = {
    *("cat", "index", "index_select", "select", "slice", "split", "split_with_sizes", "stack"),
    "unbind",
}
_ALONG_DIMENSIONS = {"_log_softmax", "_softmax", "amax", "cumsum", "glu", "mean", "sum"}
_NO_END = 1 << 62


class Slot(NamedTuple):
    """In a recorded call, it stands for the tensor of this number, which depends on X."""

    number: int


class Call(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        """Without the mark of working in place."""
        return str(self.operator.overloadpacket.__name__).removesuffix("_")

    @property
    def writes(self) -> bool:
        return bool(self.operator._schema.is_mutable)

    def leaves(self) -> Iterator[Any]:
        for each in *self.arguments, *self.options.values():
            yield from each if isinstance(each, list) else [each]

    def slots(self) -> list[int]:
        return [leaf.number for leaf in self.leaves() if isinstance(leaf, Slot)]

    def mapped(self, change: Callable[[Any], Any]) -> "Call":
        def changed(each: Any) -> Any:
            return list(map(change, each)) if isinstance(each, list) else change(each)

        options = {name: changed(each) for name, each in self.options.items()}
        return Call(self.operator, tuple(map(changed, self.arguments)), options)

    def run(self, tensors: Any) -> list[Any]:
        """With `tensors[number]` for each slot."""
        filled = self.mapped(lambda leaf: tensors[leaf.number] if isinstance(leaf, Slot) else leaf)
        return results_of(self, self.operator(*filled.arguments, **filled.options))

    def argument(self, name: str) -> Any:
        for place, each in enumerate(self.operator._schema.arguments):
            if each.name == name:
                given = self.arguments[place : place + 1]
                return given[0] if given else self.options.get(name, each.default_value)
        return None


def results_of(call: Call, returned: Any) -> list[Any]:
    if call.name in BATCH_NORMS:
        return [returned[0]]  # The others are empty outside training.
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def is_tensor(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def for_any_rows(call: Call, results: list[Any]) -> Call:
    """The call with no trace of the number of rows that it was recorded on."""
    if call.name not in RESHAPES or call.writes or call.argument("dtype"):
        return call
    view = sys.modules["torch"].ops.aten.view.default
    return Call(view, (call.arguments[0], [-1, *results[0].shape[1:]]), {})


def sources_after(call: Call, sources: list[Any], results: list[Any], n_rows: int) -> list[Any]:
    """The sources of a call's results. Raises `Unsupported` unless it keeps the rows apart."""
    if any(isinstance(result, Number) for result in results):
        raise Unsupported("the module reads values of its input to decide what to do")
    refusal = Unsupported(
        f"the module runs {call.name!r} in a way that is not known to treat each row on its own"
    )
    if not all(is_tensor(result) and result.shape[:1] == (n_rows,) for result in results):
        raise refusal
    shapes = [(1, *result.shape[1:]) for result in results]
    found = _sources(call, sources, shapes)
    if found is None or [tuple(each.shape) for each in found] != shapes:
        raise refusal
    if call.writes:
        # Other views of the tensor change with it, and they keep the sources that they had.
        target = call.arguments[0]
        if "out" in call.options or not isinstance(target, Slot):
            raise refusal
        if not found[0].equal(sources[target.number]):
            raise Unsupported("the module overwrites its input with values of other columns")
    return found


def _sources(call: Call, sources: list[Any], shapes: list[Any]) -> list[Any] | None:
    torch, name, first = sys.modules["torch"], call.name, call.arguments[0]
    inputs = [sources[number] for number in call.slots()]
    if name in _UNTAGGED or name in COPIES or torch.Tag.pointwise in call.operator.tags:
        return _value_by_value(call, inputs, shapes)
    if name in ("cat", "stack"):
        return call.run(sources) if len(inputs) == len(first) else None
    if len(inputs) > 1:
        return None
    (own,), mixed = inputs, [torch.full(shape, MIXED, device="cpu") for shape in shapes]
    if name == "embedding" and isinstance(call.arguments[1], Slot):
        return [own[..., None].expand(shapes[0]).contiguous()]
    if name in PRODUCTS and isinstance(call.arguments[PRODUCTS[name]], Slot):
        return mixed if name != "addmm" or first.ndim < 2 else None
    if not isinstance(first, Slot):
        return None
    if name == "view" and not call.argument("dtype"):
        return [own.reshape(shapes[0])]
    if name in BATCH_NORMS:
        return None if call.argument("training") else [own]
    if name == "native_layer_norm":
        return mixed if len(call.argument("normalized_shape")) < own.ndim else None
    dimensions = call.argument("dim")
    dimensions = [dimensions] if isinstance(dimensions, int) else dimensions or [0]
    spares_rows = all(each % own.ndim for each in dimensions)
    if name in _ALONG_DIMENSIONS:
        return mixed if spares_rows else None
    if name == "index":
        spares_rows = call.argument("indices")[0] is None
    elif name == "slice" and not spares_rows:
        spares_rows = not call.argument("start") and (call.argument("end") or _NO_END) >= _NO_END
    if name in _REARRANGING and spares_rows:
        return call.mapped(lambda leaf: leaf.cpu() if is_tensor(leaf) else leaf).run(sources)
    return None


def _value_by_value(call: Call, inputs: list[Any], shapes: list[Any]) -> list[Any] | None:
    shape, own = shapes[0], inputs[0]
    constants = [leaf for leaf in call.leaves() if is_tensor(leaf)]
    # Broadcasting must pair rows with rows, and give every row the same constants.
    if any(each.ndim != len(shape) for each in inputs):
        return None
    if any(each.ndim == len(shape) and len(each) > 1 for each in constants):
        return None
    for other in inputs[1:]:
        own = own.where(own == other, MIXED)
    return [own.expand(shape).contiguous()] * len(shapes)
