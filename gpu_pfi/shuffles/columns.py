"""Columns of any type as codes or as standardised numbers, and a sample of rows to read them on."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray, is_sparse, to_host
from gpu_pfi.data.table import Table

_MOST_DIMENSIONS = 16  # So many random directions keep any number of categories apart.

# These are pandas' names for the kinds of values that have no meaningful order.
_UNORDERED = {"string", "bytes", "mixed", "mixed-integer", "unknown-array", "complex"}

Scale: TypeAlias = Literal["values", "logs", "scores"]


class CodedColumn(NamedTuple):
    """A column of any type as whole numbers: equal values share a code, and missing is -1."""

    codes: HostArray

    ordered: bool
    """Whether codes rise with the values, as for numbers and dates."""

    distinct: HostArray
    """The value of each code."""


class Sample:
    """A fixed random sample of a table's rows, in random order, read a column at a time.

    It takes the rows that fit in `most_bytes`, but stays within `row_limits`, the fewest and the
    most.
    """

    def __init__(self, table: Table, most_bytes: int, row_limits: tuple[int, int]) -> None:
        n_rows = min(table.n_rows, int(np.clip(most_bytes // max(table.row_bytes, 1), *row_limits)))
        self.rows = np.random.default_rng(0).choice(table.n_rows, n_rows, replace=False)
        self.n_columns = len(table.names)
        self._whole = table
        self._part = table.take(self.rows).on_host()
        container = self._part.view(slice(None))
        self.sparse = is_sparse(container)
        self._by_column = container.tocsc() if self.sparse else None
        self._categories = _categories(self._part)

    def column(self, position: int) -> CodedColumn:
        """The sampled rows of a column. Each step of a sequence counts as a row."""
        if self._by_column is None:
            return self._coded(self._part.column(position), position)
        return self._coded(np.bincount(*self._stored(position), len(self.rows)), position)

    def nonzero(self, position: int) -> tuple[HostArray, CodedColumn]:
        """The places in the sample where a column is not zero, and its values there."""
        if self._by_column is None:
            rows, values = np.arange(len(self.rows)), self._part.column(position)
        else:
            rows, values = self._stored(position)
        if values.dtype.kind in "biuf":
            rows, values = rows[values != 0], values[values != 0]
        return rows, self._coded(values, position)

    def _stored(self, position: int) -> tuple[HostArray, HostArray]:
        matrix: Any = self._by_column
        stored = slice(*matrix.indptr[position : position + 2])
        return matrix.indices[stored], matrix.data[stored]

    def whole_column(self, position: int) -> CodedColumn:
        """All rows of a column, in the table's order."""
        return self._coded(to_host(self._whole.column(position)), position)

    def _coded(self, values: HostArray, position: int) -> CodedColumn:
        import pandas as pd

        values = values.ravel()
        ordered = position not in self._categories
        ordered = ordered and pd.api.types.infer_dtype(values) not in _UNORDERED
        try:
            if ordered and values.dtype.kind in "iuf":  # NumPy is quicker on short columns.
                distinct, codes = np.unique(values, return_inverse=True)
                distinct, codes[np.isnan(values)] = distinct[~np.isnan(distinct)], -1
            else:
                codes, distinct = pd.factorize(values, sort=ordered)
        except TypeError as error:
            raise TypeError(
                f"Column {self._whole.names[position]!r} of X holds values that cannot be "
                f"compared ({error}). Turn them into numbers or text."
            ) from error
        # A column with one value varies only in being missing, so that becomes a second value.
        if len(distinct) == 1:
            codes = codes + 1
        return CodedColumn(codes.astype(np.int32), ordered or len(distinct) <= 2, distinct)


def _categories(table: Table) -> set[int]:
    """The positions of the columns whose dtype is a category."""
    import narwhals as nw

    if table.parts:
        return {own[at] for own, part in table.parts.values() for at in _categories(part)}
    container = table.view(slice(None))
    frame = nw.from_native(container, eager_only=True, pass_through=True, allow_series=True)
    frame = frame.alias("").to_frame() if isinstance(frame, nw.Series) else frame
    dtypes = frame.schema.dtypes() if isinstance(frame, nw.DataFrame) else []
    return {at for at, dtype in enumerate(dtypes) if isinstance(dtype, nw.Categorical | nw.Enum)}


def ranks(codes: HostArray) -> HostArray:
    """Average ranks, scaled to lie between 0 and 1; NaN where the value is missing."""
    counts = np.bincount(codes + 1)[1:]
    middles = (counts.cumsum() - counts / 2) / max(int(counts.sum()), 1)
    return np.append(middles, np.nan).astype(np.float32).take(codes)


class ScaledColumn:
    """A column of any type as standardised numbers, shaped (rows, dimensions)."""

    def __init__(self, column: CodedColumn) -> None:
        self.codes, self.ordered, self._distinct = column

    @cached_property
    def values(self) -> HostArray:
        """In the column's own units, in which sums are linear."""
        return self._by_row(self._levels())

    @cached_property
    def logs(self) -> HostArray:
        """Logarithms of the sizes, in which products and ratios are linear."""
        sizes = np.abs(self._levels())
        return self._by_row(np.log(sizes.clip(sizes[sizes > 0].min(initial=1))))

    @cached_property
    def scores(self) -> HostArray:
        """Normal scores and a mark for missing values, or a point for each category."""
        from scipy.special import ndtri

        codes = self.codes
        if not self.ordered:
            size, rng = codes.max() + 2, np.random.default_rng(0)
            few = size <= _MOST_DIMENSIONS
            points = np.eye(size) if few else rng.normal(size=(size, _MOST_DIMENSIONS))
            return standardised(points[codes])
        shares = ranks(codes).astype(float).clip(max=1 - 1e-9)  # Float32 may round up to 1.
        scores = standardised(np.nan_to_num(ndtri(shares))[:, None])
        return np.c_[scores, 2 * (codes < 0)] if codes.min() < 0 else scores

    def on(self, scale: Scale) -> HostArray:
        """The column on this scale. Categories always give scores, as their codes mean nothing."""
        return np.asarray(getattr(self, scale if self.ordered else "scores"))

    def _levels(self) -> HostArray:
        """The number that each code stands for, at most 1 in size; or else the code itself."""
        import pandas as pd

        if self.ordered and len(self._distinct) > 2:
            numbers = np.asarray(pd.to_numeric(self._distinct, errors="coerce"), float)
            if (finite := numbers[np.isfinite(numbers)]).any():
                scaled: HostArray = numbers.clip(finite[0], finite[-1]) / np.abs(finite).max()
                return np.nan_to_num(scaled)
        return np.arange(self.codes.max() + 1.0)

    def _by_row(self, levels: HostArray) -> HostArray:
        """Each row's level, standardised. A missing value gets the mean."""
        mean = levels[self.codes[self.codes >= 0]].mean() if len(levels) else 0
        return standardised(np.append(levels, mean)[self.codes, None])


def with_magnitude(scores: HostArray) -> HostArray:
    """Add the first score's size, which other columns may predict without predicting its sign."""
    return np.hstack([scores, np.abs(scores[:, :1]) / 2])


def join_columns(parts: Iterable[HostArray]) -> HostArray:
    """Put columns side by side, in at most `_MOST_DIMENSIONS` dimensions.

    Further dimensions are added to those with random weights, which roughly keeps the distances
    between rows.
    """
    parts, rng = iter(parts), np.random.default_rng(0)
    first = next(parts)
    for part in parts:
        first, later = np.hsplit(np.hstack([first, part]), [_MOST_DIMENSIONS])
        first += later @ rng.normal(0, _MOST_DIMENSIONS**-0.5, (later.shape[1], first.shape[1]))
    return first


def standardised(dimensions: HostArray) -> HostArray:
    """Centre each dimension, and scale all together to a total variance of 1."""
    centred = dimensions - dimensions.mean(axis=0)
    return np.asarray(centred / max(np.sqrt(centred.var(axis=0).sum()), 1e-12))
