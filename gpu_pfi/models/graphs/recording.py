"""Recording the operators that one call of a torch module runs on its input.

`torch.fx` would patch `nn.Module` for the whole process while it traces, and it sees neither hooks
nor what a subclass does. Modes belong to one thread, and see every operator that really runs.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from gpu_pfi.errors import Unsupported
from gpu_pfi.models.graphs.operators import (
    Call,
    Slot,
    for_any_rows,
    is_tensor,
    results_of,
    sources_after,
)

# These hand a tensor's values to Python with no operator.
_READING = {
    *("__array__", "__cuda_array_interface__", "__deepcopy__", "__dlpack__", "__format__"),
    *("__reduce_ex__", "__repr__", "_typed_storage", "apply_", "data_ptr", "map_", "numpy"),
    *("storage", "tolist", "untyped_storage"),
}


class Step(NamedTuple):
    call: Call
    results: range
    """The numbers of the tensors that it makes."""


class Graph:
    """The calls that depend on X, whose parts are the first tensors. Any other tensor in a call is
    a constant."""

    output: int

    def __init__(self, inputs: list[Any]) -> None:
        self.steps: list[Step] = []
        self.tensors, self.n_inputs = list(inputs), len(inputs)
        widths = [part[0].numel() for part in inputs]
        columns = sys.modules["torch"].arange(sum(widths), device="cpu").split(widths)
        self.sources = [
            own.reshape(1, *part.shape[1:]) for own, part in zip(columns, inputs, strict=True)
        ]
        self.refusal: str | None = None
        self._numbers = {id(part): number for number, part in enumerate(inputs)}
        self._memory = set(map(_memory_of, inputs))

    def number_of(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def add(self, call: Call, returned: Any) -> None:
        """Note the first refusal. Raised here, it would leave the user's `forward` half done."""
        try:
            if not self.refusal:
                self._add(call, returned)
        except Unsupported as reason:
            self.refusal = str(reason)

    def _add(self, call: Call, returned: Any) -> None:
        torch = sys.modules["torch"]
        if torch.Tag.nondeterministic_seeded in call.operator.tags:
            raise Unsupported("the module draws random numbers")
        call = call.mapped(self._recorded)
        if not call.slots():
            if call.writes:
                raise Unsupported("the module writes to a tensor that is not made from its input")
            return
        results = results_of(call, returned)
        call = for_any_rows(call, results)
        self.sources += sources_after(call, self.sources, results, len(self.tensors[0]))
        self.steps.append(Step(call, range(len(self.tensors), len(self.sources))))
        for result in results:
            if result.device != self.tensors[0].device:
                raise Unsupported("the module works on several devices")
            if result.is_floating_point() and result.itemsize < 4:
                raise Unsupported(f"the module computes in {result.dtype}")
            self._numbers[id(result)] = len(self.tensors)
            self._memory.add(_memory_of(result))
            self.tensors.append(result)

    def _recorded(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if (number := self.number_of(value)) is not None:
            return Slot(number)
        if not is_tensor(value):
            return value
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise Unsupported("the module holds a special kind of tensor")
        if value.numel() and _memory_of(value) in self._memory:
            raise Unsupported("the module reads its input's memory through another tensor")
        return value.detach()


def _memory_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def parts_given(arguments: Any) -> list[Any]:
    """The tensors, or whatever else, within nested tuples and dicts."""
    return list(import_module("torch.utils._pytree").tree_leaves(arguments))


def record(function: Callable[..., Any], arguments: Any, options: Any) -> tuple[Graph, Any]:
    """Call `function` on copies of these tensors. Returns its graph, and what it returned."""
    torch, tree_map = sys.modules["torch"], import_module("torch.utils._pytree").tree_map
    # Inference mode would show composite operators, in place of the few that they are made of.
    with torch.inference_mode(False), torch.no_grad():
        arguments, options = tree_map(torch.clone, (arguments, options))
        graph = Graph(parts_given((arguments, options)))
        with _watching(graph):
            returned = function(*arguments, **options)
    number = graph.number_of(returned)
    if number is None:
        graph.refusal = graph.refusal or "the module's output is not traced to its input"
    graph.output = number or 0
    return graph, returned


@contextmanager
def _watching(graph: Graph) -> Iterator[None]:
    operators, functions = _modes()
    # Entering a dispatch mode with `with` sets flags that all threads share.
    dispatch = import_module("torch.utils._python_dispatch")
    dispatch._push_mode(operators(graph))
    try:
        with functions(graph):
            yield
    finally:
        dispatch._pop_mode()


@cache
def _modes() -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    dispatch_mode: Any = import_module("torch.utils._python_dispatch").TorchDispatchMode
    function_mode: Any = torch.overrides.TorchFunctionMode

    class Operators(dispatch_mode):  # type: ignore[misc]
        def __init__(self, graph: Graph) -> None:
            super().__init__()
            self.graph = graph

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # It would import the compiler, which takes seconds.

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Otherwise a compiled function that it meets is never compiled again.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            returned = func(*args, **kwargs or {})
            with torch._C.DisableTorchFunction():
                self.graph.add(Call(func, tuple(args), kwargs or {}), returned)
            return returned

    class Functions(function_mode):  # type: ignore[misc]
        def __init__(self, graph: Graph) -> None:
            super().__init__()
            self.graph = graph

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if args and not torch.compiler.is_compiling():
                name = getattr(func, "__name__", "")
                name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
                if name in _READING and self.graph.number_of(args[0]) is not None:
                    self.graph.refusal = (
                        self.graph.refusal or f"the module calls {name} on a tensor"
                    )
            return func(*args, **kwargs or {})

    return Operators, Functions
