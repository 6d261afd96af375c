"""A few hundred rows that hold all of the data's unusual values, in every column at once.

Real rows would need one each for most such values. These are mixed: each column takes its values
from rows of its own. Rare flags then meet, and missing values reach nodes deep in a tree.
"""

import math
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data import Table
from gpu_pfi.engines.base import spread
from gpu_pfi.engines.examples import MISSING, Examples

UNMIXED = -1
"""In place of an example's column: it must be taken as a whole real row."""

REAL_ROWS = 16
MISSING_SHARE = 0.25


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
