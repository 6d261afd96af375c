"""A few hundred rows that hold all of the data's unusual values, in every column at once.

Real rows would need one each for most such values. These are mixed: each column takes its values
from rows of its own. Rare flags then meet, and missing values reach nodes deep in a tree.
`Extremes` and `BinExamples` note where such values are, and `cover` mixes them.
"""

import math
import threading
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.data import Table
from gpu_pfi.engines.base import spread
from gpu_pfi_kernels.extremes import find_extremes
from gpu_pfi_kernels.forest.binning import INSIDE, ROWS_AT_ONCE, find_bin_examples

MISSING, EXTREME, AT_A_CUT, IN_A_BIN = range(4)
"""The kinds of example, in the order that they are taken where not all fit."""

UNMIXED = -1
"""In place of an example's column: it must be taken as a whole real row."""

REAL_ROWS = 16
MISSING_SHARE = 0.25
ROWS_IN_A_TEAM = 256
_NO_ROW = np.iinfo(np.int64).max


class Examples(NamedTuple):
    """Row `rows[i]` has a value of kind `kinds[i]` in column `columns[i]`."""

    columns: HostArray
    rows: HostArray
    kinds: HostArray


def joined(*parts: Examples) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


class Extremes:
    """Threads add pieces in any order. Ties go to the first row, so the order does not show."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._found: tuple[HostArray, HostArray] | None = None

    def add(self, first_row: int, values: Array) -> None:
        device, xp = self._device, self._device.xp
        teams = device.teams(find_extremes, math.ceil(len(values) / ROWS_IN_A_TEAM))
        extremes = xp.full((teams, 2, values.shape[1]), np.inf, values.dtype)
        rows = xp.zeros(extremes.shape, np.int32)
        device.run(find_extremes, teams, values, extremes, rows)
        best = xp.argmax(-extremes, axis=0)[None]
        extreme, row = (to_host(xp.take_along_axis(each, best, 0))[0] for each in (extremes, rows))
        row = row + np.int64(first_row)
        with self._lock:
            if self._found is not None:
                other, other_row = self._found
                stays = (other < extreme) | ((other == extreme) & (other_row < row))
                extreme, row = np.where(stays, other, extreme), np.where(stays, other_row, row)
            self._found = extreme, row

    def largest_sizes(self) -> HostArray:
        assert self._found is not None
        return np.asarray(abs(self._found[0]).max(axis=0))

    def examples(self) -> Examples:
        assert self._found is not None
        rows = self._found[1]
        return Examples(
            np.indices(rows.shape)[1].ravel(), rows.ravel(), np.full(rows.size, EXTREME)
        )


class BinExamples:
    """As `Extremes`, for each bin between a forest's cuts."""

    def __init__(self, device: Device, cuts: Array, first_cut: Array) -> None:
        self._device, self._cuts, self._lock = device, (cuts, first_cut), threading.Lock()
        self._n_bins = np.diff(to_host(first_cut)) + 2
        self._rows = np.full((self._n_bins.sum(), 3), _NO_ROW)

    def add(self, first_row: int, values: Array, bins: Array) -> None:
        found = self._device.xp.full(self._rows.size, -1, np.int32)
        n_threads = math.ceil(len(bins) / ROWS_AT_ONCE) * bins.shape[1]
        self._device.run_threads(find_bin_examples, n_threads, values, bins, *self._cuts, found)
        rows = to_host(found)
        at, known = np.flatnonzero(rows >= 0), self._rows.ravel()
        with self._lock:
            known[at] = np.minimum(known[at], rows[at] + np.int64(first_row))

    def examples(self) -> Examples:
        found = self._rows < _NO_ROW
        found[:, INSIDE] &= ~(found[:, 1] | found[:, 2])  # A value at a cut stands for its bin too.
        bins, places = np.divmod(np.flatnonzero(found), 3)
        columns = np.repeat(np.arange(len(self._n_bins)), self._n_bins)[bins]
        kinds = np.where(places == INSIDE, IN_A_BIN, AT_A_CUT)
        kinds[bins == self._n_bins.cumsum()[columns] - 1] = MISSING
        return Examples(columns, self._rows[bins, places], kinds)


class Mixture(NamedTuple):
    """As `Table.mixed` takes them. `columns` ascend."""

    rows: HostArray
    columns: HostArray
    donors: HostArray

    def of(self, table: Table) -> Table:
        return table.mixed(*self)

    def take(self, rows: slice | HostArray) -> "Mixture":
        return Mixture(self.rows[rows], self.columns, self.donors[rows])

    def origins(self, columns: HostArray) -> HostArray:
        """(rows, these columns): the row of the table that each value comes from."""
        at = np.searchsorted(self.columns, columns)
        at[np.append(self.columns, UNMIXED - 1)[at] != columns] = len(self.columns)
        return np.column_stack([self.donors, self.rows]).take(at, axis=1)


def cover(
    examples: Examples, columns: HostArray, n_rows: int, sizes: tuple[int, int], fill: bool
) -> Mixture:
    """Some real rows, then mixed ones in which each column has its examples, in a random order.

    `columns` includes those of the examples. There are as many mixed rows as the fullest column
    needs, within the bounds `sizes`. With `fill` the examples repeat until all rows have one.
    """
    random, (fewest, most) = np.random.default_rng(0), sizes
    # Within a kind the order is random, so that a column cut short loses no one range of values.
    keys = 4.0 * examples.columns + examples.kinds + random.random(len(examples.rows))
    order = np.argsort(keys)
    column, row, kind = (each[order] for each in examples)
    whole = row[column == UNMIXED]
    whole = whole[np.sort(np.unique(whole, return_index=True)[1])][:most]
    real = np.union1d(spread(n_rows, min(REAL_ROWS, most)), whole)

    starts = np.searchsorted(column, columns)
    counts = np.searchsorted(column, columns, "right") - starts
    has_gaps = (counts > 0) & (np.append(kind, MISSING)[starts] == MISSING)
    needed = np.where(has_gaps, counts / (1 - MISSING_SHARE), counts).max(initial=0)
    size = min(max(math.ceil(needed), fewest), most)
    base = np.resize(spread(n_rows, size), size)

    # Missing values are each column's first example, which its first rows all take.
    turns = random.permuted(np.tile(np.arange(size, dtype=np.int32), (len(columns), 1)), axis=1).T
    turns = np.maximum(turns - has_gaps * int(MISSING_SHARE * size), 0)
    given = np.append(row, 0)[starts + turns % np.maximum(counts, 1)]
    donors = np.where((counts > 0) if fill else turns < counts, given, base[:, None])
    return Mixture(
        np.concatenate([real, base]),
        columns,
        np.concatenate([np.broadcast_to(real[:, None], (len(real), len(columns))), donors]),
    )
