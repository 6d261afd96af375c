"""Recognising foreign objects and arrays without importing their libraries."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

HostArray: TypeAlias = NDArray[Any]


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` against classes of a module that only the caller may have imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple([getattr(loaded, n, ()) for n in names]))


def sole_dtype(dtypes: list[Any]) -> np.dtype[Any] | None:
    """The NumPy dtype of numbers that all of a pandas frame's columns have, if there is one."""
    first = dtypes[0] if len(set(dtypes)) == 1 else None
    return first if isinstance(first, np.dtype) and first.kind in "biuf" else None


def holds_one_float_array(pandas_frame: Any) -> bool:
    return sole_dtype(pandas_frame.dtypes.tolist()) in (np.float32, np.float64)


def is_sparse(value: object) -> bool:
    return is_instance(value, "scipy.sparse", "spmatrix", "sparray")


def on_gpu(array: object) -> bool:
    return is_instance(array, "cupy", "ndarray")


def namespace(array: object) -> Any:
    """The module, NumPy or CuPy, whose functions take this array."""
    return sys.modules["cupy"] if on_gpu(array) else np


def to_host(array: Array) -> HostArray:
    if not on_gpu(array):
        return np.asarray(array)
    with on_device_of(array):
        return np.asarray(array.get())


def on_device_of(array: Array) -> AbstractContextManager[object]:
    """Makes the array's GPU the current one, which is where CuPy computes."""
    return array.device if on_gpu(array) else nullcontext()


def to_current_gpu(array: Array) -> Array:
    cupy = sys.modules["cupy"]
    if on_gpu(array) and array.device.id != cupy.cuda.Device().id:
        # CuPy's direct copy does not wait for the work that is queued on the other GPU.
        array = to_host(array)
    return cupy.asarray(array)


def to_device_of(array: Array, other: Array) -> Array:
    """`array`, moved if need be to where `other` is: the host or one of the GPUs."""
    if not on_gpu(other):
        return to_host(array)
    with on_device_of(other):
        return to_current_gpu(array)


def drop_last_bits(values: Array, count: int) -> None:
    """Round float64 values in place, so that those which differ only in their last bits tie."""
    bits = values.view(np.int64)
    bits += 1 << (count - 1)
    bits &= -1 << count
