"""Tables over SciPy's sparse matrices.

Entries are only ever moved, never added up or dropped: to XGBoost an absent entry is missing and
a stored zero is zero.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.dense import cell_codes, check_shape, same_values, value_codes
from gpu_pfi.data.table import Rows, Stack, Swap, Table


class _Entries(NamedTuple):
    """Stored entries, ordered by row and then by column."""

    rows: HostArray
    columns: HostArray
    values: HostArray


def sparse_table(X: Any) -> Table:
    check_shape(X.shape)
    if X.ndim > 2:
        raise ValueError(f"A sparse X must have two dimensions; its shape is {X.shape}.")
    given = X.tocsr()
    # Wrap the arrays anew, because SciPy sorts a matrix in place and caches flags on it.
    matrix = _csr(type(given), given.data, given.indices, given.indptr, given.shape)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return _SparseTable(matrix, X.format if X.format in ("csc", "coo") else "csr")


def _csr(
    kind: Any, values: HostArray, indices: HostArray, starts: HostArray, shape: tuple[int, int]
) -> Any:
    # scikit-learn's trees and SVMs refuse 64-bit indices.
    dtype = np.int32 if max(len(values), *shape) < 2**31 else np.int64
    parts = values, indices.astype(dtype, copy=False), starts.astype(dtype, copy=False)
    return kind(parts, shape=shape)


def _keyed(matrix: Any) -> tuple[HostArray, HostArray]:
    """Each stored entry's place in the flattened matrix, ascending, and its value."""
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    return rows * matrix.shape[1] + matrix.indices, matrix.data


class _SparseTable(Table):
    def __init__(self, matrix: Any, layout: str) -> None:
        check_shape(matrix.shape)
        self.matrix = matrix
        self.layout = layout
        self.n_rows = matrix.shape[0]
        self.names = range(matrix.shape[1])
        self.named = False
        self.gpu_index = None
        # A stack holds each entry twice, and a key for it.
        entry_bytes = 2 * (matrix.data.itemsize + matrix.indices.itemsize) + 8
        self.row_bytes = matrix.nnz * entry_bytes // max(self.n_rows, 1) + 16

    def view(self, rows: Rows) -> Any:
        if not isinstance(rows, slice):
            return self.matrix[to_host(rows)]
        return self.matrix if range(self.n_rows)[rows] == range(self.n_rows) else self.matrix[rows]

    def stack(self, rows: Rows, copies: int = 1) -> Stack:
        return _SparseStack(self, np.tile(self._positions(rows), copies))

    def same(self, first: Any, second: Any) -> bool:
        first, second = first.tocsr(), second.tocsr()
        return first.shape == second.shape and all(
            same_values(getattr(first, part), getattr(second, part))
            for part in ("indptr", "indices", "data")
        )

    def codes(self, columns: HostArray, rows: slice) -> Array:
        positions = self._positions(rows)
        entries = self.entries(columns, positions)
        codes = value_codes(entries.values)
        if len(columns) == 1:
            spread = np.full(len(positions), -1)
            spread[entries.rows] = codes
            return value_codes(spread)
        pairs = np.stack([entries.columns, codes], axis=1)
        starts = np.searchsorted(entries.rows, np.arange(len(positions) + 1)).tolist()
        return cell_codes([pairs[start:stop].tobytes() for start, stop in pairwise(starts)])

    def column(self, position: int) -> Array:
        return self._by_column[:, [position]].toarray()[:, 0]

    def take(self, rows: Rows) -> Table:
        return _SparseTable(self.view(rows), self.layout)

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> Table:
        """Keep the rows' own entries outside the replaced cells, and add what the donors store.

        Cells go by their keys in the flattened matrix, so one binary search finds them all.
        """
        matrix, width = self.matrix, len(self.names)
        at, which = np.nonzero(donors != rows[:, None])
        needed, source = np.unique(donors[at, which], return_inverse=True)
        own, given = _keyed(matrix[rows]), _keyed(matrix[needed])
        cells, wanted = at * width + columns[which], source * width + columns[which]
        places = np.searchsorted(given[0], wanted)
        stored, stays = np.append(given[0], -1)[places] == wanted, ~np.isin(own[0], cells)
        keys = np.concatenate([own[0][stays], cells[stored]])
        order = np.argsort(keys)
        values = np.concatenate([own[1][stays], given[1][places[stored]]])[order]
        starts = np.searchsorted(keys[order], np.arange(len(rows) + 1) * width)
        mixed = _csr(type(matrix), values, keys[order] % width, starts, (len(rows), width))
        return _SparseTable(mixed, self.layout)

    def drop(self, position: int) -> Table:
        kept = np.delete(np.arange(len(self.names)), position)
        return _SparseTable(self.matrix[:, kept], self.layout)

    def entries(self, columns: HostArray, rows: HostArray) -> _Entries:
        """What these rows store in these columns. The result's rows are positions in `rows`."""
        if len(columns) > 1:
            part = self.matrix[rows]
            found = np.flatnonzero(np.isin(part.indices, columns))
            owners = np.searchsorted(part.indptr, found, side="right") - 1
            return _Entries(owners, part.indices[found], part.data[found])
        by_column, column = self._by_column, int(columns[0])
        stored = slice(by_column.indptr[column], by_column.indptr[column + 1])
        holders = by_column.indices[stored]
        places = np.searchsorted(holders, rows.astype(holders.dtype))
        owners = np.flatnonzero(places < len(holders))
        owners = owners[holders[places[owners]] == rows[owners]]
        values = by_column.data[stored][places[owners]]
        return _Entries(owners, np.full(len(owners), column), values)

    @cached_property
    def _by_column(self) -> Any:
        return self.matrix.tocsc()

    def _positions(self, rows: Rows) -> HostArray:
        return np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else to_host(rows)


class _SparseStack(Stack):
    """Builds a new matrix for each use, since a swap changes which entries are stored."""

    def __init__(self, table: _SparseTable, positions: HostArray) -> None:
        self._table = table
        self._positions = positions
        self._base = table.matrix[positions]
        self._keys, _ = _keyed(self._base)

    @contextmanager
    def swapped(self, swaps: Sequence[Swap]) -> Iterator[Any]:
        base, n_rows = self._base, len(self._positions)
        leaving = self._entries([swap._replace(donors=self._positions[swap.at]) for swap in swaps])
        arriving = self._entries(swaps)
        removed = np.searchsorted(self._keys, self._key(leaving))
        places = np.searchsorted(self._keys, self._key(arriving))
        places -= np.searchsorted(removed, places)
        growth = np.bincount(arriving.rows + 1, minlength=n_rows + 1)
        growth -= np.bincount(leaving.rows + 1, minlength=n_rows + 1)
        matrix = _csr(
            type(base),
            np.insert(np.delete(base.data, removed), places, arriving.values),
            np.insert(np.delete(base.indices, removed), places, arriving.columns),
            base.indptr + np.cumsum(growth),
            base.shape,
        )
        yield matrix.asformat(self._table.layout)

    def _entries(self, swaps: Sequence[Swap]) -> _Entries:
        """The donors' entries, at the rows of the stack that receive them."""
        nothing = np.empty(0, np.int64)
        parts = [_Entries(nothing, nothing, self._base.data[:0])]
        for at, columns, donors in swaps:
            entries = self._table.entries(columns, to_host(donors))
            start, _, step = at.indices(len(self._positions))
            parts.append(entries._replace(rows=start + step * entries.rows))
        joined = _Entries(*map(np.concatenate, zip(*parts, strict=True)))
        order = np.argsort(joined.rows, kind="stable")
        return _Entries(*(field[order] for field in joined))

    def _key(self, entries: _Entries) -> HostArray:
        """Integers that order entries as CSR does."""
        return np.asarray(entries.rows * self._base.shape[1] + entries.columns)
