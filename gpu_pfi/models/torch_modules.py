"""Finding the torch modules in a model, and holding them in eval mode while it predicts."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from gpu_pfi.backend.arrays import is_instance

# Runs in several threads may share submodules and do share generators: the first to take one saves
# its state, and the last to let go restores it. A key is a submodule's id or a device's name.
_lock = threading.RLock()
_holders: Counter[int | str] = Counter()
_saved: dict[int | str, Any] = {}

LARGEST_STATE = 1 << 24
"""In bytes. Larger tensors are tables that a call only reads, and too dear to copy at each run."""

_KIND = "shape", "dtype", "device"


class _State:
    """A submodule's mode, and the tensors that a call may change even in eval mode, as it does the
    ranges of quantisation-aware training and an embedding with `max_norm`."""

    def __init__(self, part: Any) -> None:
        torch, self._part, self.training = sys.modules["torch"], part, part.training
        # A buffer that is not persistent is a cache, which may go with attributes of the module.
        caches = part._non_persistent_buffers_set
        tensors = {name: each for name, each in part._buffers.items() if name not in caches}
        if is_instance(part, "torch.nn", "Embedding", "EmbeddingBag") and part.max_norm:
            tensors["weight"] = part._parameters.get("weight")
        self._tensors = []
        for name, each in tensors.items():
            is_plain = type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta
            if is_plain and each.layout == torch.strided:
                with suppress(NotImplementedError):  # torch cannot copy its packed dtypes.
                    if each.nbytes <= LARGEST_STATE or name not in part._buffers:
                        self._tensors.append((name, each, each.detach().clone()))

    def restore_tensors(self) -> None:
        for name, tensor, values in self._tensors:
            now = getattr(self._part, name, None)
            if any(getattr(now, key, None) != getattr(values, key) for key in _KIND):
                continue  # It has been made anew, as a cache is.
            if now is not tensor:
                setattr(self._part, name, tensor)
            if not (tensor.equal(values) or tensor.allclose(values, 0, 0, equal_nan=True)):
                tensor.data.copy_(values)


class TorchModules:
    """The torch modules that a model is or holds."""

    def __init__(self, model: object) -> None:
        self._model = model
        self._holding: set[int] = set()
        """The threads that are inside `evaluating`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has globals of its own, so it searches again."""
        return type(self), (self._model,)

    @cached_property
    def _modules(self) -> list[Any]:
        modules = _modules_within(self._model)
        for module in modules:
            _check_not_recorded_in_training(module)
        # A module is larger than its children, so this puts it before them.
        return sorted(modules, key=lambda module: -len(list(module.modules())))

    def evaluating(self) -> AbstractContextManager[object]:
        """Hold the modules in eval mode. Their modes and state, and torch's random state, are
        restored."""
        # Going through a module's parts at each of a run's calls would cost as much as a small one.
        if not self._modules or threading.get_ident() in self._holding:
            return nullcontext()
        return self._held()

    @contextmanager
    def _held(self) -> Iterator[None]:
        with _evaluating(self._modules):
            self._holding.add(thread := threading.get_ident())
            try:
                yield
            finally:
                self._holding.discard(thread)


@contextmanager
def _evaluating(modules: list[Any]) -> Iterator[None]:
    """Save the modes and generators that no other run holds, and restore those released last."""
    every = {id(part): part for module in modules for part in module.modules()}
    # A frozen TorchScript module has no mode.
    parts = [part for part in every.values() if hasattr(part, "training")]
    generators = _generators(modules)
    keys: list[int | str] = [*map(id, parts), *generators]
    with _lock:
        for part in parts:
            if id(part) not in _saved:
                _saved[id(part)] = _State(part)
        for name, generator in generators.items():
            if name not in _saved:
                _saved[name] = generator.get_state()
        _holders.update(keys)
    try:
        with _lock:
            for module in modules:
                if any(getattr(part, "training", False) for part in module.modules()):
                    _set_mode(module, False)
        yield
    finally:
        with _lock:
            _holders.subtract(keys)
            released = {key: _saved.pop(key) for key in keys if not _holders[key]}
            for key in released:
                del _holders[key]
            for part in parts:
                if id(part) in released:
                    released[id(part)].restore_tensors()
            _restore_modes(parts, released)
            for name in generators.keys() & released.keys():
                generators[name].set_state(released[name])


def _generators(modules: list[Any]) -> dict[str, Any]:
    torch = sys.modules["torch"]
    generators = {"cpu": torch.default_generator}
    for module in modules:
        for tensor in islice(chain(module.parameters(), module.buffers()), 1):
            if tensor.is_cuda:
                generators[str(tensor.device)] = torch.cuda.default_generators[tensor.device.index]
    return generators


def _set_mode(module: Any, training: bool) -> None:
    try:
        module.train(training) if training else module.eval()
    except NotImplementedError:  # It is an exported module, which reads no mode, or it holds one.
        module.training = training
        for child in module.children():
            _set_mode(child, training)


def _restore_modes(parts: list[Any], states: dict[int | str, Any]) -> None:
    free = [part for part in parts if id(part) in states]
    if len(free) == len(parts):
        # A module's own `train` may do more than set the flag. Parents come before their children.
        for part in parts:
            if part.training != states[id(part)].training:
                _set_mode(part, states[id(part)].training)
    for part in free:
        part.training = states[id(part)].training


# These limits reach an ensemble in a pipeline behind a decorated method, in a few milliseconds. The
# search goes breadth first, so they cut off only what is far from the model.
_MOST_STEPS = 8
_MOST_OBJECTS = 10_000
_MOST_ITEMS = 256

# No user's module is among the globals or class attributes of these.
_LIBRARIES = sys.stdlib_module_names | {
    *("catboost", "cudf", "cuml", "cupy", "gpu_pfi", "lightgbm", "lightning", "numba", "numpy"),
    *("pandas", "polars", "pyarrow", "scipy", "sklearn", "torch", "xgboost"),
}
_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def _modules_within(root: object) -> list[Any]:
    """The modules in closures, defaults, globals that code names, attributes and containers."""
    if "torch" not in sys.modules:
        return []
    found, seen, queue = [], {id(root): root}, deque([(root, 0)])
    while queue:
        value, steps = queue.popleft()
        with suppress(Exception):  # A proxy may raise anything when it is looked at.
            if is_instance(value, "torch.nn", "Module"):
                found.append(value)
            elif steps < _MOST_STEPS and len(seen) < _MOST_OBJECTS:
                for held in _references(value):
                    if type(held) not in _PLAIN and id(held) not in seen:
                        seen[id(held)] = held
                        queue.append((held, steps + 1))
    return found


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        return _references_function(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, ModuleType):
        return ()
    if isinstance(value, type):
        return () if _is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    held = [*getattr(value, "__dict__", {}).values(), type(value)]
    if isinstance(value, dict | list | tuple | set | frozenset):
        held += islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
    elif not _is_library(type(value).__module__):
        held += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return held


def _references_function(function: FunctionType) -> Iterator[Any]:
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents)
    names = list(_names(function.__code__))
    if not _is_library(function.__globals__.get("__name__")):
        held += map(function.__globals__.get, names)
    for value in held:
        if not issubclass(type(value), ModuleType):
            yield value
        elif not _is_library(value.__name__):
            yield from map(vars(value).get, names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


_Call = tuple[str, dict[str, Any]]
"""An operator's name, and its arguments by name."""


def _check_not_recorded_in_training(module: Any) -> None:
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
    """Whether a recorded call drops values at random or updates running statistics."""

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
        if getattr(node.target, "__name__", None) == "batch_norm":  # This one has no schema.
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
