"""Tables over arrays and tensors, and the comparison of plain values that all tables share."""

import copy
import datetime
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    is_instance,
    namespace,
    on_device_of,
    on_gpu,
    to_current_gpu,
    to_device_of,
    to_host,
)
from gpu_pfi.data.conversion import bits_of, input_array, is_bfloat16
from gpu_pfi.data.table import Rows, Stack, Swap, Table

Wrap: TypeAlias = Callable[[Array], Any]
"""Puts a stack's buffer in the user's kind of container."""

ColumnIndex: TypeAlias = slice | Array
"""An index into the last axis."""

_MUTABLE_CELLS = (list, dict, set, bytearray, np.ndarray)
# Two values of one of these types are equal only if no model could tell them apart.
_EXACT_CELLS = frozenset({str, bytes, int, bool, datetime.date, np.str_, np.int64, np.bool_})


def dense_table(X: Any, is_part: bool = False) -> Table:
    """Only text, or a part of a dict or tuple, may have one dimension."""
    if isinstance(X, np.ma.MaskedArray):
        raise TypeError(
            "X is a masked array, whose mask models ignore. Pass X.astype(float).filled(numpy.nan)."
        )
    if isinstance(X, np.matrix):
        raise TypeError("X is a numpy.matrix. Pass numpy.asarray(X).")
    bfloat16 = is_bfloat16(X)
    values = input_array(bits_of(X) if bfloat16 else X, "X")
    if values.dtype.kind == "V":
        raise TypeError("X is a structured array. Pass pandas.DataFrame(X).")
    if values.ndim == 1 and is_text(values):
        return _VectorTable(values[:, None], _to_list if isinstance(X, Sequence) else _to_vector)
    wrap: Wrap = _to_array
    if is_instance(X, "torch", "Tensor"):
        wrap = _to_tensor
    elif hasattr(X, "__array_namespace__") and not (isinstance(X, np.ndarray) or on_gpu(X)):
        wrap = partial(_to_foreign, X.__array_namespace__())
    if bfloat16:
        wrap = partial(_from_bits, wrap, X.dtype)
    if values.ndim == 1 and is_part:
        return _VectorTable(values[:, None], partial(_from_column, wrap), bfloat16=bfloat16)
    return DenseTable(values, wrap, bfloat16=bfloat16)


def is_text(values: Array) -> bool:
    kind = values.dtype.kind
    return kind in "UST" or (kind == "O" and any(isinstance(cell, str | bytes) for cell in values))


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"X must have rows and columns, or be one column of text; its shape is {shape}. "
            "For a single feature, pass a one-column frame or numpy.reshape(X, (-1, 1))."
        )
    if 0 in shape[1:]:
        raise ValueError(f"X has no columns: its shape is {shape}. Pass at least one feature.")


def _to_array(buffer: Array) -> Array:
    return buffer.view()


def _to_vector(buffer: Array) -> Array:
    return buffer[:, 0]


def _to_list(buffer: Array) -> Any:
    return buffer[:, 0].tolist()


def _to_tensor(buffer: Array) -> Any:
    torch = sys.modules["torch"]
    return torch.from_dlpack(buffer) if on_gpu(buffer) else torch.from_numpy(buffer)


def _to_foreign(library: Any, buffer: Array) -> Any:
    # A copy, because libraries such as JAX rely on their arrays never changing.
    return library.from_dlpack(buffer.copy())


def _from_bits(wrap: Wrap, dtype: Any, buffer: Array) -> Any:
    return wrap(buffer).view(dtype)


def _from_column(wrap: Wrap, buffer: Array) -> Any:
    return wrap(buffer[:, 0])


class DenseTable(Table):
    """An array whose first axis is the rows and whose last is the features."""

    _bfloat16 = False
    """NumPy has no bfloat16, so its bits are held as int16: they are a float32's upper half."""

    _wrap: Wrap

    def __init__(
        self,
        values: Array,
        wrap: Wrap = _to_array,
        names: Sequence[Hashable] | None = None,
        bfloat16: bool = False,
    ) -> None:
        check_shape(values.shape)
        self._values, self._wrap, self._bfloat16 = values, wrap, bfloat16
        self.n_rows = len(values)
        self.named = names is not None
        self.names = range(values.shape[-1]) if names is None else names
        self.row_bytes = values.itemsize * math.prod(values.shape[1:])
        self.gpu_index = values.device.id if on_gpu(values) else None

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self._values.shape[1:])

    @property
    def stored(self) -> tuple[Array, Wrap]:
        """The array as it is held, and what puts a `buffer` in the user's kind of container."""
        return self._values, self._wrap

    def view(self, rows: Rows) -> Any:
        with on_device_of(self._values):
            return self._decoded(self._rows(rows))

    def stack(self, rows: Rows, copies: int = 1) -> Stack:
        return BufferStack(self.buffer(rows, copies), self._gather, self._wrap)

    def buffer(self, rows: Rows, copies: int) -> Array:
        """A private and contiguous copy of these rows, `copies` times over."""
        part = self._rows(rows)
        xp = namespace(part)
        with on_device_of(part):
            if copies == 1 and not isinstance(rows, slice):
                buffer = xp.ascontiguousarray(part)
            else:
                buffer = xp.empty((copies * len(part), *part.shape[1:]), part.dtype)
                _repeat(part, buffer.reshape(copies, *part.shape))
        return copy_mutable_cells(buffer)

    def same(self, first: Any, second: Any) -> bool:
        return same_values(input_array(first, "X"), input_array(second, "X"))

    def codes(self, columns: HostArray, rows: slice) -> Array:
        part = self._values[rows]
        with on_device_of(part):
            return joint_codes(
                value_codes(self._decoded(part[(slice(None), *step, column)]))
                for column in columns.tolist()
                for step in np.ndindex(part.shape[1:-1])
            )

    def column(self, position: int) -> Array:
        with on_device_of(self._values):
            values = self._decoded(self._values[..., position])
        return values.astype(object) if values.dtype.kind in "UST" else values

    def take(self, rows: Rows) -> "DenseTable":
        return self.with_values(self._rows(rows))

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> Table:
        values, moveaxis = self._rows(rows), namespace(self._values).moveaxis
        with on_device_of(values):
            columns, donors = to_device_of(columns, values), to_device_of(donors, values)
            moveaxis(values, -1, 1)[:, columns] = moveaxis(self._values, -1, 1)[donors, columns]
        return self.with_values(values)

    def drop(self, position: int) -> Table:
        kept = np.delete(np.arange(len(self.names)), position)
        names = [self.names[column] for column in kept.tolist()] if self.named else None
        with on_device_of(self._values):
            values = self._values[..., _as_index(kept, self._values)]
        return type(self)(values, self._wrap, names, self._bfloat16)

    def on_host(self) -> "DenseTable":
        return self if self.gpu_index is None else self.with_values(to_host(self._values))

    def on_gpu(self) -> "DenseTable":
        if self._values.dtype.kind not in "biuf" or self._values.itemsize > 8:
            return self
        import cupy

        if self.gpu_index == cupy.cuda.Device().id:
            return self
        if self.gpu_index is not None:
            return self.with_values(to_current_gpu(self._values))
        values = cupy.asarray(self._decoded(self._values))
        return DenseTable(values, names=self.names if self.named else None)

    def with_values(self, values: Array) -> "DenseTable":
        """A table of the same kind over another stored array."""
        return type(self)(values, self._wrap, self.names if self.named else None, self._bfloat16)

    def _rows(self, rows: Rows) -> Array:
        # Indexing, unlike `numpy.take`, does not first copy an array that is not contiguous.
        with on_device_of(self._values):
            return self._values[
                rows if isinstance(rows, slice) else to_device_of(rows, self._values)
            ]

    def _gather(self, columns: ColumnIndex, donors: Array) -> Array:
        if isinstance(columns, slice):
            return copy_mutable_cells(self._values[..., columns][donors])
        moveaxis = namespace(self._values).moveaxis
        return copy_mutable_cells(
            moveaxis(moveaxis(self._values, -1, 1)[donors[:, None], columns], 1, -1)
        )

    def _decoded(self, stored: Array) -> Array:
        """Stored values in a dtype that compiled code can read."""
        if self._bfloat16:
            return (stored.astype(np.int32) << 16).view(np.float32)
        return stored if stored.dtype.isnative else stored.astype(stored.dtype.newbyteorder())


class _VectorTable(DenseTable):
    """A lone column, which models take in one dimension."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        return ()

    def view(self, rows: Rows) -> Any:
        return super().view(rows)[:, 0]


_TextTable = _VectorTable  # Pickles of format 1 use this name.


class BufferStack(Stack):
    """One array, in which only the swapped columns are ever rewritten."""

    def __init__(self, buffer: Array, gather: Callable[[ColumnIndex, Array], Array], wrap: Wrap):
        self._buffer = buffer
        self._gather = gather
        self._wrap = wrap
        # For each place that is swapped now: its rows, its columns and its original values.
        self._displaced: dict[Hashable, tuple[slice, ColumnIndex, Array]] = {}

    @contextmanager
    def swapped(self, swaps: Sequence[Swap]) -> Iterator[Any]:
        with on_device_of(self._buffer):  # The model computes there too.
            self._swap(swaps)
            yield self._wrap(self._buffer)

    def _swap(self, swaps: Sequence[Swap]) -> None:
        buffer = self._buffer
        wanted = {(swap.at.indices(len(buffer)), *swap.columns.tolist()): swap for swap in swaps}
        # Restoring waits until now, since the next repeat often overwrites the very same places.
        for place in self._displaced.keys() - wanted.keys():
            at, columns, own = self._displaced.pop(place)
            buffer[at, ..., columns] = own
        for place, swap in wanted.items():
            if place not in self._displaced:
                columns = _as_index(swap.columns, buffer)
                self._displaced[place] = swap.at, columns, buffer[swap.at, ..., columns].copy()
            at, columns, _ = self._displaced[place]
            buffer[at, ..., columns] = self._gather(columns, to_device_of(swap.donors, buffer))


def _repeat(part: Array, copies: Array) -> None:
    if on_gpu(part) and part.flags.c_contiguous and part.nbytes >= 1 << 24:
        for each in copies:  # A plain memory copy is about three times as fast as a broadcast.
            each[...] = part
    else:
        copies[...] = part


def _as_index(columns: HostArray, array: Array) -> ColumnIndex:
    """The cheapest index for these columns: a slice needs no upload and no copy."""
    positions = columns.tolist()
    if positions and positions == list(range(positions[0], positions[0] + len(positions))):
        return slice(positions[0], positions[-1] + 1)
    return to_device_of(columns, array)


def copy_mutable_cells(values: Array) -> Array:
    """Copying an array of objects still shares its lists and dicts, so copy those as well."""
    if values.dtype == object and has_mutable_cells(values):
        cells = np.fromiter(map(copy.deepcopy, values.flat), object, values.size)
        return cells.reshape(values.shape)
    return values


def has_mutable_cells(objects: HostArray) -> bool:
    return any(issubclass(kind, _MUTABLE_CELLS) for kind in set(map(type, objects.flat)))


def same_values(first: Array, second: Array) -> bool:
    """Whether shapes, dtypes and values are equal, with NaN equal to NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.dtype.kind in "OT":
        return all(map(_same_cell, first.ravel().tolist(), second.ravel().tolist()))
    equal = first == second
    return bool(equal.all() or (equal | ((first != first) & (second != second))).all())


def _same_cell(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, np.ndarray):
        return same_values(first, second)
    if isinstance(first, dict):
        return _same_cell(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same_cell, first, second))
    return bool(first == second or (first != first and second != second))


def value_codes(values: Array) -> Array:
    """Codes from 0 up for one column. Numbers go by their bits, as a model may tell -0.0 from 0."""
    kind = values.dtype.kind
    if kind not in "biufMm" or values.itemsize > 8:
        return cell_codes(values.tolist())
    if kind == "f":
        xp = namespace(values)
        values = xp.where(xp.isnan(values), values.dtype.type("nan"), values)
    bits = values.view(f"u{values.itemsize}")
    if on_gpu(bits):
        return namespace(bits).unique(bits, return_inverse=True)[1]
    import pandas

    return pandas.factorize(bits)[0]


def cell_codes(cells: list[Any]) -> HostArray:
    """Codes from 0 up for Python objects. An object of an unknown type equals only itself."""
    kinds = set(map(type, cells)) - {type(None)}
    keys = cells if len(kinds) == 1 and kinds <= _EXACT_CELLS else list(map(_cell_key, cells))
    codes = {key: code for code, key in enumerate(dict.fromkeys(keys))}
    return np.fromiter(map(codes.__getitem__, keys), np.intp, len(keys))


def _cell_key(cell: Any) -> object:
    """Python's own equality is too generous: 1, 1.0 and True are all equal."""
    kind = type(cell)
    if kind in _EXACT_CELLS:
        return kind, cell
    return (kind, cell.hex()) if isinstance(cell, float) else id(cell)


def joint_codes(each: Iterable[Array]) -> Array:
    """Codes for the combinations of several columns' codes."""
    remaining = iter(each)
    joint = next(remaining)
    for codes in remaining:
        if not len(joint) or int(joint.max()) + 1 == len(joint):
            break  # Every row is alone already.
        joint = value_codes(joint.astype(np.int64) * len(joint) + codes)
    return joint
