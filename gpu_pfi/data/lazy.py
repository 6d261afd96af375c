"""The table of an array that stays in its file until it is indexed, as in h5py and zarr."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.dense import DenseTable, check_shape
from gpu_pfi.data.table import Rows, Table

BLOCK_BYTES = 1 << 22
"""What is read at a time: enough to outweigh a call into the file's library."""

MOST_SCATTERED = 1024
"""Rows in one read. HDF5 takes time quadratic in the length of a selection."""

_IN_MEMORY = "__dlpack__", "__array_interface__", "__cuda_array_interface__", "columns"

_Read: TypeAlias = Callable[[HostArray], Iterator[HostArray]]
"""Gives the rows at these ascending positions, in blocks."""


def is_lazy_array(X: Any) -> bool:
    """Whether X has rows of numbers that it converts on request, and shows no memory of its own."""
    if not hasattr(X, "__getitem__") or any(hasattr(type(X), name) for name in _IN_MEMORY):
        return False
    dtype = getattr(X, "dtype", None)
    numbers = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return numbers and hasattr(X, "__array__") and len(getattr(X, "shape", None) or ()) > 1


def lazy_table(X: Any) -> Table:
    n_rows, *shape = X.shape
    return _LazyTable(partial(read_blocks, X), np.arange(n_rows), tuple(shape), X.dtype)


def read_blocks(X: Any, rows: HostArray) -> Iterator[HostArray]:
    """The rows at these positions, which ascend and are distinct."""
    most = max(BLOCK_BYTES // (X.dtype.itemsize * math.prod(X.shape[1:])), 1)
    done = 0
    while done < len(rows):
        some = rows[done : done + most]
        first, last = int(some[0]), int(some[-1])
        if last - first < 2 * len(some):
            yield np.asarray(X[first : last + 1])[some - first]
        else:
            yield _scattered(X, some := some[:MOST_SCATTERED])
        done += len(some)


def _scattered(X: Any, rows: HostArray) -> HostArray:
    try:
        return np.asarray(X[rows])
    except (IndexError, NotImplementedError, TypeError, ValueError):  # Some take only slices.
        return np.concatenate([np.asarray(X[row : row + 1]) for row in rows.tolist()])


class _LazyTable(DenseTable):
    """It reads its rows when they are first used. `take`, `drop` and `column` do not use them."""

    def __init__(self, read: _Read, rows: HostArray, shape: tuple[int, ...], dtype: Any) -> None:
        check_shape((len(rows), *shape))
        super().__init__(np.empty((0, *shape), dtype))
        del self._values
        self._read, self._positions, self._shape, self._dtype = read, rows, shape, dtype
        self.n_rows = len(rows)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self._shape

    @cached_property
    def _values(self) -> Array:
        return self._load(self._read, self._shape)

    def _load(self, read: _Read, shape: tuple[int, ...]) -> HostArray:
        distinct, places = np.unique(self._positions, return_inverse=True)
        values, done = np.empty((len(distinct), *shape), self._dtype), 0
        for block in read(distinct):
            values[done : done + len(block)] = block
            done += len(block)
        return values if np.array_equal(distinct, self._positions) else values[places]

    def take(self, rows: Rows) -> DenseTable:
        if "_values" in vars(self):
            return super().take(rows)
        chosen = self._positions[rows if isinstance(rows, slice) else to_host(rows)]
        return _LazyTable(self._read, chosen, self._shape, self._dtype)

    def column(self, position: int) -> Array:
        if "_values" in vars(self):
            return super().column(position)
        return self._decoded(self._load(self._reading(position), self._shape[:-1]))

    def drop(self, position: int) -> Table:
        kept = np.delete(np.arange(len(self.names)), position)
        shape = *self._shape[:-1], len(kept)
        return _LazyTable(self._reading(kept), self._positions, shape, self._dtype)

    def _reading(self, columns: int | HostArray) -> _Read:
        return lambda rows: (block[..., columns] for block in self._read(rows))

    def with_values(self, values: Array) -> DenseTable:
        return DenseTable(values)

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot go to another process."""
        return DenseTable, (self._values,)
