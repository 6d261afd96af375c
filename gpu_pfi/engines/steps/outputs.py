"""What an unknown step returns, as columns that can be compared."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray, is_instance, sole_dtype
from gpu_pfi.data.conversion import frame_library, frame_series, series_values
from gpu_pfi.data.dense import is_text, same_values

ROUNDING = 2.0**-40
"""A sum over the rows, such as a mean, changes in its last bits with their order. Values that
differ by less than this share of their column's usual spread count as equal."""


def columns_of(made: Any) -> list[Any] | None:
    """NumPy or pandas arrays, which may share its memory. None for a container of another kind."""
    if type(made) is np.ndarray:
        return list(np.ascontiguousarray(made.T)) if made.ndim == 2 else None
    if is_instance(made, "pandas", "Series"):
        return [_pandas_array(made)] if is_text(series_values(made)) else None
    library = frame_library(made)
    if library == "pandas":
        if sole_dtype(made.dtypes.tolist()) is not None:
            return columns_of(made.to_numpy())
        return list(map(_pandas_array, frame_series(made)))
    if library in ("polars", "pyarrow"):
        return list(map(series_values, frame_series(made)))
    return None


def _pandas_array(series: Any) -> Any:
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def same_layout(first: Any, second: Any) -> bool:
    """Whether two containers differ in nothing but their values."""
    if type(first) is not type(second) or first.shape != second.shape:
        return False
    if isinstance(first, np.ndarray):
        return bool(first.dtype == second.dtype)
    if not is_instance(first, "pandas", "DataFrame", "Series"):
        return bool(first.schema == second.schema)
    if first.ndim == 1:
        first, second = first.to_frame(), second.to_frame()
    return bool(
        first.index.equals(second.index)
        and first.columns.equals(second.columns)
        and all(map(_same_dtype, first.dtypes.tolist(), second.dtypes.tolist()))
    )


def _same_dtype(first: Any, second: Any) -> bool:
    """pandas takes categories in any order to be the same, though their codes differ."""
    if first is second:
        return True
    return bool(
        first == second
        and (not hasattr(first, "categories") or first.categories.equals(second.categories))
    )


def tolerance_of(column: Any) -> float:
    """It goes by medians, so that a few huge values excuse no others."""
    if not isinstance(column, np.ndarray) or column.dtype != np.float64:
        return 0.0
    sample = column[:: len(column) // 256 + 1]
    sample = np.sort(sample[np.isfinite(sample)])
    if not len(sample):
        return 0.0
    middle = len(sample) // 2
    return float(ROUNDING * np.sort(abs(sample - sample[middle]))[middle])


def same_column(first: Any, second: Any, tolerance: float) -> bool:
    """A missing value equals a missing value."""
    if not isinstance(first, np.ndarray):
        return bool(first.equals(second))
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    try:
        differs: HostArray = first != second
    except (TypeError, ValueError):  # Objects such as pandas' NA, or arrays, have no truth value.
        return same_values(first, second)
    if not differs.any():
        return True
    if first.dtype.kind != "f":
        return same_values(first[differs], second[differs])
    at = differs.argmax()
    if abs(float(first[at]) - float(second[at])) > tolerance:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        excused = (abs(first - second) <= tolerance) | (np.isnan(first) & np.isnan(second))
    return bool((excused | ~differs).all())


def copied_columns(made: Any, columns: list[Any], positions: list[int]) -> list[Any]:
    """As a `Patch` takes them. `columns` are those of `columns_of`."""
    if frame_library(made) in ("polars", "pyarrow"):  # Their own series keep the dtype, and last.
        series = frame_series(made)
        return [series[at] for at in positions]
    return [columns[at].copy() for at in positions]


class Patch(NamedTuple):
    rows: slice
    column: int
    values: Any


def patched(made: Any, patches: Sequence[Patch]) -> Any:
    """A private container with these values in it. It may be the same one."""
    if isinstance(made, np.ndarray):
        for rows, column, values in patches:
            made[rows, column] = values
        return made
    if not is_instance(made, "pandas", "DataFrame", "Series"):
        import narwhals.stable.v2 as narwhals

        frame = narwhals.from_native(made, eager_only=True)
        for rows, column, values in patches:
            new = narwhals.from_native(values, series_only=True)
            frame = frame.with_columns(frame[:, column].scatter(np.arange(len(frame))[rows], new))
        return frame.to_native()
    frame = made.to_frame(made.name) if made.ndim == 1 else made
    arrays = {at: _pandas_array(frame.iloc[:, at]).copy() for at in {p.column for p in patches}}
    for rows, column, values in patches:
        arrays[column][rows] = values
    for at, array in arrays.items():
        # Without its dtype, a column of objects would be inferred to be text or dates.
        frame.isetitem(at, sys.modules["pandas"].Series(array, frame.index, array.dtype))
    return frame.iloc[:, 0] if made.ndim == 1 else frame
