"""Rows that only give, through which the last step's engine gets outputs that were made again."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data import Rows, Table, as_table
from gpu_pfi.engines.steps.effects import Effect
from gpu_pfi.engines.steps.outputs import joined


class Change(NamedTuple):
    """What one variant does to each of some tables that stand side by side."""

    variant: int
    donors: HostArray
    effects: list[Effect]

    def without_outputs(self) -> "Change":
        return self._replace(effects=[Effect(effect.changed) for effect in self.effects])


class SideBySide:
    """Tables of the same rows, whose columns are numbered in turn."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables, self.n_rows = tables, tables[0].n_rows
        self._starts = list(accumulate((len(table.names) for table in tables), initial=0))
        self.names: Sequence[Hashable] = range(self._starts[-1])
        self.row_bytes = sum(table.row_bytes for table in tables)

    def view(self, rows: Rows) -> list[Any]:
        return [table.view(rows) for table in self.tables]

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> "SideBySide":
        parts = []
        for table, start in zip(self.tables, self._starts, strict=False):
            own = (columns >= start) & (columns < start + len(table.names))
            parts.append(table.mixed(rows, columns[own] - start, donors[:, own]))
        return SideBySide(parts)

    def changed_by(self, change: Change) -> HostArray:
        pairs = zip(self._starts, change.effects, strict=False)
        return np.concatenate([start + e.changed for start, e in pairs if e.changed is not None])

    def with_giving_rows(self, changes: Sequence[Change]) -> tuple["SideBySide", list[int]]:
        """These rows, then blocks of as many with the changed columns; and each change's block.

        Changes of different columns share a block, since later steps cost as much for one as for
        all.
        """
        taken: list[set[int]] = []
        numbers = []
        for change in changes:
            columns = set(self.changed_by(change).tolist())
            number = next((at for at, used in enumerate(taken) if not used & columns), len(taken))
            taken += [set()] * (number == len(taken))
            taken[number] |= columns
            numbers.append(1 + number)
        parts = [
            _extended(table, [change.effects[at] for change in changes], changes, numbers)
            for at, table in enumerate(self.tables)
        ]
        return SideBySide(parts), numbers


def _extended(
    table: Table, effects: list[Effect], changes: Sequence[Change], numbers: list[int]
) -> Table:
    own, made = np.arange(table.n_rows), [table.view(slice(0, table.n_rows))]
    columns = np.unique(np.concatenate([effect.changed for effect in effects]))  # type: ignore[misc]
    donors = np.empty((len(columns), 1 + max(numbers), len(own)), np.intp)
    donors[...] = own
    for effect, change, number in zip(effects, changes, numbers, strict=True):
        places = np.searchsorted(columns, effect.changed)  # type: ignore[arg-type]
        if effect.made is None:
            donors[places, number] = change.donors
        else:
            donors[places, number] += len(made) * len(own)
            made.append(effect.made)
    rows = np.tile(own, donors.shape[1])
    whole = as_table(joined(made)) if made[1:] else table
    return whole.mixed(rows, columns, donors.reshape(len(columns), len(rows)).T)
