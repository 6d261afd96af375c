"""The table over a dict or tuple of arrays, tensors and frames, each of which has its own table."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    is_instance,
    is_sparse,
    to_current_gpu,
    to_device_of,
)
from gpu_pfi.data.conversion import is_frame, parts_of, with_parts
from gpu_pfi.data.dense import DenseTable, joint_codes
from gpu_pfi.data.regions import RegionTable
from gpu_pfi.data.table import Rows, Stack, Swap, Table


def has_parts(X: Any, y: Any) -> bool:
    """Whether X is a dict or tuple of parts, rather than one container or a tuple of rows.

    Entries of one shape could be either, so y's length decides. Without it, rows are taken to
    outnumber columns.
    """
    if isinstance(X, Mapping) or (isinstance(X, tuple) and hasattr(X, "_fields")):
        return not is_sparse(X)
    if not isinstance(X, tuple) or not X:
        return False
    if any(isinstance(entry, Mapping) or is_frame(entry) or is_sparse(entry) for entry in X):
        return True
    shapes = set(map(_outer_shape, X))
    if shapes == {()}:
        return False
    if len(shapes) > 1:  # Lists may be rows, of which some are too short.
        all_lists = all(isinstance(entry, list | tuple) for entry in X)
        return not all_lists or _outer_shape(y)[:1] not in [(), (len(X),)]
    (length, *_), n_rows = shapes.pop(), next(iter(_outer_shape(y)), None)
    if length == len(X):  # A DataLoader's sample may have as few rows as it has parts.
        return is_instance(X[0], "torch", "Tensor")
    return n_rows != len(X) if n_rows in (len(X), length) else length > len(X)


def _outer_shape(values: Any) -> tuple[int, ...]:
    if hasattr(values, "shape"):
        return tuple(values.shape)
    is_sized = hasattr(values, "__len__") and not isinstance(values, str | bytes)
    return (len(values),) if is_sized else ()


class PartsTable(Table):
    """The columns of all parts, side by side in the order of the parts."""

    named = True

    def __init__(self, X: Any, tables: Mapping[Hashable, Table]) -> None:
        kind = "tuple" if isinstance(X, tuple) else "dict"
        if not tables:
            raise ValueError(f"X is an empty {kind}. Pass at least one feature.")
        lengths = {key: table.n_rows for key, table in tables.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"The parts of X differ in their numbers of rows: {lengths}. Give each part the "
                "rows as its first axis. Anything that all rows share goes to the model in "
                "gpu_pfi.Predictor(model, forward=...)."
            )
        self.irregular = f"X is a {kind} of parts, which fast engines do not read"
        self._empty = with_parts(X, dict.fromkeys(tables))
        self._all_tensors = all(is_instance(p, "torch", "Tensor") for p in parts_of(X).values())
        self._hold(tables)

    def _hold(self, tables: Mapping[Hashable, Table]) -> None:
        self._tables, self._parts = dict(tables), {}
        names: list[Hashable] = []
        for key, table in tables.items():
            self._parts[key] = range(len(names), len(names) + len(table.names)), table
            names += [f"{key}[{name}]" for name in table.names] if table.row_shape else [key]
        whole = [key for key, table in tables.items() if table.row_shape]
        if repeated := [name for name, count in Counter(names + whole).items() if count > 1]:
            raise ValueError(f"X has duplicated column names: {repeated}. Rename those parts.")
        self.names = names
        self._keys, each = list(tables), list(tables.values())
        self._starts = np.array([columns.start for columns, _ in self._parts.values()])
        self.n_rows = each[0].n_rows
        self.row_bytes = sum(table.row_bytes for table in each)
        self.gpu_index = next((t.gpu_index for t in each if t.gpu_index is not None), None)
        self.indexed = any(table.indexed for table in each)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return max((table.row_shape for table in self._tables.values()), key=len)

    @property
    def parts(self) -> Mapping[Hashable, tuple[range, Table]]:
        return self._parts

    def view(self, rows: Rows) -> Any:
        return self.container({key: table.view(rows) for key, table in self._tables.items()})

    def container(self, parts: Mapping[Hashable, Any]) -> Any:
        return with_parts(self._empty, parts)

    def stack(self, rows: Rows, copies: int = 1) -> Stack:
        stacks = {key: table.stack(rows, copies) for key, table in self._tables.items()}
        return _PartsStack(self, stacks)

    def by_part(self, columns: HostArray) -> Iterator[tuple[Hashable, HostArray, HostArray]]:
        """For each part that has some of the columns: its key, which, and their places in it."""
        owners = self._starts.searchsorted(columns, "right") - 1
        for owner in dict.fromkeys(owners.tolist()):
            own = owners == owner
            yield self._keys[owner], own, columns[own] - self._starts[owner]

    def same(self, first: Any, second: Any) -> bool:
        """Each use of a stack has a new container, so a part that was put into it does no harm."""
        first, second = parts_of(first), parts_of(second)
        return all(table.same(first[key], second[key]) for key, table in self._tables.items())

    def codes(self, columns: HostArray, rows: slice) -> Array:
        xp = np if self.gpu_index is None else sys.modules["cupy"]
        each = (self._tables[key].codes(own, rows) for key, _, own in self.by_part(columns))
        return joint_codes(to_device_of(codes, xp.empty(0)) for codes in each)

    def column(self, position: int) -> Array:
        ((key, _, own),) = self.by_part(np.array([position]))
        return self._tables[key].column(int(own[0]))

    def take(self, rows: Rows) -> Table:
        return self._with_each(lambda table: table.take(rows))

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> Table:
        mixed = {
            key: self._tables[key].mixed(rows, own, donors[:, which])
            for key, which, own in self.by_part(columns)
        }
        return self._with(
            {k: mixed.get(k) or table.take(rows) for k, table in self._tables.items()}
        )

    def drop(self, position: int) -> Table:
        ((key, _, own),) = self.by_part(np.array([position]))
        tables = dict(self._tables)
        if len(tables[key].names) > 1:
            return self._with(tables | {key: tables[key].drop(int(own[0]))})
        if isinstance(self._empty, tuple) or len(tables) == 1:
            raise ValueError(f"y names part {key!r}, which X cannot spare. Pass y apart from X.")
        del tables[key]
        return self._with(tables)

    def on_host(self) -> Table:
        return self if self.gpu_index is None else self._with_each(lambda table: table.on_host())

    def on_gpu(self) -> Table:
        """Only tensors move, because only they stay the kind of container that they were."""
        return self._with_each(_tensor_on_gpu) if self._all_tensors else self

    def _with_each(self, change: Callable[[Table], Table]) -> Table:
        return self._with({key: change(table) for key, table in self._tables.items()})

    def _with(self, tables: Mapping[Hashable, Table]) -> Table:
        other = copy.copy(self)
        other._hold(tables)
        return other


def _tensor_on_gpu(table: Table) -> Table:
    import cupy  # noqa: F401

    if isinstance(table, RegionTable):
        return table.over(_tensor_on_gpu(table.base))
    assert isinstance(table, DenseTable)
    return table.with_values(to_current_gpu(table.stored[0]))


class _PartsStack(Stack):
    def __init__(self, table: PartsTable, stacks: Mapping[Hashable, Stack]) -> None:
        self._table, self._stacks = table, stacks

    @contextmanager
    def swapped(self, swaps: Sequence[Swap]) -> Iterator[Any]:
        shares: dict[Hashable, list[Swap]] = {key: [] for key in self._stacks}
        for at, columns, donors in swaps:
            for key, _, own in self._table.by_part(columns):
                shares[key].append(Swap(at, own, donors))
        with ExitStack() as held:
            yield self._table.container(
                {key: held.enter_context(self._stacks[key].swapped(shares[key])) for key in shares}
            )
