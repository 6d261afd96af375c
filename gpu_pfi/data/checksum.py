"""A number that changes when the user's data does, in any container and on either device."""

import math
import pickle
import sys
import zlib
from collections import UserDict
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import (
    Array,
    HostArray,
    is_instance,
    is_sparse,
    namespace,
    on_device_of,
    on_gpu,
    to_device_of,
    to_host,
)
from gpu_pfi.data import as_table
from gpu_pfi.data.conversion import (
    bits_of,
    input_array,
    is_bfloat16,
    is_frame,
    is_series,
    parts_of,
    without_string_views,
)
from gpu_pfi.data.lazy import is_lazy_array, read_blocks

HOST_BLOCK = 1 << 15
"""Cells that are gathered at a time. They stay in the core's cache."""

GPU_BLOCK = 1 << 21
"""Cells that are summed at a time: enough to outweigh a launch, in some tens of MiB."""


def checksum(values: Any, rows: HostArray | None = None) -> int:
    """A CRC of the cells, their order, and the names, dtypes and index that go with them.

    With `rows`, other rows may be left unread, but their number counts. Equal data may give
    different numbers, and a number means nothing in another process.
    """
    total = _Checksum(addresses=rows is None)
    if is_lazy_array(values):
        total.add(values.shape)
        for block in read_blocks(values, np.arange(values.shape[0]) if rows is None else rows):
            total.add_array(block)
        return total.crc
    if is_instance(values, "torch", "Tensor"):
        total.add((str(values.dtype), values.data_ptr()))
    if is_bfloat16(values):  # NumPy would need a wider copy.
        values = bits_of(values)
    sparse, masked = is_sparse(values), isinstance(values, np.ma.MaskedArray)
    is_array = not (sparse or masked or is_frame(values) or is_series(values))
    if is_array:
        values = input_array(values, "X")
    if rows is not None and (not sparse or values.format == "csr"):
        total.add(values.shape[0] if sparse else len(values))
        values = _take(values, rows)
    if is_array:
        total.add_array(values)
    else:
        total.add(values)
    return total.crc


def checksum_of_parts(X: Any, rows: HostArray | None) -> int:
    """A part that is replaced by an equal one counts, since a table still views the old one."""
    total = _Checksum(addresses=False)
    for key, part in parts_of(X).items():
        # A file's mapping makes a new object at each look-up.
        identity = id(part) if isinstance(X, dict | UserDict) else None
        total.add((repr(key), identity, checksum(part, rows)))
    return total.crc


def _take(values: Any, rows: HostArray) -> Any:
    if hasattr(type(values), "iloc"):
        return values.iloc[rows]
    if is_instance(values, "pyarrow", "Table"):
        return as_table(values).view(rows)
    if is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        return without_string_views(values).take(rows)
    with on_device_of(values):
        return values[to_device_of(rows, values)]


class _Checksum:
    """A file that keeps only the CRC of what is written to it.

    With `addresses`, it also counts where in memory the arrays inside a container lie.
    """

    closed = False  # Arrow asks this of a file.

    def __init__(self, addresses: bool) -> None:
        self.crc = 0
        self.addresses = addresses

    def write(self, data: Any) -> None:
        self.crc = zlib.crc32(data, self.crc)

    def add(self, value: Any) -> None:
        _PartFinder(self).dump(value)

    def add_array(self, array: Array) -> None:
        self.write(repr((array.shape, array.strides, array.dtype.str)).encode())
        if on_gpu(array):
            self.write(_gpu_sums(array))
        elif array.dtype.hasobject:
            for start in range(0, array.size, HOST_BLOCK):
                self.add(array.flat[start : start + HOST_BLOCK].tolist())
        elif array.nbytes:
            for block in _host_blocks(array):
                self.write(block.view(np.uint8))

    def add_arrow(self, values: Any) -> None:
        """Arrow's stream format, unlike its pickles, leaves out what lies beyond a slice."""
        pyarrow = sys.modules["pyarrow"]
        table = values if isinstance(values, pyarrow.Table) else pyarrow.table({"": values})
        with pyarrow.ipc.new_stream(self, table.schema) as stream:
            stream.write_table(table, HOST_BLOCK)

    def add_polars(self, series: Any) -> None:
        self.write(repr((series.name, series.dtype)).encode())
        if series.dtype == sys.modules["polars"].Object:
            self.add(series.to_list())
        elif series.dtype.is_float() and not series.null_count():
            self.add_array(series.to_numpy())
        else:
            self.write(pickle.dumps(series))

    def add_cudf(self, values: Any) -> None:
        frame = values if is_frame(values) else sys.modules["cudf"].Series(values).to_frame()
        for part in frame, frame.index.to_frame(index=False):
            self.write(repr([list(part.columns), *map(str, part.dtypes)]).encode())
            for dtype in part.dtypes:
                if dtype.name == "category":
                    self.add_arrow(dtype.categories.to_arrow())
            self.add_array(part.hash_values(method="xxhash64").values)


class _PartFinder(pickle.Pickler):
    """Lets pickle find the parts of any container, and adds the large ones without copying them.

    A part that has been added is pickled as a stand-in, which is a call of `int`.
    """

    def __init__(self, total: _Checksum) -> None:
        super().__init__(total, protocol=5)
        self._total = total

    def reducer_override(self, value: Any) -> Any:
        total = self._total
        if value is int:  # Pickle also visits the `int` of each stand-in returned below.
            return NotImplemented
        if isinstance(value, np.ma.MaskedArray):
            total.add_array(np.asarray(value))
            total.add_array(np.ma.getmaskarray(value))
        elif isinstance(value, np.ndarray):
            total.add_array(np.asarray(value))
            # A table may still view an array that the frame has since replaced by an equal one,
            # so the address counts too.
            return int, (value.ctypes.data * total.addresses,)
        elif is_instance(value, "pandas.arrays", "ArrowExtensionArray"):
            total.add_arrow(value.__arrow_array__())
        elif is_instance(value, "pyarrow", "Table", "Array", "ChunkedArray"):
            total.add_arrow(value)
        elif is_instance(value, "polars", "DataFrame", "Series"):
            for series in value.get_columns() if is_frame(value) else [value]:
                total.add_polars(series)
        elif is_instance(value, "cudf", "DataFrame", "Series", "Index"):
            total.add_cudf(value)
        else:
            return _parts(value)
        return int, ()


def _parts(value: Any) -> Any:
    """What pickle would store of an object, or else its identity."""
    if isinstance(value, BuiltinFunctionType):  # A method is a new object at each look-up.
        return int, (value.__qualname__,)
    if isinstance(value, type | FunctionType):
        return int, (id(value),)
    try:
        parts = value.__reduce_ex__(5)
    except Exception:
        parts = None
    return parts if isinstance(parts, tuple) else (int, (id(value),))


def _host_blocks(array: HostArray) -> Iterator[Any]:
    """The cells in contiguous pieces, in the order in which they lie in memory."""
    if array.flags.forc:
        return iter([array.ravel("K")])
    access: Any = ["readonly", "contig"]
    return np.nditer(array, ["external_loop", "buffered"], access, buffersize=HOST_BLOCK)


def _gpu_sums(array: Array) -> HostArray:
    """For each block, the sum of its words, each times a 64-bit number drawn for its place.

    Words have 32 bits at most, so that a change in a high bit, such as a sign, is not lost when
    the sum wraps around.
    """
    if not array.size:
        return np.empty(0)
    xp, word = namespace(array), np.dtype(f"u{min(array.itemsize, 4)}")
    with on_device_of(array):
        array = array.T if array.flags.f_contiguous else array
        array = array.reshape(-1) if array.flags.c_contiguous else array
        step = math.ceil(GPU_BLOCK / (array.size // len(array)))
        keys = _scrambled(xp.arange(1, array[:step].nbytes // word.itemsize + 1, dtype=np.uint64))
        sums = []
        for start in range(0, len(array), step):
            words = xp.ascontiguousarray(array[start : start + step]).reshape(-1).view(word)
            sums.append((words * keys[: len(words)]).sum())
        return to_host(xp.stack(sums))


def _scrambled(numbers: Array) -> Array:
    """Hash the numbers in place, with the multipliers of SplitMix64."""
    for multiplier in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        numbers *= np.uint64(multiplier)
        numbers ^= numbers >> np.uint64(31)
    return numbers
