"""The one place where containers of any library become NumPy or CuPy arrays.

- `as_array` gives whatever a container's own library makes of it. It suits a model's output.
- `input_array` and `as_vector` read the user's arguments, and refuse what they could misread.
- `series_values` gives one column's exact values, with its missing entries marked.
- `frame_columns` gives columns as tree models read them: numbers, or the codes of categories.
"""

import copy
import importlib
import os
import sys
from collections import UserDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    is_instance,
    is_sparse,
    namespace,
    on_gpu,
    sole_dtype,
    to_device_of,
    to_host,
)
from gpu_pfi.errors import Unsupported

_DLPACK_CUDA = (2, 13)  # DLPack's codes for device memory and for managed memory.

EXACT_IN_FLOAT64 = 2**53
"""Float64 holds every whole number up to this one."""

Names: TypeAlias = Sequence[Hashable] | None
"""The names of a frame's columns. An array has none."""


def frame_library(value: object) -> str | None:
    """The name of the library whose data frame this is; None if it is no frame."""
    for library in _COLUMN_READERS:
        if is_instance(value, library, "Table" if library == "pyarrow" else "DataFrame"):
            return library
    return None


def is_frame(value: object) -> bool:
    return frame_library(value) is not None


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


def is_on_gpu(X: Any) -> bool:
    """Whether a container of any kind is in GPU memory."""
    if is_instance(X, "cudf", "DataFrame", "Series"):
        return True
    return hasattr(type(X), "__dlpack_device__") and X.__dlpack_device__()[0] in _DLPACK_CUDA


def parts_of(X: Any) -> dict[Hashable, Any]:
    """The parts of a dict or tuple, by key, field or position. Empty for any other container."""
    if isinstance(X, Mapping) and not is_sparse(X):  # One sparse format is a dict.
        return dict(X)
    if isinstance(X, tuple):
        return dict(zip(getattr(X, "_fields", range(len(X))), X, strict=True))
    return {}


def with_parts(X: Any, parts: Mapping[Hashable, Any]) -> Any:
    """The same kind of dict or tuple as X, holding these parts."""
    if isinstance(X, tuple):
        return type(X)(*parts.values()) if hasattr(X, "_fields") else tuple(parts.values())
    if not isinstance(X, dict | UserDict):  # A copy of another mapping may share its storage.
        return dict(parts)
    same_kind = copy.copy(X)
    same_kind.clear()
    same_kind.update(parts)
    return same_kind


def is_bfloat16(values: Any) -> bool:
    """Whether it is an array of torch, JAX or ml_dtypes in a dtype that NumPy and CuPy lack."""
    dtype = getattr(values, "dtype", None)
    if is_instance(dtype, "torch", "dtype"):
        return bool(dtype == sys.modules["torch"].bfloat16)
    return isinstance(dtype, np.dtype) and dtype.type.__name__ == "bfloat16"


def bits_of(bfloat16: Any) -> Any:
    """The same memory as int16, in the same library."""
    if is_instance(bfloat16, "torch", "Tensor"):
        return bfloat16.detach().view(sys.modules["torch"].int16)
    return bfloat16.view(np.int16)


def count_rows(X: Any) -> int:
    X = next(iter(parts_of(X).values()), X)
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def column_names(rows: Any) -> Names:
    if (library := frame_library(rows)) is None:
        return None
    names = rows.column_names if library == "pyarrow" else rows.columns
    return list(names.tolist() if library in ("pandas", "cudf") else names)


def frame_series(frame: Any) -> list[Any]:
    """A frame's columns, each as a series of its library."""
    if is_instance(frame, "polars", "DataFrame"):
        return list(frame.get_columns())
    if is_instance(frame, "pyarrow", "Table"):
        return list(frame.columns)
    return [series for _, series in frame.items()]


def as_array(values: Any, *, keep_float16: bool = False) -> Array:
    """Any container as a NumPy or CuPy array, with no copy where that can be avoided.

    Bfloat16, which NumPy lacks, becomes float32, and so does a tensor of other narrow floats. A
    CUDA tensor comes to the host unless CuPy is imported, so that a CUDA module runs without it.
    """
    if is_bfloat16(values) and hasattr(values, "astype"):
        values = values.astype(np.float32)
    if isinstance(values, np.ndarray) or on_gpu(values):
        return namespace(values).asarray(values)
    if is_instance(values, "torch", "Tensor"):
        values = values.detach().resolve_conj().resolve_neg()
        narrow = values.is_floating_point() and values.element_size() < 4
        if narrow and not (keep_float16 and values.dtype == sys.modules["torch"].float16):
            values = values.float()
        if not (values.is_cuda and "cupy" in sys.modules):
            return values.numpy(force=True)
    if is_instance(values, "cudf", "DataFrame", "Series"):
        try:
            return values.to_cupy()
        except TypeError:  # CuPy holds no text.
            return values.to_numpy()
    if is_sparse(values):
        return values.toarray()
    if cupy := sys.modules.get("cupy"):
        if is_on_gpu(values):
            # Both libraries order their streams on the current device only.
            with cupy.cuda.Device(values.__dlpack_device__()[1]):
                return cupy.from_dlpack(values)
        if hasattr(values, "__cuda_array_interface__"):
            return cupy.asarray(values)
    if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
        return np.from_dlpack(values)
    return np.asarray(values)


def without_tensor(X: Any) -> Any:
    """X for a library that reads frames, NumPy and CuPy, but no other arrays."""
    return as_array(X) if hasattr(type(X), "__dlpack__") else X


def input_array(values: Any, argument: str) -> Array:
    """The user's array, tensor or nested lists as an array, on the device that it is on."""
    if is_instance(values, "torch", "Tensor"):
        _check_tensor(values, argument)
    if is_on_gpu(values) or hasattr(values, "__cuda_array_interface__"):
        importlib.import_module("cupy")  # Only then does `as_array` leave the values on the GPU.
    elif isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return _from_lists(values, argument)
    elif not hasattr(values, "__dlpack__") and (
        # A frame of another library would lose its names and dtypes.
        hasattr(values, "columns") or not hasattr(values, "__array__")
    ):
        raise TypeError(
            f"{argument} must be an array, a tensor, a list, or a frame or series of pandas, "
            f"Polars, PyArrow or cuDF; got {type(values).__name__}. Convert it to one of these."
        )
    return as_array(values, keep_float16=True)


def _check_tensor(tensor: Any, argument: str) -> None:
    if tensor.layout != sys.modules["torch"].strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{argument} must be a dense tensor on the CPU or on CUDA; got {tensor.layout} on "
            f"{tensor.device}. Pass {argument}.to_dense().cpu()."
        )


def _from_lists(values: Sequence[Any], argument: str) -> HostArray:
    # Text stays objects: NumPy would pad it to the longest, and turn numbers beside it to text.
    if len(values) and isinstance(values[0], str | bytes):
        return np.fromiter(values, object, len(values))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"The rows of {argument} differ in length. Give every row the same number of entries."
            + " If they are a model's several inputs, pass tuple(X)." * (argument == "X")
        ) from error
    return np.array(values, dtype=object) if array.dtype.kind in "US" else array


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
        array = _with_missing(values.compressed(), np.ma.getmaskarray(values))
    else:
        array = input_array(values, argument)
        if array.dtype.kind in "OT":
            array = _missing_as_none(array.astype(object, copy=False))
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


def refuse_lazy(value: object, argument: str) -> None:
    """Data that is yet to be read may be larger than memory, so the user says how to read it."""
    spread = "dask.dataframe.read_parquet(path)"
    if is_instance(value, "polars", "LazyFrame"):
        kind, loaded = "a lazy frame", f"{argument}.collect()"
    elif is_instance(value, "pyarrow.dataset", "Dataset", "Scanner"):
        kind, loaded = "a lazy Arrow data set", f"{argument}.to_table()"
    elif is_instance(value, "pyarrow.parquet", "ParquetFile", "ParquetDataset"):
        kind, loaded = "a Parquet file", f"{argument}.read()"
    elif hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:  # type: ignore[attr-defined]
        kind, loaded, spread = "a lazy Dask collection", f"{argument}.compute()", "X"
    elif argument == "X" and isinstance(value, str | os.PathLike):
        path = str(value)
        reader = f"read_{'csv' if '.csv' in path.lower() else 'parquet'}({path!r})"
        kind, loaded, spread = "a path", f"pandas.{reader}", f"dask.dataframe.{reader}"
    else:
        return
    raise TypeError(
        f"{argument} is {kind}. If the data fits in memory, pass {loaded}. Otherwise start a "
        "distributed.Client(), and call "
        f"gpu_pfi.integrations.dask.permutation_importance(model, {spread}, y)."
    )


def series_values(series: Any) -> Array:
    """The exact values of one column of any frame library. cuDF's numbers stay on the GPU.

    Categories give their labels. A missing entry is NaN among numbers, NaT among dates, and None
    among objects. Beside a missing entry, booleans and very large integers become objects.
    """
    if _is_pandas_series(series):
        flat = series.to_flat_index() if is_instance(series, "pandas", "MultiIndex") else series
        return _pandas_values(getattr(flat, "array", flat))
    if is_instance(series, "cudf", "Series", "Index"):
        return _cudf_values(sys.modules["cudf"].Series(series))
    if is_instance(series, "polars", "Series"):
        return _polars_values(series)
    return _arrow_values(series)


def _polars_values(series: Any) -> Array:
    if str(series.dtype).endswith("Int128"):  # NumPy has no integers so wide.
        return np.array(series.to_list(), dtype=object)
    if series.null_count():
        return _with_missing(series.drop_nulls().to_numpy(), series.is_null().to_numpy())
    return series.to_numpy()


def _pandas_values(array: Any) -> Array:
    pandas = sys.modules["pandas"]
    if type(array) is pandas.arrays.NumpyExtensionArray:
        values = np.asarray(array)
        return _missing_as_none(values) if values.dtype == object else values
    missing = np.asarray(array.isna())
    present = array[~missing] if missing.any() else array
    if isinstance(array, pandas.Categorical):
        return _with_missing(_pandas_values(array.categories.array)[present.codes], missing)
    return _with_missing(np.asarray(present), missing)


def _arrow_values(array: Any) -> Array:
    array = without_string_views(array)
    if sys.modules["pyarrow"].types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if array.null_count:
        return _with_missing(_arrow_values(array.drop_null()), _arrow_values(array.is_null()))
    return np.asarray(array.to_numpy(zero_copy_only=False))


def without_string_views(array: Any) -> Any:
    """Arrow cannot select rows of text that is held as views, which is how Polars exports it."""
    pyarrow, kind = sys.modules["pyarrow"], array.type
    if pyarrow.types.is_dictionary(kind) and kind.value_type == pyarrow.string_view():
        return array.cast(pyarrow.dictionary(kind.index_type, pyarrow.large_string(), kind.ordered))
    return array.cast(pyarrow.large_string()) if kind == pyarrow.string_view() else array


def _cudf_values(series: Any) -> Array:
    # cuDF cannot cast categories of integers that have nulls, so those go through Arrow.
    if series.dtype.name == "category" and not series.null_count:
        series = series.astype(series.dtype.categories.dtype)
    if series.dtype.kind not in "biuf":
        return series_values(series.to_arrow())
    if not series.null_count:
        return series.values
    return _with_missing(series.dropna().values, series.isna().values)


def _frame_values(frame: Any, argument: str) -> Array:
    if is_instance(frame, "pandas", "DataFrame") and sole_dtype(frame.dtypes.tolist()) is not None:
        return frame.to_numpy()
    if not frame.shape[1]:
        raise ValueError(f"{argument} has no columns.")
    columns = list(map(series_values, frame_series(frame)))
    if len(columns) == 1:
        return columns[0][:, None]
    if (numbers := stack_columns(columns)) is not None:
        return numbers
    return _missing_as_none(
        np.stack([to_host(column).astype(object) for column in columns], axis=1)
    )


def stack_columns(columns: Sequence[Array]) -> Array | None:
    """Columns of numbers as one matrix; None if no dtype holds them all exactly."""
    if any(column.dtype.kind not in "biuf" for column in columns):
        return None
    dtype = np.result_type(*{column.dtype for column in columns})
    if dtype.kind == "f" and any(map(too_large_for_float, columns)):
        return None
    together = [to_device_of(column, columns[0]) for column in columns]
    return namespace(columns[0]).stack(together, dtype=dtype).T


def too_large_for_float(values: Array) -> bool:
    """Whether these are integers that float64 may round."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    return max(int(values.max()), -int(values.min())) > EXACT_IN_FLOAT64


def _with_missing(present: Array, missing: Array) -> Array:
    """The `present` values, spread over the places that are not `missing`."""
    shape, kind = missing.shape + present.shape[1:], present.dtype.kind
    if not missing.any():
        return present.reshape(shape)
    if kind in "iuf" and not too_large_for_float(present):
        full = namespace(present).full(shape, np.nan, present.dtype if kind == "f" else np.float64)
    else:
        present, missing = to_host(present), to_host(missing)
        full = np.full(shape, None, present.dtype if kind in "Mm" else object)
    full[~missing] = present
    return full


def _missing_as_none(objects: HostArray) -> HostArray:
    """The objects, with None in place of NaN, NaT and pandas' NA."""
    import pandas

    missing = pandas.isna(objects)
    return np.where(missing, np.array(None), objects) if missing.any() else objects


def _numbers_if_possible(objects: HostArray) -> HostArray:
    """A list of numbers is still numeric when some of them are None."""
    missing = np.equal(objects, np.array(None))
    present = objects[~missing].tolist()
    if present and all(isinstance(value, Real) for value in present):
        return np.asarray(_with_missing(np.array(present), missing))
    return objects


class Column(NamedTuple):
    """A column of a frame as tree models read it."""

    values: Array
    """Numbers, with NaN for missing; or positions in `labels`, with -1 for missing."""

    labels: list[Any] | None = None

    is_text: bool = False
    """Whether the labels were gathered from the rows, not declared by the dtype."""

    def recoded(self, codes: Any, missing: float = np.nan) -> Array:
        """The code of each row's label, given one code for each label."""
        table = np.append(np.asarray(codes, np.float32), np.float32(missing))
        return to_device_of(table, self.values)[self.values]


def frame_columns(frame: Any, library: str) -> list[Column]:
    """Each column as numbers or as codes. Raises `Unsupported` for other dtypes, such as dates."""
    return list(map(_COLUMN_READERS[library], frame_series(frame)))


def text_column(values: HostArray) -> Column:
    import pandas

    try:
        positions, labels = pandas.factorize(values)
    except TypeError as error:
        raise Unsupported("X holds objects that are neither numbers nor labels") from error
    return Column(positions, list(labels), is_text=True)


def _unknown_dtype(dtype: object) -> Unsupported:
    return Unsupported(f"X has a column of dtype {dtype}")


def _pandas_column(series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return Column(series.to_numpy())
    if dtype.name == "category":
        return Column(series.array.codes, dtype.categories.tolist())
    if dtype.kind in "biuf" and not is_instance(dtype, "pandas", "SparseDtype"):
        return Column(series.to_numpy(np.float64, na_value=np.nan))
    if dtype.name == "object":
        return text_column(series.to_numpy())
    if dtype.name in ("str", "string"):
        return text_column(series.array)
    raise _unknown_dtype(dtype)


def _cudf_column(series: Any) -> Column:
    if series.dtype.name == "category":
        positions = series.cat.codes.astype(np.int32).fillna(-1).to_cupy()
        return Column(positions, series.cat.categories.to_pandas().tolist())
    if series.dtype.kind not in "biuf":
        raise _unknown_dtype(series.dtype)
    if series.has_nulls:
        return Column(series.astype(np.float64).to_cupy(na_value=np.nan))
    return Column(series.values)  # `to_cupy` fails on pandas' nullable dtypes.


def _polars_column(series: Any) -> Column:
    pl = sys.modules["polars"]
    dtype = series.dtype
    if dtype.is_float() or (dtype.is_integer() and "128" not in str(dtype)):
        return Column(series.to_numpy())
    if dtype == pl.Boolean:
        return Column(series.cast(pl.Float32).to_numpy())
    if dtype in (pl.Categorical, pl.String):
        series = series.cast(pl.String)
        series = series.cast(pl.Enum(series.drop_nulls().unique()))
    elif dtype != pl.Enum:
        raise _unknown_dtype(dtype)
    positions = series.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
    return Column(positions, series.dtype.categories.to_list(), is_text=dtype != pl.Enum)


def _arrow_column(chunks: Any) -> Column:
    types = sys.modules["pyarrow"].types
    dtype = chunks.type
    if types.is_floating(dtype) or types.is_integer(dtype):
        return Column(chunks.to_numpy())
    if types.is_boolean(dtype):
        return Column(chunks.cast("float32").to_numpy())
    is_text = types.is_string(dtype) or types.is_large_string(dtype)
    if not is_text and not types.is_dictionary(dtype):
        raise _unknown_dtype(dtype)
    array = (chunks.dictionary_encode() if is_text else chunks).combine_chunks()
    positions = array.indices.cast("int32").fill_null(-1).to_numpy()
    return Column(positions, array.dictionary.to_pylist(), is_text)


# Each library is asked directly: narwhals does not give the codes of a categorical column.
_COLUMN_READERS: dict[str, Callable[[Any], Column]] = {
    "pandas": _pandas_column,
    "cudf": _cudf_column,
    "polars": _polars_column,
    "pyarrow": _arrow_column,
}
