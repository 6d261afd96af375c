"""Trees on top of a stack, which are called once for each cell that their thresholds cut out.

The parts predict much the same as each other, so millions of predictions fall in few cells.
"""

import math
import threading
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.data.dense import value_codes
from gpu_pfi.engines.composed.parts import REACH
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import Output
from gpu_pfi.models.forms import Forest
from gpu_pfi_kernels.forest.binning import find_bins, search_trees

Answers: TypeAlias = dict[Output, HostArray]
"""Shaped (rows, outputs)."""

SLOTS_PER_ROW = 8
"""The most that a thread's table has for each row of its largest call."""

_SCATTER = np.uint64(0x9E3779B97F4A7C15)
_NO_CELL = np.uint64(2**64 - 1)


class _Table(threading.local):
    """A cell has one slot, from which it drives out any other."""

    cells = np.empty(0, np.uint64)
    answers: Answers


class FinalTrees:
    """`predict` is the model's own, and `form` what was read from it."""

    def __init__(
        self, predict: Callable[[HostArray], Answers], form: Forest, n_columns: int
    ) -> None:
        self._predict, self._encode, self._table = predict, form.encode, _Table()
        edges = [_edges(form.threshold[form.column == at]) for at in range(n_columns)]
        self._firsts = np.cumsum([0, *map(len, edges)])
        self._search = search_trees(np.concatenate(edges), self._firsts)
        self._n_bins = [len(each) + 2 for each in edges]

    def __call__(self, X: HostArray) -> tuple[Answers, HostArray]:
        """Also which values of X are near a threshold. The answers for their rows are rough."""
        try:
            values = np.ascontiguousarray(self._encode(X, np.arange(X.shape[1])))
        except Unsupported:  # The model may raise an error of its own.
            return self._predict(X), np.zeros(X.shape, np.bool_)
        bins, missing = np.empty(X.shape, np.int32), np.empty(X.shape[1], np.int32)
        Device().run(find_bins, 1, values, self._search, self._firsts, missing, bins)
        is_near = (bins & 1).astype(np.bool_)  # Edges come in pairs.
        if math.prod(self._n_bins) >= 2**64:
            return self._predict(X), is_near
        cells = np.zeros(len(X), np.uint64)
        for column, n_bins in zip(bins.view(np.uint32).T, self._n_bins, strict=True):
            cells *= np.uint64(n_bins)
            cells += column
        return self._look_up(cells, X), is_near

    def _look_up(self, cells: HostArray, X: HostArray) -> Answers:
        table, n_slots = self._table, 1 << (SLOTS_PER_ROW * len(X)).bit_length() - 1
        if len(table.cells) < n_slots:
            table.answers = {
                output: np.empty((n_slots, each.shape[1]), each.dtype)
                for output, each in self._predict(X[:1]).items()
            }
            table.cells = np.full(n_slots, _NO_CELL)
        shift = np.uint64(65 - len(table.cells).bit_length())
        slots = (cells * _SCATTER >> shift).view(np.int64)
        found = {output: each.take(slots, axis=0) for output, each in table.answers.items()}
        if len(new := np.flatnonzero(table.cells.take(slots) != cells)):
            places = value_codes(cells[new])
            rows = np.empty(places.max() + 1, np.intp)
            rows[places] = new
            table.cells[slots[rows]] = cells[rows]
            kept = table.cells[slots[rows]] == cells[rows]  # Two new cells may want one slot.
            for output, answers in self._predict(X[rows]).items():
                found[output][new] = answers[places]
                table.answers[output][slots[rows[kept]]] = answers[kept]
        return found


def _edges(thresholds: HostArray) -> HostArray:
    """The start and the end of each stretch that is within reach of a threshold."""
    thresholds = np.unique(thresholds[np.isfinite(thresholds)])
    if not len(thresholds):
        return np.full(2, np.inf)
    # A sum near 0 has the rounding of its terms.
    reach = REACH * np.maximum(abs(thresholds), np.median(abs(thresholds)) + 1e-30)
    starts, ends = thresholds - reach, thresholds + reach
    is_apart = starts[1:] > ends[:-1]
    return np.column_stack(
        [starts[np.append(True, is_apart)], ends[np.append(is_apart, True)]]
    ).ravel()
