"""The rows that hold each encoded column's extremes, missing values and bins."""

import math
import threading
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi_kernels.extremes import find_extremes
from gpu_pfi_kernels.forest.binning import INSIDE, ROWS_AT_ONCE, find_bin_examples

MISSING, EXTREME, AT_A_CUT, IN_A_BIN = range(4)
"""The kinds of example, in the order that they are taken where not all fit."""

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
