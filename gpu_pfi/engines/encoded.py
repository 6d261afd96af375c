"""The numbers that a fast engine works on, kept whole if they fit and made on demand if not."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, is_sparse, namespace, on_gpu, to_device_of, to_host
from gpu_pfi.backend.devices import Gpu, Workspace
from gpu_pfi.backend.threads import blocks, do_all
from gpu_pfi.data import Rows, Table
from gpu_pfi.engines.base import Job, unless_memory_runs_out
from gpu_pfi.errors import is_out_of_memory

LARGEST_GROWTH = 1 << 28
"""In bytes. Sparse rows that would grow beyond this are encoded on demand, at a small cost."""

FEWEST_ROWS = 1024
"""If memory runs out with pieces this small, the rows are no longer kept whole."""

Survey = Callable[[int, Array, Array], None]


@dataclass
class AfterSteps:
    """Encodes raw rows, once a pipeline's steps have transformed them."""

    transform: Callable[[Any], Any] | None
    encode: Callable[[Any], Array]

    transformed: Table | None
    """All rows, if the steps have run on them already. `Encoded` takes them."""

    def __call__(self, rows: Any) -> Array:
        return self.encode(self.transform(rows) if self.transform else rows)


class Encoded:
    """`encode` turns rows of the user's container into floats, and `store` writes those, on the
    device, to an array of `dtype`."""

    def __init__(
        self,
        job: Job,
        encode: Callable[[Any], Array],
        row_bytes: int,
        survey: Survey,
        dtype: Any = None,
        store: Callable[[Array, Array], None] | None = None,
    ) -> None:
        """`row_bytes` is what `encode` needs for a row. With no `store`, floats stay floats.

        `survey(first row, floats, stored)` is shown every row, from any thread. It sees some again
        if memory runs out.
        """
        self._job, self._encode, self._store = job, encode, store or _copy
        self._workspace = Workspace(job.device)
        table, device = job.table, job.device
        gpu = isinstance(device, Gpu)
        self._threads = 1 if gpu else job.n_jobs
        row_bytes += table.row_bytes
        # An array's piece should stay in the cache, but each call on a frame costs milliseconds.
        most = 1 << (31 if gpu else 28 if table.named else 25)
        fitting = job.budget.fitting(4 * row_bytes * max(self._threads, 4 * gpu))
        self._piece = min(fitting, max(most // row_bytes, 1))
        self.piece_row_bytes = row_bytes

        if isinstance(encode, AfterSteps) and encode.transformed is not None:
            table, encode.transformed = encode.transformed, None
            encode = encode.encode

        self.whole: Array | None = None
        self._may_keep, self._has_reserved = True, False
        while True:
            try:
                self._read(table, encode, survey, dtype, is_plain=table is job.table and not store)
                return
            except Exception as error:
                if not (is_out_of_memory(error) and self._shrink(table.n_rows)):
                    raise

    def _shrink(self, n_rows: int) -> bool:
        """Others may have taken the budget's memory. Returns whether it can do with less."""
        self.whole = None
        if min(self._piece, n_rows) <= FEWEST_ROWS and self._may_keep:
            self._may_keep = False
            return True
        self._piece = min(self._piece, n_rows) // 2
        return self._piece > 0

    def _read(
        self, table: Table, encode: Callable[[Any], Array], survey: Survey, dtype: Any,
        is_plain: bool,
    ) -> None:  # fmt: skip
        """Every row is read before the run, which is also what refuses bad values."""
        job, device = self._job, self._job.device
        gpu = isinstance(device, Gpu)
        # Few rows are encoded in one call, which for a frame costs more than the rows do.
        first = slice(0, table.n_rows if table.n_rows <= self._piece else min(self._piece, 16))
        rows = table.view(first)
        values = encode(rows)
        self.dtype, self.width = np.dtype(dtype or values.dtype), values.shape[1]
        size = table.n_rows * self.width * self.dtype.itemsize
        is_same = is_plain and _is_same(values, rows) and on_gpu(values) == gpu
        may_keep = self._may_keep and (size <= LARGEST_GROWTH or not _is_sparse(job.table))
        if is_same:
            self.whole = table.view(slice(0, table.n_rows))
        elif may_keep and (self._has_reserved or job.budget.try_reserve(size)):
            self._has_reserved = True  # If that memory is gone, later stages cannot have it either.
            with unless_memory_runs_out():
                self.whole = device.xp.empty((table.n_rows, self.width), self.dtype)

        def read(part: slice) -> None:
            floats = device.put(values[part] if is_whole else encode(table.view(part)))
            if self.whole is None:
                stored = device.xp.empty(floats.shape, self.dtype)
            else:
                stored = self.whole[part]
            if not is_same:
                self._store(floats, stored)
            survey(part.start, floats, stored)

        is_whole, share = first.stop == table.n_rows, self._piece
        if is_whole and not gpu:
            share = max(math.ceil(table.n_rows / job.n_jobs), 100_000 // max(self.width, 1))
        do_all(read, blocks(table.n_rows, share), device, self._threads)

    def of(self, table: Table) -> Array:
        """Other rows with the same columns, encoded."""
        floats = self._job.device.put(self._encode(table.view(slice(0, table.n_rows))))
        stored = self._job.device.xp.empty(floats.shape, self.dtype)
        self._store(floats, stored)
        return stored

    def tile_bytes(self, n_rows: int, n_donors: int) -> int:
        if self.whole is not None:
            return 0
        count = n_rows + n_donors
        kept = count * (self.width * self.dtype.itemsize + 16)
        return int(kept + min(count, self._piece) * self.piece_row_bytes)

    def around(self, rows: slice, donors: Array) -> tuple[Array, int, Array]:
        """An array that holds these rows and their donors, where the rows start in it, and where
        the donors are."""
        if self.whole is not None:
            return self.whole, rows.start, donors
        n_rows, xp = rows.stop - rows.start, self._job.device.xp
        wanted = np.concatenate([np.arange(rows.start, rows.stop), to_host(donors).ravel()])
        values = self._workspace.array("values", (len(wanted), self.width), self.dtype)
        for part in blocks(len(wanted), self._piece):
            # Rows that follow each other are read where they are, with no copy.
            own = slice(rows.start + part.start, rows.start + part.stop)
            self._fill(own if part.stop <= n_rows else wanted[part], values[part])
        return values, 0, xp.arange(n_rows, len(wanted), dtype=np.int64).reshape(donors.shape)

    def pieces(self) -> Iterator[tuple[slice, Array]]:
        """All rows in order. A piece is valid until the next."""
        if self.whole is not None:
            yield slice(0, len(self.whole)), self.whole
            return
        for part in blocks(self._job.table.n_rows, self._piece):
            values = self._workspace.array(
                "values", (part.stop - part.start, self.width), self.dtype
            )
            self._fill(part, values)
            yield part, values

    def _fill(self, rows: Rows, out: Array) -> None:
        self._store(self._job.device.put(self._encode(self._job.table.view(rows))), out)


def _copy(values: Array, out: Array) -> None:
    out[...] = to_device_of(values, out)


def _is_sparse(table: Table) -> bool:
    return is_sparse(table.view(slice(0, 1)))


def _is_same(values: Array, rows: Any) -> bool:
    """Whether encoding left a C-contiguous array as it was."""
    xp = namespace(values)
    return bool(
        isinstance(rows, xp.ndarray)
        and (values.shape, values.dtype, values.strides) == (rows.shape, rows.dtype, rows.strides)
        and rows.flags.c_contiguous
        and xp.may_share_memory(values, rows)
    )
