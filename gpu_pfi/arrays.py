"""Recognising foreign objects and arrays without importing their libraries."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

HostArray: TypeAlias = NDArray[Any]


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` against classes of a module that only the caller may have imported."""
    loaded = sys.modules.get(module)
    return isinstance(value, tuple(getattr(loaded, name, ()) for name in names))


def on_gpu(array: object) -> bool:
    return is_instance(array, "cupy", "ndarray")


def namespace(array: object) -> Any:
    """The module, NumPy or CuPy, whose functions take this array."""
    return sys.modules["cupy"] if on_gpu(array) else np


def to_host(array: Array) -> HostArray:
    return np.asarray(array.get() if on_gpu(array) else array)


def beside(array: Array, other: object) -> Array:
    """`array`, moved if need be to the side, host or GPU, that `other` is on."""
    return namespace(other).asarray(array) if on_gpu(other) else to_host(array)
