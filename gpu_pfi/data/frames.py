"""Tables over data frames.

Columns are moved by each library's own calls and by position, as narwhals does not promise to keep
an index or field metadata, or to leave cuDF's donors on the GPU.
"""

import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    is_instance,
    namespace,
    on_gpu,
    sole_dtype,
    to_device_of,
)
from gpu_pfi.data.conversion import (
    column_names,
    frame_series,
    parts_of,
    series_values,
    stack_columns,
    too_large_for_float,
    without_string_views,
)
from gpu_pfi.data.dense import (
    BufferStack,
    ColumnIndex,
    DenseTable,
    cell_codes,
    check_shape,
    copy_mutable_cells,
    has_mutable_cells,
    is_text,
    joint_codes,
    same_values,
    value_codes,
)
from gpu_pfi.data.table import Rows, Stack, Swap, Table

_TEXT_BYTES = 32  # This is a guess, for cells of no fixed size.


def frame_table(frame: Any, lone: bool = False) -> Table:
    """`lone` says that the frame wraps one series, which the model must get as a series."""
    if is_instance(frame, "pandas", "DataFrame"):
        return _PandasTable(frame, lone)
    return (_CudfTable if is_instance(frame, "cudf", "DataFrame") else _ColumnarTable)(frame, lone)


def series_table(series: Any, is_part: bool = False) -> Table:
    """A lone column of text, or a part of a dict or tuple. The model gets a series again."""
    is_cudf = is_instance(series, "cudf", "Series", "Index")
    if not is_part and not (
        series.dtype.kind in "OU" if is_cudf else is_text(series_values(series))
    ):
        check_shape((len(series),))
    if is_instance(series, "pyarrow", "Array", "ChunkedArray"):
        return frame_table(sys.modules["pyarrow"].table({"": series}), lone=True)
    if is_instance(series, "polars", "Series"):
        return frame_table(series.to_frame(), lone=True)
    series = sys.modules["cudf" if is_cudf else "pandas"].Series(series)
    return frame_table(series.to_frame(name=series.name), lone=True)


def check_same_order(X: Any, values: Any, argument: str) -> None:
    """Raise ValueError if `values` has the index labels of X in another order.

    Indexes with different labels cannot be meant to pair by label, so they pass.
    """
    for key, part in _indexed_parts(X).items():
        _check_order(part, f"X[{key!r}]", values, argument)
    _check_order(X, "X", values, argument)


def check_parts_in_order(X: Any) -> None:
    for (key, part), (later_key, later) in combinations(_indexed_parts(X).items(), 2):
        _check_order(part, f"X[{key!r}]", later, f"X[{later_key!r}]")


def _indexed_parts(X: Any) -> dict[Hashable, Any]:
    """One part for each index. The columns of one frame share theirs."""
    found: dict[Hashable, Any] = {}
    for key, part in parts_of(X).items():
        index = _index_of(part)
        if index is not None and not any(index.equals(each.index) for each in found.values()):
            found[key] = part
    return found


def _check_order(X: Any, name: str, values: Any, argument: str) -> None:
    own, other = _index_of(X), _index_of(values)
    if own is None or other is None or len(own) != len(other):
        return
    one_library = is_instance(own, "pandas", "Index") == is_instance(other, "pandas", "Index")
    if one_library and own.equals(other):
        return
    own, other = (each.to_pandas() if hasattr(each, "to_pandas") else each for each in (own, other))
    # Codes also match the labels that `equals` tells apart by their dtypes alone.
    codes, labels = own.append(other).factorize(use_na_sentinel=False)
    first, second = np.split(codes, 2)
    shared = all(np.bincount(half, minlength=len(labels)).all() for half in (first, second))
    if not shared or np.array_equal(first, second):
        return
    by_label = (
        f"{argument}.loc[{name}.index]"
        if own.is_unique
        else f"{name} and {argument} in one order (labels repeat, so take both from one frame)"
    )
    raise ValueError(
        f"{argument} has the same index labels as {name} in another order, so its rows could pair "
        f"by label or by position. Pass {by_label} to pair by label, or {argument}.to_numpy() to "
        "pair by position."
    )


def _index_of(data: Any) -> Any:
    labelled = any(is_instance(data, name, "DataFrame", "Series") for name in ("pandas", "cudf"))
    return data.index if labelled else None


def _cell_bytes(dtype: Any) -> int:
    if dtype.kind in "biufMm":
        return getattr(dtype, "itemsize", 8)
    return 4 if isinstance(dtype, sys.modules["pandas"].CategoricalDtype) else _TEXT_BYTES


def _arrow_take(column: Any, rows: HostArray) -> Any:
    return without_string_views(column).take(rows).cast(column.type)


def _keeps_labels(rows: Rows, copies: int) -> bool:
    return copies == 1 and isinstance(rows, slice)


class _FrameTable(Table):
    """What the tables of all frame libraries share. Subclasses supply their library's calls."""

    def __init__(self, frame: Any, lone: bool) -> None:
        check_shape(frame.shape)
        names = column_names(frame) or ()
        if len(set(names)) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            raise ValueError(f"X has duplicated column names: {repeated}. Rename or drop them.")
        self._frame = frame
        self._lone = lone
        self.n_rows = len(frame)
        self.named = not (lone and names[0] in (None, ""))
        self.names = names if self.named else range(1)
        self.gpu_index = None

    @property
    def row_shape(self) -> tuple[int, ...]:
        return () if self._lone else super().row_shape

    def view(self, rows: Rows) -> Any:
        return self._container(self._rows(rows))

    def stack(self, rows: Rows, copies: int = 1) -> Stack:
        positions = self._tiled(rows, copies)
        base = self._copy(positions, _keeps_labels(rows, copies))
        return _FrameStack(positions, lambda new: self._container(self._replace(base, new)))

    def codes(self, columns: HostArray, rows: slice) -> Array:
        return joint_codes(self._codes(position, rows) for position in columns.tolist())

    def column(self, position: int) -> Array:
        return series_values(self._series(self._frame, position))

    def take(self, rows: Rows) -> Table:
        return frame_table(self._rows(rows), self._lone)

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> Table:
        sources = dict(zip(columns.tolist(), map(self._tiled, donors.T), strict=True))
        base = self._copy(self._tiled(rows), False)
        return frame_table(self._replace(base, sources), self._lone)

    def bytes_on(self, gpu_index: int) -> int:
        if self._array_dtype is None:
            return 0
        return self.n_rows * len(self.names) * self._array_dtype.itemsize

    @cached_property
    def _array_dtype(self) -> np.dtype[Any] | None:
        """That of the frame as one array, which one column can widen; None unless numeric."""
        if not self._all_numeric():
            return None
        head = self._rows(slice(0, 1))
        return np.result_type(*{series_values(each).dtype for each in frame_series(head)})

    def on_gpu(self) -> Table:
        if not self._all_numeric():
            return self
        values = stack_columns([self.column(position) for position in range(len(self.names))])
        if values is None:
            return self
        # LightGBM rounds an array of integers to float32, but not a frame of them.
        whole = values.dtype.kind in "iu" and self.gpu_index is None
        if whole and max(int(values.max()), -int(values.min())) > 2**24:
            return self
        return DenseTable(values, names=self.names).on_gpu()

    def _container(self, frame: Any) -> Any:
        return self._series(frame, 0) if self._lone else frame

    def _same(self, first: Any, second: Any) -> bool:
        """Compares column by column, since Arrow's own `equals` fails on NaN."""
        pairs = ((self._series(first, j), self._series(second, j)) for j in range(first.shape[1]))
        return all(a.equals(b) or same_values(series_values(a), series_values(b)) for a, b in pairs)

    def _tiled(self, rows: Rows, copies: int = 1) -> Array:
        """The positions of these rows, `copies` times over, on the table's device."""
        xp = np if self.gpu_index is None else sys.modules["cupy"]
        if isinstance(rows, slice):
            return xp.tile(xp.arange(*rows.indices(self.n_rows)), copies)
        return xp.tile(to_device_of(rows, xp.empty(0)).astype(np.int64), copies)

    @abstractmethod
    def _rows(self, rows: Rows) -> Any:
        """A frame of these rows, which may share memory."""

    @abstractmethod
    def _series(self, frame: Any, position: int) -> Any: ...

    @abstractmethod
    def _copy(self, positions: Array, keeps_labels: bool) -> Any:
        """A frame of these rows, through which the user's cannot be changed."""

    @abstractmethod
    def _replace(self, base: Any, sources: dict[int, Array]) -> Any:
        """A new frame that shares the columns of `base`, except those in `sources`.

        `sources` maps a column's position to the rows of the table that it takes its values from.
        """

    @abstractmethod
    def _codes(self, position: int, rows: slice) -> Array: ...

    @abstractmethod
    def _all_numeric(self) -> bool: ...


class _FrameStack(Stack):
    """Gathers each swapped column anew, which keeps any dtype, and shares all the others."""

    def __init__(self, positions: Array, build: Callable[[dict[int, Array]], Any]) -> None:
        self._positions = positions
        self._build = build

    @contextmanager
    def swapped(self, swaps: Sequence[Swap]) -> Iterator[Any]:
        sources: dict[int, Array] = {}
        for at, columns, donors in swaps:
            for column in columns.tolist():
                if column not in sources:
                    sources[column] = self._positions.copy()
                sources[column][at] = to_device_of(donors, self._positions)
        yield self._build(sources)


class _IndexedTable(_FrameTable):
    """What pandas and cuDF share."""

    indexed = True

    def drop(self, position: int) -> Table:
        kept = np.delete(np.arange(len(self.names)), position).tolist()
        return frame_table(self._frame.iloc[:, kept])

    def _rows(self, rows: Rows) -> Any:
        if isinstance(rows, slice):
            return self._frame.iloc[rows]
        return self._frame.take(self._tiled(rows))

    def _series(self, frame: Any, position: int) -> Any:
        return frame.iloc[:, position]


class _PandasTable(_IndexedTable):
    def __init__(self, frame: Any, lone: bool) -> None:
        super().__init__(frame, lone)
        self._arrays: dict[int, Any] = {}
        self._dtypes = frame.dtypes.tolist()
        self.row_bytes = sum(map(_cell_bytes, self._dtypes))

    def stack(self, rows: Rows, copies: int = 1) -> Stack:
        pandas = sys.modules["pandas"]
        plain = type(self._frame) is pandas.DataFrame and not self._lone
        if not plain or sole_dtype(self._dtypes) is None:
            return super().stack(rows, copies)
        # A frame over one buffer is an array to scikit-learn without a copy.
        part = self._rows(rows)
        buffer = np.empty((len(self.names), copies, len(part)), self._dtypes[0])
        buffer[...] = part.to_numpy().T[:, None]
        index = self._index(self._tiled(rows, copies), _keeps_labels(rows, copies))
        labels = part.columns.copy()

        def wrap(values: HostArray) -> Any:
            frame = pandas.DataFrame(values, index=index, columns=labels, copy=False)
            return frame.__finalize__(self._frame)

        return BufferStack(buffer.reshape(len(self.names), -1).T, self._gather, wrap)

    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> Table:
        """Build the frame in one step: setting its columns one by one outlasts a small call."""
        pandas, frame = sys.modules["pandas"], self._frame
        if type(frame) is not pandas.DataFrame or self._with_mutable_cells:
            return super().mixed(rows, columns, donors)
        head = frame.iloc[:1]  # Its `values` are a view only if the frame is one block.
        if sole_dtype(self._dtypes) is not None and np.shares_memory(head.values, head.values):
            values = DenseTable(frame.values).mixed(rows, columns, donors).view(slice(None))
            whole = pandas.DataFrame(values, columns=frame.columns, copy=False)
            return frame_table(whole, self._lone)
        sources, made = dict(zip(columns.tolist(), donors.T, strict=True)), {}
        for position, dtype in enumerate(self._dtypes):
            values = self._array(position)[sources.get(position, rows)]
            # Without its dtype, a column of objects would be inferred to be text or dates.
            made[position] = (
                pandas.Series(values, dtype=dtype) if dtype == np.dtype(object) else values
            )
        mixed = pandas.DataFrame(made, copy=False)
        mixed.columns = frame.columns
        return frame_table(mixed, self._lone)

    def same(self, first: Any, second: Any) -> bool:
        if first.equals(second):
            return True
        return not self._lone and first.dtypes.equals(second.dtypes) and self._same(first, second)

    def _array(self, position: int) -> Any:
        """A column as a NumPy array, or as an extension array if its dtype is pandas' own."""
        if position not in self._arrays:
            series = self._series(self._frame, position)
            plain = isinstance(series.dtype, np.dtype)
            self._arrays[position] = series.to_numpy() if plain else series.array
        return self._arrays[position]

    def _gather(self, columns: ColumnIndex, donors: HostArray) -> HostArray:
        positions = range(len(self.names))[columns] if isinstance(columns, slice) else columns
        return np.array([self._array(position)[donors] for position in positions]).T

    def _index(self, positions: HostArray, keeps_labels: bool) -> Any:
        index = self._frame.index
        if not keeps_labels:
            return sys.modules["pandas"].RangeIndex(len(positions))
        # Taking all rows would lose an index's frequency.
        return index.copy() if len(positions) == len(index) else index.take(positions)

    @cached_property
    def _with_mutable_cells(self) -> list[int]:
        return [
            position
            for position, dtype in enumerate(self._dtypes)
            if dtype == np.dtype(object) and has_mutable_cells(self._array(position))
        ]

    def _copy(self, positions: Array, keeps_labels: bool) -> Any:
        base = self._frame.take(positions)
        if len(positions) == self.n_rows:
            base = base.copy()  # Taking every row in order shares memory.
        base.index = self._index(positions, keeps_labels)
        return self._replace(base, dict.fromkeys(self._with_mutable_cells, positions))

    def _replace(self, base: Any, sources: dict[int, Array]) -> Any:
        frame = base.copy(deep=False)
        for position, rows in sources.items():
            values = self._array(position)[rows]
            if position in self._with_mutable_cells:
                values = copy_mutable_cells(values)
            # Without its dtype, a column of objects would be inferred to be text or dates.
            series = sys.modules["pandas"].Series(values, frame.index, values.dtype, copy=False)
            frame.isetitem(position, series)
        return frame

    def _codes(self, position: int, rows: slice) -> Array:
        values = self._array(position)[rows]
        if isinstance(values, np.ndarray):
            return value_codes(values)
        if values.dtype.name == "category":
            return value_codes(values.codes)
        if values.dtype.kind in "biuMm":
            return values.factorize(use_na_sentinel=False)[0]
        return cell_codes(values.to_numpy(dtype=object, na_value=None).tolist())

    def _all_numeric(self) -> bool:
        sparse = sys.modules["pandas"].SparseDtype
        return all(dtype.kind in "biuf" and not isinstance(dtype, sparse) for dtype in self._dtypes)


class _CudfTable(_IndexedTable):
    def __init__(self, frame: Any, lone: bool) -> None:
        import cupy

        super().__init__(frame, lone)
        self.gpu_index = cupy.cuda.Device().id  # cuDF works on the current GPU alone.
        self.row_bytes = int(frame.memory_usage(index=False).sum()) // max(self.n_rows, 1) + 1

    def same(self, first: Any, second: Any) -> bool:
        return bool(first.nans_to_nulls().equals(second.nans_to_nulls()))

    def on_host(self) -> Table:
        with sys.modules["cupy"].cuda.Device(self.gpu_index):
            return frame_table(self._frame.to_pandas(), self._lone)

    def on_gpu(self) -> Table:
        """Fill the array a column at a time, so that no second copy of the frame is held."""
        self._require_own_gpu()
        if (dtype := self._array_dtype) is None:
            return self
        values = sys.modules["cupy"].empty((len(self.names), self.n_rows), dtype)
        for position in range(len(self.names)):
            column = self.column(position)
            if not on_gpu(column) or (dtype.kind == "f" and too_large_for_float(column)):
                return self
            values[position] = column
        return DenseTable(values.T, names=self.names)

    @cached_property
    def _array_dtype(self) -> np.dtype[Any] | None:
        if not self._all_numeric():
            return None
        dtypes = set()
        for series in frame_series(self._frame):
            dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
            dtypes.add(np.float64 if series.null_count and dtype.kind != "f" else dtype)
        return np.result_type(*dtypes)

    def _tiled(self, rows: Rows, copies: int = 1) -> Array:
        self._require_own_gpu()
        return super()._tiled(rows, copies)

    def _require_own_gpu(self) -> None:
        if (current := sys.modules["cupy"].cuda.Device().id) != self.gpu_index:
            raise ValueError(
                f"X is a cuDF frame on cuda:{self.gpu_index}, which cuDF cannot read from "
                f'cuda:{current}. Keep the model and device on "cuda:{self.gpu_index}", or pass '
                "X.to_cupy() or X.to_pandas()."
            )

    def _copy(self, positions: Array, keeps_labels: bool) -> Any:
        base = self._frame.take(positions)
        return base if keeps_labels else base.reset_index(drop=True)

    def _replace(self, base: Any, sources: dict[int, Array]) -> Any:
        frame = base.copy(deep=False)
        for position, rows in sources.items():
            series = self._series(self._frame, position).take(rows)
            series.index = frame.index
            frame[self._frame.columns[position]] = series
        return frame

    def _codes(self, position: int, rows: slice) -> Array:
        series = self._series(self._frame, position).iloc[rows]
        missing = series.isna().values
        xp = namespace(missing)
        if series.dtype.name == "category":
            series = series.cat.codes
        elif series.dtype.name in ("object", "str", "string") or series.dtype.kind in "Mm":
            return value_codes(series.factorize()[0])
        # Lists and structs have no order to go by, and `isna` does not tell NaN from null.
        if series.dtype.kind not in "biuf" or 0 < series.null_count < int(missing.sum()):
            return xp.arange(len(series))
        filled = series.fillna(series.dtype.type(0)).values
        return joint_codes([value_codes(filled), missing.astype(np.int64)])

    def _all_numeric(self) -> bool:
        return all(dtype.kind in "biuf" for dtype in self._frame.dtypes)


class _ColumnarTable(_FrameTable):
    """Polars and PyArrow, whose columns cannot be written to."""

    def __init__(self, frame: Any, lone: bool) -> None:
        import narwhals.stable.v2 as narwhals

        self._is_arrow = is_instance(frame, "pyarrow", "Table")
        super().__init__(frame, lone)
        self._wrapped = narwhals.from_native(frame, eager_only=True)
        self.row_bytes = int(self._wrapped.estimated_size()) // max(self.n_rows, 1) + 1

    def same(self, first: Any, second: Any) -> bool:
        if self._lone:
            return same_values(series_values(first), series_values(second))
        return first.schema == second.schema and self._same(first, second)

    def drop(self, position: int) -> Table:
        if self._is_arrow:
            return frame_table(self._frame.remove_column(position))
        frame = self._frame.clone()
        frame.drop_in_place(self.names[position])  # `drop` would read "^a$" as a pattern.
        return frame_table(frame)

    def _rows(self, rows: Rows) -> Any:
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(self.n_rows)
            return self._frame.slice(start, max(stop - start, 0))
        return self._copy(self._tiled(rows), True)

    def _series(self, frame: Any, position: int) -> Any:
        return frame.column(position) if self._is_arrow else frame.to_series(position)

    def _copy(self, positions: Array, keeps_labels: bool) -> Any:
        if not self._is_arrow:
            return self._wrapped[positions].to_native()
        columns = [_arrow_take(column, positions) for column in self._frame.columns]
        return self._frame.from_arrays(columns, schema=self._frame.schema)

    def _replace(self, base: Any, sources: dict[int, Array]) -> Any:
        frame = base if self._is_arrow else base.clone()
        for position, rows in sources.items():
            series = self._series(self._frame, position)
            if self._is_arrow:
                frame = frame.set_column(position, frame.field(position), _arrow_take(series, rows))
            else:
                frame.replace_column(position, series.gather(rows))
        return frame

    def _codes(self, position: int, rows: slice) -> Array:
        series = self._series(self._frame, position)[rows]
        values = series_values(series)
        if values.ndim > 1:
            return np.arange(len(values))
        codes = value_codes(values)
        if values.dtype.kind == "f" and np.isnan(values).any():
            return joint_codes([codes, series_values(series.is_null())])  # Null is not NaN.
        return codes

    def _all_numeric(self) -> bool:
        import narwhals.stable.v2 as narwhals

        dtypes = self._wrapped.schema.dtypes()
        return all(d.is_integer() or d.is_float() or d == narwhals.Boolean for d in dtypes)
