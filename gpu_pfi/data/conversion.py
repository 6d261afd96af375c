"""The values of any container as a NumPy or CuPy array."""

import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    is_instance,
    namespace,
    on_gpu,
    sole_dtype,
    to_host,
)

_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.


def as_vector(values: Any, argument: str) -> Array:
    """Targets, weights or labels as an array of one or two dimensions, as given.

    Numbers on the current GPU stay there. Missing entries are NaN among numbers and None among
    objects. The result may share the caller's memory, so it is for reading only.
    """
    refuse_lazy(values, argument)
    if is_frame(values):
        array = _frame_values(values, argument)
    elif is_series(values):
        array = series_values(values)
    elif isinstance(values, np.ma.MaskedArray):
        array = _with_gaps(values.compressed(), np.ma.getmaskarray(values))
    else:
        array = as_array(values, argument)
        if array.dtype.kind in "OT":
            array = _marking_gaps(array.astype(object, copy=False))
            if isinstance(values, Sequence):
                array = _numbers_if_possible(array)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{argument} must have one entry or one row for each row of X, "
            f"but its shape is {array.shape}."
        )
    if on_gpu(array) and array.device.id != namespace(array).cuda.Device().id:
        return to_host(array)  # CuPy computes on the current GPU alone.
    return array


def is_frame(value: object) -> bool:
    return is_instance(value, "pyarrow", "Table") or any(
        is_instance(value, library, "DataFrame") for library in ("pandas", "polars", "cudf")
    )


def is_series(value: object) -> bool:
    return (
        _is_pandas_series(value)
        or is_instance(value, "polars", "Series")
        or is_instance(value, "pyarrow", "Array", "ChunkedArray")
        or is_instance(value, "cudf", "Series", "Index")
    )


def _is_pandas_series(value: object) -> bool:
    return is_instance(value, "pandas", "Series", "Index") or is_instance(
        value, "pandas.api.extensions", "ExtensionArray"
    )


def refuse_lazy(value: object, argument: str) -> None:
    if is_instance(value, "polars", "LazyFrame"):
        raise TypeError(f"{argument} is a lazy frame. Pass {argument}.collect().")
    if hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:  # type: ignore[attr-defined]
        raise TypeError(
            f"{argument} is a lazy Dask collection. Pass {argument}.compute(), or use "
            "gpu_pfi.integrations.dask.permutation_importance."
        )


def as_array(values: Any, argument: str) -> Array:
    """An array of any library, or nested lists, on the side it is on; a view where possible."""
    if on_gpu(values):
        return values
    if isinstance(values, np.ndarray):
        return np.asarray(values)
    if is_instance(values, "torch", "Tensor"):
        narrow = values.dtype == sys.modules["torch"].bfloat16
        return tensor_view(values.detach().float() if narrow else values, argument)
    if hasattr(values, "__dlpack_device__"):
        if values.__dlpack_device__()[0] not in _DLPACK_CUDA:
            return np.from_dlpack(values)
        import cupy

        return cupy.from_dlpack(values)
    if hasattr(values, "__cuda_array_interface__"):
        import cupy

        return cupy.asarray(values)
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return _from_lists(values, argument)
    # A frame of another library would lose its names and dtypes.
    if hasattr(values, "__array__") and not hasattr(values, "columns"):
        return np.asarray(values)
    raise TypeError(
        f"{argument} must be an array, a tensor, a list, or a frame or series of pandas, Polars, "
        f"PyArrow or cuDF; got {type(values).__name__}. Convert it to one of these."
    )


def tensor_view(tensor: Any, argument: str) -> Array:
    """A torch tensor's own memory as a NumPy or CuPy array."""
    if tensor.layout != sys.modules["torch"].strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{argument} must be a dense tensor on the CPU or on CUDA; got {tensor.layout} on "
            f"{tensor.device}. Pass {argument}.to_dense().cpu()."
        )
    plain = tensor.detach().resolve_conj().resolve_neg()
    if plain.is_cpu:
        return plain.numpy()
    import cupy

    # Both libraries order their streams on the current device only.
    with cupy.cuda.Device(plain.device.index):
        return cupy.from_dlpack(plain)


def _from_lists(values: Sequence[Any], argument: str) -> HostArray:
    # Text stays objects: NumPy would pad it to the longest, and turn numbers beside it to text.
    if len(values) and isinstance(values[0], str | bytes):
        return np.fromiter(values, object, len(values))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"The rows of {argument} differ in length. Give every row the same number of entries."
        ) from error
    return np.array(values, dtype=object) if array.dtype.kind in "US" else array


def series_values(series: Any) -> Array:
    """One column of any frame library; of CuPy for cuDF's numbers."""
    if _is_pandas_series(series):
        return _pandas_values(getattr(series, "array", series))
    if is_instance(series, "cudf", "Series", "Index"):
        return _cudf_values(sys.modules["cudf"].Series(series))
    if is_instance(series, "polars", "Series"):
        return _polars_values(series)
    return _arrow_values(series)


def _polars_values(series: Any) -> Array:
    if str(series.dtype).endswith("Int128"):  # Wider than any of NumPy's integers.
        return np.array(series.to_list(), dtype=object)
    if series.null_count():
        return _with_gaps(series.drop_nulls().to_numpy(), series.is_null().to_numpy())
    return series.to_numpy()


def _pandas_values(array: Any) -> Array:
    pandas = sys.modules["pandas"]
    if type(array) is pandas.arrays.NumpyExtensionArray:
        values = np.asarray(array)
        return _marking_gaps(values) if values.dtype == object else values
    missing = np.asarray(array.isna())
    present = array[~missing] if missing.any() else array
    if isinstance(array, pandas.Categorical):
        return _with_gaps(_pandas_values(array.categories.array)[present.codes], missing)
    return _with_gaps(np.asarray(present), missing)


def _arrow_values(array: Any) -> Array:
    array = without_views(array)
    if sys.modules["pyarrow"].types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if array.null_count:
        return _with_gaps(_arrow_values(array.drop_null()), _arrow_values(array.is_null()))
    return np.asarray(array.to_numpy(zero_copy_only=False))


def without_views(array: Any) -> Any:
    """Arrow cannot select rows of text that is held as views, which is how Polars exports it."""
    pyarrow, kind = sys.modules["pyarrow"], array.type
    if pyarrow.types.is_dictionary(kind) and kind.value_type == pyarrow.string_view():
        return array.cast(pyarrow.dictionary(kind.index_type, pyarrow.large_string(), kind.ordered))
    return array.cast(pyarrow.large_string()) if kind == pyarrow.string_view() else array


def _cudf_values(series: Any) -> Array:
    if series.dtype.name == "category":
        series = series.astype(series.dtype.categories.dtype)
    if series.dtype.kind not in "biuf":
        return series_values(series.to_arrow())
    if not series.null_count:
        return series.values
    missing = series.isna().values
    return _with_gaps(series.dropna().values, missing)


def _frame_values(frame: Any, argument: str) -> Array:
    if is_instance(frame, "pandas", "DataFrame") and sole_dtype(frame.dtypes.tolist()) is not None:
        return frame.to_numpy()
    if not frame.shape[1]:
        raise ValueError(f"{argument} has no columns.")
    if hasattr(type(frame), "iloc"):
        series = [frame.iloc[:, position] for position in range(frame.shape[1])]
    else:
        series = frame.get_columns() if is_instance(frame, "polars", "DataFrame") else frame.columns
    columns = [series_values(column) for column in series]
    if len(columns) == 1:
        return columns[0][:, None]
    numbers = stack_columns(columns)
    if numbers is not None:
        return numbers
    return _marking_gaps(np.stack([to_host(column).astype(object) for column in columns], axis=1))


def stack_columns(columns: Sequence[Array]) -> Array | None:
    """Columns of numbers as one matrix; None if no dtype holds them all exactly."""
    if any(column.dtype.kind not in "biuf" for column in columns):
        return None
    dtype = np.result_type(*{column.dtype for column in columns})
    if dtype.kind == "f" and any(map(_too_large_for_float, columns)):
        return None
    return namespace(columns[0]).stack(columns, dtype=dtype).T


def _too_large_for_float(values: Array) -> bool:
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    return max(int(values.max()), -int(values.min())) > 2**53


def _with_gaps(present: Array, missing: Array) -> Array:
    """The `present` values, spread over the places that are not `missing`."""
    if not missing.any():
        return present.reshape(missing.shape + present.shape[1:])
    kind = present.dtype.kind
    if kind in "iuf" and not _too_large_for_float(present):
        dtype = present.dtype if kind == "f" else np.float64
        full = namespace(present).full(missing.shape + present.shape[1:], np.nan, dtype)
    else:
        present, missing = to_host(present), to_host(missing)
        full = np.full(
            missing.shape + present.shape[1:], None, present.dtype if kind in "Mm" else object
        )
    full[~missing] = present
    return full


def _marking_gaps(objects: HostArray) -> HostArray:
    """Objects with None for each of the many ways to write that one is missing."""
    import pandas

    missing = pandas.isna(objects)
    return np.where(missing, np.array(None), objects) if missing.any() else objects


def _numbers_if_possible(objects: HostArray) -> HostArray:
    """A list of numbers is still numeric when some of them are None."""
    missing = np.equal(objects, np.array(None))
    present = objects[~missing].tolist()
    if present and all(isinstance(value, Real) for value in present):
        return np.asarray(_with_gaps(np.array(present), missing))
    return objects
