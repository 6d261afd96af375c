"""Which column each output of column-wise steps is made from, found by running them.

A shuffle may leave a rare flag or category where it was, so nothing here is left to chance. For
each output it takes a witness: a row in which that output differs from the first row's. It then
lists the witnesses, and transforms them again with column j moved j rows down. How far an output's
witness has moved is the position of its column.
"""

import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpu_pfi.backend.arrays import HostArray, is_instance, is_sparse
from gpu_pfi.backend.memory import Budget
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data import Rows, Table, as_table
from gpu_pfi.errors import Unsupported, describe, is_out_of_memory
from gpu_pfi.models.pipelines import Transform
from gpu_pfi.models.pipelines.known import Layout

CONSTANT = -1
"""The source of an output that is the same in all of a table's rows."""

FIRST_ROWS = 4096
"""So many rows take about as long as a call on a frame does, and show most outputs."""

CLEAR = 1e-4
"""A difference beyond this share of a value, or of 1, is no rounding."""

MOST_OF = 0.63
"""Of its witness's difference, what counts as an output's change. Data favours no such share."""

LONGEST_MOVE = 256
"""In rows. Among more columns, a position is read as two digits."""

_MISSING, _INFINITE, _STORED_ZERO = 1e30, 2e30, 3e30
"""These stand for values that cannot be subtracted, or that a model may tell from an absent one."""


class Source(Protocol):
    """The part of a `Table` that is needed here."""

    n_rows: int
    names: Sequence[Hashable]
    row_bytes: int

    def view(self, rows: Rows) -> Any: ...

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> "Source": ...


class Owners(NamedTuple):
    sources: HostArray
    """For each output, the position of the column that it is made from, or `CONSTANT`."""

    transformed: Table | None = None
    """All rows, if they were transformed at once on the way."""

    def outputs_of(self, groups: Sequence[HostArray]) -> list[HostArray]:
        """For each set of columns, the outputs that are made from it."""
        order = np.argsort(self.sources, kind="stable")
        n_columns = 1 + max(int(group.max(initial=0)) for group in groups)
        edges = np.searchsorted(self.sources[order], np.arange(n_columns + 1))
        return [
            np.sort(np.concatenate([order[:0], *(order[edges[c] : edges[c + 1]] for c in group)]))
            for group in groups
        ]


def find_owners(
    transform: Transform | None, layout: Layout, table: Source, budget: Budget
) -> Owners:
    """Raises `Unsupported` if the steps do not behave as column-wise ones."""
    if layout.is_source:
        assert layout.peers is not None
        return Owners(layout.peers)
    assert transform is not None
    # Encoding may make a row hundreds of times as large.
    count = min(table.n_rows, FIRST_ROWS, max(budget.fitting(256 * table.row_bytes), 2))
    head = transformed_table(transform, table, slice(0, count))
    whole, width = head if count == table.n_rows else None, len(head.names)
    if len(table.names) == 1:
        return Owners(np.zeros(width, np.intp), whole)
    peers = np.arange(width) if layout.peers is None else layout.peers
    if len(peers) != width:
        raise Unsupported("its steps make another number of columns than they were fitted to")

    witnesses = _Witnesses(head, peers)
    row_bytes = 4 * (table.row_bytes + 2 * head.row_bytes) + 16 * len(table.names)
    piece = budget.fitting(row_bytes)
    for rows in blocks(table.n_rows, piece) if whole is None else ():
        if not len(witnesses.unclear()):
            break
        made = transformed_table(transform, table, rows)
        witnesses.look(made, rows.start)
        whole = made if piece >= table.n_rows else None

    outputs, sources = witnesses.best_among_peers(), np.full(peers.max() + 1, CONSTANT)
    if len(outputs):
        sources[peers[outputs]] = _follow(transform, table, witnesses, outputs, piece)
    return Owners(sources[peers], whole)


def transformed_table(transform: Transform, table: Source, rows: slice) -> Table:
    made = transform(table.view(rows))
    try:
        return as_table(made)
    except (TypeError, ValueError) as error:
        raise Unsupported("its steps make no table of rows and named columns") from error


class _Witnesses:
    """For each output, the row that differs most from the first, of those looked at."""

    def __init__(self, head: Table, peers: HostArray) -> None:
        self._peers, self._first = peers, _numbers(head.take(slice(0, 1)), np.arange(len(peers)))
        first = self._first.toarray()[0] if is_sparse(self._first) else self._first[0]
        self._clear = CLEAR * np.maximum(abs(first), 1)
        self.rows, self.differences = np.zeros(len(peers), np.intp), np.zeros(len(peers))
        self.look(head, 0)

    def unclear(self) -> HostArray:
        clear_peers = self._peers[self.differences > self._clear]
        return np.flatnonzero(~np.isin(self._peers, clear_peers))

    def look(self, made: Table, first_row: int) -> None:
        outputs = self.unclear()
        found = self.differences_in(made, outputs)
        if is_sparse(found):
            largest, rows = np.zeros(len(outputs)), np.zeros(len(outputs), np.intp)
            np.maximum.at(largest, found.col, found.data)
            is_largest = found.data == largest[found.col]
            rows[found.col[is_largest]] = found.row[is_largest]
        else:
            largest, rows = found.max(axis=0), found.argmax(axis=0)
        better = largest > self.differences[outputs]
        self.differences[outputs[better]] = largest[better]
        self.rows[outputs[better]] = first_row + rows[better]

    def differences_in(self, made: Table, outputs: HostArray) -> Any:
        """(rows, these outputs), as an array or in COO format."""
        values, first = _numbers(made, outputs), self._first[:, outputs]
        if is_sparse(values):
            return abs(values - first[np.zeros(made.n_rows, np.intp)]).tocoo()
        return np.abs(np.subtract(values, first, out=values), out=values)

    def best_among_peers(self) -> HostArray:
        order = np.argsort(-self.differences / self._clear, kind="stable")
        best = order[np.unique(self._peers[order], return_index=True)[1]]
        return np.asarray(best[self.differences[best] > 0])


def _follow(
    transform: Transform, table: Source, witnesses: _Witnesses, outputs: HostArray, piece: int
) -> HostArray:
    """The columns with whose values these outputs' witnesses move."""
    listed, columns = np.unique(witnesses.rows[outputs]), np.arange(len(table.names))
    has_one_digit = len(columns) <= max(LONGEST_MOVE, len(listed))
    radix = len(columns) if has_one_digit else math.isqrt(len(columns)) + 1
    # One copy of the list stays as it is, and one is moved by each digit. Row 0 fills the gaps.
    moves = np.stack([0 * columns, columns % radix, columns // radix][: 3 - has_one_digit])
    padded, length = np.pad(listed, radix), len(listed) + radix
    first_change = np.full((len(moves), len(outputs)), length)
    n_changes = np.zeros_like(first_change)
    for part in blocks(len(moves) * length, piece):
        copy, place = np.divmod(np.arange(part.start, part.stop), length)
        mixed = table.mixed(0 * place, columns, padded[radix + place[:, None] - moves[copy]])
        try:
            made = transformed_table(transform, mixed, slice(0, mixed.n_rows))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Unsupported(f"its steps fail on mixed rows ({describe(error)})") from error
        found, least = witnesses.differences_in(made, outputs), witnesses.differences[outputs]
        if is_sparse(found):
            changed = found.data > MOST_OF * least[found.col]
            rows, which = found.row[changed], found.col[changed]
        else:
            rows, which = np.nonzero(found > MOST_OF * least)
        np.minimum.at(first_change, (copy[rows], which), place[rows])
        np.add.at(n_changes, (copy[rows], which), 1)
    digits = first_change[1:] - first_change[0]
    sources = radix ** np.arange(len(digits)) @ digits
    is_moved_whole = n_changes.all() and (n_changes == n_changes[0]).all()
    if not is_moved_whole or digits.min() < 0 or sources.max() >= len(columns):
        raise Unsupported("an output of its steps does not follow one column alone")
    return np.asarray(sources)


def _numbers(made: Table, outputs: HostArray) -> Any:
    """A private float64 matrix of finite numbers, which differ where the values do."""
    rows = made.view(slice(0, made.n_rows))
    if is_sparse(rows):
        matrix = rows[:, outputs].astype(np.float64)
        matrix.data = np.where(matrix.data == 0, _STORED_ZERO, _finite(matrix.data))
        return matrix
    if isinstance(rows, np.ndarray) and rows.ndim != 2:
        raise Unsupported("its steps make an array that has not two dimensions")
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
        return _finite(rows[:, outputs].astype(np.float64, copy=False))
    if is_instance(rows, "pandas", "DataFrame") and all(t.kind in "biuf" for t in set(rows.dtypes)):
        return _finite(rows.iloc[:, outputs].to_numpy(np.float64, copy=True, na_value=np.nan))
    return _finite(np.array([_as_floats(made.column(at)) for at in outputs.tolist()]).T)


def _as_floats(values: HostArray) -> HostArray:
    """A value gets the same number whatever dtype the rows that come with it give its column."""
    if values.dtype.kind in "biufMm":
        return values.astype(np.float64)
    import pandas

    try:
        codes, cells = pandas.factorize(values)
    except TypeError as error:
        raise Unsupported("its steps make objects that are neither numbers nor labels") from error
    numbers = [cell if isinstance(cell, Real) else hash(cell) % 2**52 for cell in cells]
    return np.asarray(np.array([*numbers, np.nan], np.float64)[codes])


def _finite(values: HostArray) -> HostArray:
    if np.isfinite(values).all():
        return values
    return np.nan_to_num(values, copy=False, nan=_MISSING, posinf=_INFINITE, neginf=-_INFINITE)
