"""The columns of any data frame as plain arrays, on the side that the frame is on."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, to_device_of
from gpu_pfi.errors import Unsupported

Names: TypeAlias = Sequence[Hashable] | None
"""Of a frame's columns. An array has none."""


class Column(NamedTuple):
    values: Array
    """Numbers, with NaN for missing; or positions in `labels`, with -1 for missing."""

    labels: list[Any] | None = None

    is_text: bool = False
    """Whether the labels were gathered from the rows, not declared by the dtype."""

    def recoded(self, codes: Any, missing: float = np.nan) -> Array:
        """The code of each row's label, given one code for each label."""
        table = np.append(np.asarray(codes, np.float32), np.float32(missing))
        return to_device_of(table, self.values)[self.values]


def frame_library(rows: object) -> str | None:
    for library in _COLUMN_READERS:
        if is_instance(rows, library, "Table" if library == "pyarrow" else "DataFrame"):
            return library
    return None


def column_names(rows: Any) -> Names:
    library = frame_library(rows)
    if library is None:
        return None
    return list(rows.column_names if library == "pyarrow" else rows.columns)


def frame_columns(frame: Any, library: str) -> list[Column]:
    return _COLUMN_READERS[library](frame)


def text_column(values: HostArray) -> Column:
    import pandas as pd

    try:
        positions, labels = pd.factorize(values)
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
    return Column(series.values)  # `to_cupy` fails on pandas' nullable dtypes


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
_COLUMN_READERS: dict[str, Callable[[Any], list[Column]]] = {
    "pandas": lambda frame: [_pandas_column(series) for _, series in frame.items()],
    "cudf": lambda frame: [_cudf_column(series) for _, series in frame.items()],
    "polars": lambda frame: list(map(_polars_column, frame.get_columns())),
    "pyarrow": lambda table: list(map(_arrow_column, table.columns)),
}
