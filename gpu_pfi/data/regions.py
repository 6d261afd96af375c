"""The table of an array whose features lie along another axis than the last, or are regions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    on_device_of,
    on_gpu,
    to_device_of,
    to_host,
)
from gpu_pfi.data.conversion import as_array, is_series
from gpu_pfi.data.dense import DenseTable, cell_codes, copy_mutable_cells, joint_codes
from gpu_pfi.data.table import Rows, Stack, Swap, Table

Region: TypeAlias = tuple[Any, ...]
"""An index into one row: slices and whole numbers, or an array of coordinates for each axis."""


def along(table: Table, axis: int) -> Table:
    """The table whose columns are the positions along this axis of X."""
    ndim = 1 + max(len(table.row_shape), 1)
    if axis in (-1, ndim - 1):
        return table
    if axis == 0 or not -ndim < axis < ndim:
        raise ValueError(
            f"axis={axis} is not allowed. X has {ndim} dimensions, and axis 0 holds its rows. Pass "
            f"{'1' if ndim == 2 else f'a number from 1 to {ndim - 1}'}, or leave it out."
        )
    return RegionTable(table, axis % ndim)


def with_regions(table: Table, regions: Sequence[Region]) -> Table:
    """The table with a further column for each region."""
    if not regions:
        return table
    if isinstance(table, RegionTable):
        return RegionTable(table.base, table.axis, regions)
    return RegionTable(table, len(table.row_shape), regions)


def is_region(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether an entry of a group can only be an index into a row of this shape."""
    if isinstance(value, tuple):
        return any(_is_basic(each) or np.ndim(each) for each in value if each is not None)
    # A series may be meant by its labels, and a mask of one dimension may be meant for any axis.
    is_mask = "bool" in str(getattr(value, "dtype", "")) and not is_series(value)
    return _is_basic(value) or (is_mask and np.ndim(value) >= (2 if len(shape) > 1 else 1))


def _is_basic(index: Any) -> bool:
    return isinstance(index, slice) or index is Ellipsis


def checked_region(index: Any, shape: tuple[int, ...], argument: str) -> Region:
    each = index if isinstance(index, tuple) else (index,)
    region = tuple(to_host(as_array(one)) if np.ndim(one) else one for one in each)
    chosen = np.zeros(shape, bool)
    try:
        chosen[region] = True
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"{argument} is not an index into one row of X, whose shape is {shape}: {error}. "
            "Leave the axis of the rows out of it."
        ) from None
    if not chosen.any():
        raise ValueError(f"{argument} selects nothing in a row of X, whose shape is {shape}.")
    return np.nonzero(chosen) if any(isinstance(one, np.ndarray) for one in region) else region


class RegionTable(Table):
    """Each column is a region: one for each position along `axis`, and then those given.

    Regions may overlap. Rows keep their shape, so slices are moved as blocks.
    """

    named = False
    irregular = (
        "axis or a region in features says where the features lie, which fast engines do not read"
    )

    def __init__(self, base: Table, axis: int, given: Sequence[Region] = ()) -> None:
        assert isinstance(base, DenseTable)  # No other table has more than two dimensions.
        self.base, self.axis, self._given = base, axis, given
        self._n_along = base.row_shape[axis - 1]
        self.names = range(self._n_along + len(given))
        self.n_rows, self.row_bytes, self.gpu_index = base.n_rows, base.row_bytes, base.gpu_index

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.base.row_shape

    def selector(self, position: int) -> Any:
        return position if position < self._n_along else self._given[position - self._n_along]

    def region(self, position: int) -> Region:
        """With any coordinates on the table's device."""
        if position < self._n_along:
            return (*[slice(None)] * (self.axis - 1), position)
        region = self._given[position - self._n_along]
        if isinstance(region[0], np.ndarray):
            return tuple(to_device_of(each, self.base.stored[0]) for each in region)
        return region

    def gather(self, region: Region, rows: Array) -> Array:
        values = self.base.stored[0]
        rows = to_device_of(rows, values)
        if isinstance(region[0], np.ndarray) or on_gpu(region[0]):
            return copy_mutable_cells(values[(rows[:, None], *region)])
        return copy_mutable_cells(values[(slice(None), *region)][rows])

    def view(self, rows: Rows) -> Any:
        return self.base.view(rows)

    def stack(self, rows: Rows, copies: int = 1) -> Stack:
        own = np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else to_host(rows)
        return _RegionStack(self, self.base.buffer(rows, copies), np.tile(own, copies))

    def same(self, first: Any, second: Any) -> bool:
        return self.base.same(first, second)

    def codes(self, columns: HostArray, rows: slice) -> Array:
        with on_device_of(self.base.stored[0]):
            return joint_codes(self._codes(position, rows) for position in columns.tolist())

    def _codes(self, position: int, rows: slice) -> Array:
        cells = self.base.stored[0][(rows, *self.region(position))]
        cells = cells.reshape(len(cells), -1)
        if on_gpu(cells) or cells.dtype.kind in "OT":
            return self.base.with_values(cells).codes(np.arange(cells.shape[1]), slice(None))
        return cell_codes([row.tobytes() for row in cells])  # A region may have many cells.

    def column(self, position: int) -> Array:
        return self.view(slice(None))[(slice(None), *self.region(position))]

    def take(self, rows: Rows) -> Table:
        return self.over(self.base.take(rows))

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> Table:
        values = self.base.buffer(rows, 1)
        with on_device_of(values):
            for region, given in zip(map(self.region, columns.tolist()), donors.T, strict=True):
                values[(slice(None), *region)] = self.gather(region, given)
        return self.over(self.base.with_values(values))

    def drop(self, position: int) -> Table:
        raise ValueError("y cannot name a column of X where axis is given. Pass y apart from X.")

    def on_host(self) -> Table:
        return self.over(self.base.on_host())

    def on_gpu(self) -> Table:
        return self.over(self.base.on_gpu())

    def over(self, base: Table) -> Table:
        """The same regions of another table."""
        return self if base is self.base else RegionTable(base, self.axis, self._given)


class _RegionStack(Stack):
    """A region is put back from the table, since a copy of it may hold another region's swap."""

    def __init__(self, table: RegionTable, buffer: Array, own: HostArray) -> None:
        self._table, self._buffer = table, buffer
        self._own = to_device_of(own, buffer)
        self._swapped: set[tuple[tuple[int, int, int], int]] = set()
        self._compact: dict[int, Array] = {}

    @contextmanager
    def swapped(self, swaps: Sequence[Swap]) -> Iterator[Any]:
        wanted = {
            (at.indices(len(self._buffer)), position): donors
            for at, columns, donors in swaps
            for position in columns.tolist()
        }
        stale, self._swapped = self._swapped - wanted.keys(), set(wanted)
        with on_device_of(self._buffer):  # The model computes there too.
            for at, position in stale:
                self._fill(slice(*at), position, self._own[slice(*at)])
            if (positions := {position for _, position in wanted}) != self._compact.keys():
                self._compact = self._make_compact(positions)
            for (at, position), donors in wanted.items():
                self._fill(slice(*at), position, donors)
            yield self._table.base.stored[1](self._buffer)

    def _fill(self, at: slice, position: int, donors: Array) -> None:
        region = self._table.region(position)
        if (compact := self._compact.get(position)) is None:
            self._buffer[(at, *region)] = self._table.gather(region, donors)
        else:
            self._buffer[(at, *region)] = compact.take(to_device_of(donors, compact), axis=0)

    def _make_compact(self, positions: set[int]) -> dict[int, Array]:
        """Repeats gather faster from a copy of a small region, which stays in the cache."""
        table, buffer = self._table, self._buffer
        if len(positions) != 1 or buffer.dtype.hasobject:
            return {}
        region = table.region(position := min(positions))
        if 4 * table.n_rows * buffer[(slice(0, 1), *region)].size > buffer.size:
            return {}
        return {position: table.gather(region, np.arange(table.n_rows))}
