"""Finding the torch modules that a function or an object holds, without calling it."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from gpu_pfi.backend.arrays import is_instance

# Enough for an ensemble in a pipeline behind a decorated method, in a few milliseconds. The search
# goes breadth first, so these limits cut off only what is far from the model.
_MOST_STEPS = 8
_MOST_OBJECTS = 10_000
_MOST_ITEMS = 256

# No user's module is among the globals or class attributes of these.
_LIBRARIES = sys.stdlib_module_names | {
    *("catboost", "cudf", "cuml", "cupy", "gpu_pfi", "lightgbm", "lightning", "numba", "numpy"),
    *("pandas", "polars", "pyarrow", "scipy", "sklearn", "torch", "xgboost"),
}
_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def modules_within(root: object) -> list[Any]:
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
                for held in _held_by(value):
                    if type(held) not in _PLAIN and id(held) not in seen:
                        seen[id(held)] = held
                        queue.append((held, steps + 1))
    return found


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        return _held_by_function(value)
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


def _held_by_function(function: FunctionType) -> Iterator[Any]:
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
