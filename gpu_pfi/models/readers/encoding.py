"""From the user's rows to the numbers that a model sees. Readers subclass it for their quirks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    holds_one_float_array,
    is_instance,
    namespace,
    on_gpu,
    to_device_of,
)
from gpu_pfi.data.conversion import Column, Names, column_names, frame_columns, frame_library
from gpu_pfi.errors import Unsupported


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """An `Encoder` that reads arrays, frames and CSR matrices. Threads may share it."""

    dtype: Any
    """What the library casts to. Float32 input is left alone, as widening changes no value."""

    allows_nan: bool = False
    allows_infinity: bool = False

    absent: float | None = 0.0
    """What an absent entry of a sparse matrix means. None if the library takes no such matrix."""

    trained_codes: dict[int, dict[Any, int]] = field(default_factory=dict)
    """For each categorical column that the model was fitted on, the code of each label."""

    locate: Callable[[Names], HostArray] | None = None
    """For a model that goes by names: the position of each of its features among such columns."""

    positions: HostArray | None = None
    """The positions that the parsed model gives those features."""

    def __call__(self, rows: Any, columns: HostArray) -> Array:
        # A frame that is moved to a GPU becomes an array, with its columns where they were.
        if self.locate is not None and self.positions is not None and not on_gpu(rows):
            found = self.locate(column_names(rows))
            if not np.array_equal(found, self.positions):
                raise Unsupported("the model does not find its columns where they were expected")
        return self.encoded(rows, columns)

    def encoded(self, rows: Any, columns: HostArray) -> Array:
        """These columns as floats. All columns are checked, as the model's library would."""
        if is_instance(rows, "scipy.sparse", "csr_matrix", "csr_array"):
            return self.adjusted(self.from_sparse(rows, columns), columns)
        if isinstance(rows, np.ndarray) or on_gpu(rows):
            if rows.ndim != 2 or is_instance(rows, "numpy.ma", "MaskedArray"):
                raise Unsupported("X is not a plain two-dimensional array")
            matrix = self.from_array(namespace(rows).asarray(rows))
        else:
            matrix = self.from_frame(rows)
        self.check(matrix)
        if len(columns) < matrix.shape[1]:
            matrix = matrix[:, to_device_of(columns, matrix)]
        return self.adjusted(matrix, columns)

    def from_array(self, array: Array) -> Array:
        """All columns of an array, as floats."""
        return as_floats(array, self.dtype)

    def from_columns(self, columns: list[Column], library: str) -> list[Array]:
        """All columns of a frame, as numbers."""
        if any(column.labels is not None for column in columns):
            raise Unsupported("X has a column of text or categories that the model has not")
        return [column.values for column in columns]

    def adjusted(self, matrix: Array, columns: HostArray) -> Array:
        """The columns asked for, as the splits read them. It must not write to `matrix`."""
        return matrix

    def check(self, values: Array) -> None:
        xp = namespace(values)
        if not self.allows_nan and not self.allows_infinity:
            if not xp.isfinite(values).all():
                raise Unsupported(f"X holds NaN, infinity or a value beyond {values.dtype}")
        elif not self.allows_infinity and xp.isinf(values).any():
            raise Unsupported(f"X holds infinity or a value beyond {values.dtype}")
        elif not self.allows_nan and xp.isnan(values).any():
            raise Unsupported("X holds NaN")

    def stacked(self, arrays: list[Array]) -> Array:
        """Columns as one matrix of `dtype`. An overflow gives infinity, which `check` sees."""
        matrix = namespace(arrays[0]).empty((len(arrays), len(arrays[0])), self.dtype)
        with np.errstate(over="ignore"):
            for position, array in enumerate(arrays):
                matrix[position] = array
        return matrix.T

    def from_frame(self, frame: Any) -> Array:
        library = frame_library(frame)
        if library is None:
            raise Unsupported(f"X is a {type(frame).__name__}, which fast engines do not read")
        is_plain = library == "pandas" and not self.trained_codes
        if is_plain and holds_one_float_array(frame):
            return self.from_array(frame.to_numpy())
        return self.stacked(self.from_columns(frame_columns(frame, library), library))

    def from_sparse(self, rows: Any, columns: HostArray) -> HostArray:
        """Only the columns asked for, made dense, with `absent` where nothing is stored."""
        if self.absent is None or rows.ndim != 2:
            raise Unsupported("the model takes no sparse X of this kind")
        if not rows.has_canonical_format and _has_duplicates(rows):
            raise Unsupported("the sparse X stores an entry twice")
        self.check(self.from_array(rows.data))
        if len(columns) < rows.shape[1]:
            rows = rows[:, columns]
        values = self.from_array(rows.data)
        matrix = np.full(rows.shape, self.absent, values.dtype)
        matrix[np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr)), rows.indices] = values
        return matrix


def as_floats(array: Array, dtype: Any) -> Array:
    """Cast to `dtype`, but leave float32 alone, since widening changes no value."""
    if array.dtype == np.float32:
        return array
    if array.dtype.kind not in "biufO":
        raise Unsupported(f"X has dtype {array.dtype}")
    try:
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise Unsupported("X holds objects that are not numbers") from error


def whole_codes(matrix: Array, categorical: HostArray, lowest: float, unlisted: int) -> Array:
    """A copy whose `categorical` columns (a mask) are truncated to whole numbers.

    Values below `lowest` or above `unlisted` become `unlisted`, a code that no node lists.
    """
    if not categorical.any():
        return matrix
    xp = namespace(matrix)
    positions = to_device_of(np.flatnonzero(categorical), matrix)
    values = matrix[:, positions]
    values[(values < np.float64(lowest)) | (values > unlisted)] = unlisted
    matrix = matrix.copy(order="K")
    matrix[:, positions] = xp.abs(xp.trunc(values))
    return matrix


def _has_duplicates(rows: Any) -> bool:
    merged = rows.copy()
    merged.sum_duplicates()
    return bool(merged.nnz < rows.nnz)
