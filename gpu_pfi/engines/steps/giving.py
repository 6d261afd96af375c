"""Rows that only give, through which the last step's engine gets outputs that were made again."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data import Rows, Table, as_table
from gpu_pfi.engines.steps.effects import Effect
from gpu_pfi.engines.steps.outputs import Patch, patched


class Change(NamedTuple):
    """What one variant does to each of some tables that stand side by side."""

    variant: int
    donors: HostArray
    effects: list[Effect]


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
        return np.concatenate([start + effect.changed for start, effect in pairs])


class GivingRows:
    """Blocks, each as long as the table, that hold the columns which some variants change.

    Changes of different columns share a block, since later steps cost as much for one as for all.
    """

    def __init__(self, own: SideBySide) -> None:
        self._own = own
        self.blocks: list[set[int]] = []
        """The columns that are taken in each."""
        self._placed: list[tuple[Change, slice]] = []

    def add(self, change: Change) -> None:
        columns, n_rows = set(self._own.changed_by(change).tolist()), self._own.n_rows
        if all(taken & columns for taken in self.blocks):
            self.blocks.append(set())
        block = next(at for at, taken in enumerate(self.blocks) if not taken & columns)
        self.blocks[block] |= columns
        self._placed.append((change, slice((1 + block) * n_rows, (2 + block) * n_rows)))

    def take(self) -> tuple[SideBySide, list[Change]]:
        """The own rows and then the blocks, which are emptied; and the changes, with their blocks
        as their donors."""
        made = SideBySide([self._extended(at) for at in range(len(self._own.tables))])
        donors = {rows.start: np.arange(rows.start, rows.stop) for _, rows in self._placed}
        changes = [
            Change(variant, donors[rows.start], [Effect(effect.changed) for effect in effects])
            for (variant, _, effects), rows in self._placed
        ]
        self.blocks, self._placed = [], []
        return made, changes

    def _extended(self, number: int) -> Table:
        table = self._own.tables[number]
        rows = np.tile(np.arange(table.n_rows), 1 + len(self.blocks))
        moved: dict[int, HostArray] = {}
        patches: list[Patch] = []
        for change, block in self._placed:
            effect = change.effects[number]
            for at, column in enumerate(effect.changed.tolist()):
                if effect.made is not None:
                    patches.append(Patch(block, column, effect.made[at]))
                    continue
                if column not in moved:
                    moved[column] = rows.copy()
                moved[column][block] = change.donors
        donors = np.array(list(moved.values()), np.intp).reshape(len(moved), len(rows)).T
        mixed = table.mixed(rows, np.array(list(moved), np.intp), donors)
        return as_table(patched(mixed.view(slice(0, len(rows))), patches)) if patches else mixed
