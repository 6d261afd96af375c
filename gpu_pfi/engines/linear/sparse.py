"""The linear engine on sparse rows, of which a shuffle moves only the few that store a value."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_sparse, to_host
from gpu_pfi.data import Table
from gpu_pfi.engines.base import Job, Tile, spread
from gpu_pfi.engines.covering import EXTREME, Examples
from gpu_pfi.engines.linear.engine import LinearEngine
from gpu_pfi.engines.margins import Fill
from gpu_pfi.errors import reading_model
from gpu_pfi.models.forms import Linear
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.pipelines import Split
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants

HIGHEST_DENSITY = 1 / 32
"""Above this share of stored entries, the kernels on a dense copy are sooner."""

ENTRY_BYTES = 128
"""What a stored entry takes in all the arrays that a tile makes of it."""

TILE_MARGINS = 1 << 22
"""Enough that SciPy's cost for each call is small beside filling them."""


def linear_engine(job: Job, parsed: ParsedModel) -> LinearEngine:
    is_better = _is_sparse_enough(job, parsed.split)
    return (SparseLinearEngine if is_better else LinearEngine)(job, parsed)


def _is_sparse_enough(job: Job, split: Split | None) -> bool:
    """Whether the model's last step gets sparse rows, with few entries, which it then reserves.

    The sample only chooses the quicker of two engines that give the same margins.
    """
    table, transform = job.table, split and split.transform
    if not is_sparse(table.view(slice(0, 1))):
        return False
    rows = table.view(spread(table.n_rows, 256))
    rows = transform(rows) if transform else rows
    # A step that widens the rows makes few features of many columns, which are stored pooled.
    if not is_sparse(rows) or rows.shape[1] > 4 * len(table.names):
        return False
    in_a_row = rows.nnz / rows.shape[0]
    size = int(ENTRY_BYTES * (in_a_row + 1) * table.n_rows)
    return in_a_row <= HIGHEST_DENSITY * rows.shape[1] and job.budget.try_reserve(size)


class _SparseRows:
    """In place of `Encoded`: all rows as one float64 CSR array on the host."""

    whole, dtype = None, np.dtype(np.float64)

    def __init__(self, table: Table, encode: Callable[[Any], Any]) -> None:
        self._encode = encode
        self.matrix = self.of(table)
        self.width = self.matrix.shape[1]
        self.piece_row_bytes = ENTRY_BYTES * (int(self.matrix.nnz) // table.n_rows + 1)

    def of(self, table: Table) -> Any:
        return self._encode(table.view(slice(0, table.n_rows)))

    def around(self, rows: slice, donors: Array) -> tuple[Any, int, Array]:
        return self.matrix, rows.start, donors

    def tile_bytes(self, n_rows: int, n_donors: int) -> int:
        return (2 * n_donors + n_rows) * self.piece_row_bytes


class SparseLinearEngine(LinearEngine):
    """It fills a tile with the rows' own margins, then writes the few that a shuffle changes."""

    def _read_rows(self, form: Linear) -> None:
        from scipy import sparse

        transform, self._transformed = self._transform or (lambda rows: rows), None

        def encode(rows: Any) -> Any:
            rows = sparse.csr_array(transform(rows))
            with reading_model():
                form.encode(rows, np.empty(0, np.int64))  # for its refusals
            return rows.astype(np.float64)

        rows = _SparseRows(self.job.table, encode)
        self.encoded, self._matrix = rows, rows.matrix  # type: ignore[assignment]
        self.batch = max(TILE_MARGINS // self.n_outputs, 1)
        sizes = [len(columns) for columns in self.columns]
        self._members = sparse.csc_array(
            (np.ones(sum(sizes)), np.concatenate(self.columns), np.cumsum([0, *sizes])),
            shape=(rows.width, len(sizes)),
        )

    @cached_property
    def _by_column(self) -> Any:
        return self._matrix.tocsc()

    def _sample(self, n_rows: int) -> Iterator[Any]:
        yield self._matrix[spread(self.job.table.n_rows, n_rows)]

    def _largest_sizes(self) -> HostArray:
        return np.asarray(abs(self._by_column).max(axis=0).toarray().ravel())

    def _extreme_rows(self) -> Examples:
        matrix = self._by_column
        counts = np.diff(matrix.indptr)
        order = np.lexsort((matrix.data, np.repeat(np.arange(len(counts)), counts)))
        columns = np.flatnonzero(counts)
        ends = np.concatenate([matrix.indptr[columns], matrix.indptr[columns + 1] - 1])
        rows = matrix.indices[order[ends]].astype(np.int64)
        return Examples(np.tile(columns, 2), rows, np.full(len(rows), EXTREME))

    def kernel(self, exact: bool) -> str:
        return "sparse"

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        return super().best_tile(min(n_variants, max(self.batch // self.good_rows, 1)), donors)

    def pass_nanoseconds(self) -> float:
        return float(1000 + 50 * self._matrix.nnz / self._matrix.shape[0] * self.n_outputs)

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        from scipy import sparse

        real = np.flatnonzero(variants.feature != BASELINE)
        features, feature = np.unique(variants.feature[real], return_inverse=True)
        members, put = self._members[:, features].tocsr(), self.device.put
        n_sources, ones = int(sources.max()) + 1, np.ones(len(real))
        # Products with these two take a feature's contribution to the variants that it is in.
        of_feature = sparse.csr_array((ones, (feature, real)), (len(features), len(variants)))
        if not exact:
            keys = sources[real].astype(np.int64) * len(features) + feature
            of_source = sparse.csr_array(
                (ones, (keys, real)), (n_sources * len(features), len(variants))
            )

        def fill(matrix: Any, first_row: int, donors: Array, margins: Array) -> None:
            n_rows, givers = margins.shape[2], to_host(donors)
            own, given = matrix[first_row : first_row + n_rows], matrix[givers.T.ravel()]
            for output, base in enumerate(self._form.base.tolist()):
                terms = self._terms(own, output)
                totals, changes = terms.sum(axis=1), -(terms @ members @ of_feature)
                gifts, common = self._terms(given, output) @ members, np.zeros(len(variants))
                if exact and len(real):  # All rows of a variant have one donor.
                    common[real] = gifts[sources[real], feature]
                elif not exact:
                    gifts = gifts.reshape(n_rows, len(givers) * len(features)).tocsr()
                    gifts.resize(n_rows, of_source.shape[0])
                    changes = changes + gifts @ of_source
                margins[:, output] = (
                    put(totals) + put(common)[:, None] + base if exact else put(totals + base)
                )
                changes = changes.tocoo()
                row, variant = changes.coords
                moved = totals[row] + common[variant] + changes.data + base
                margins[put(variant), output, put(row)] = put(moved, margins.dtype)

        return fill

    def _terms(self, rows: Any, output: int) -> Any:
        """Each entry times its weight, rounded as `Terms.rounder` says."""
        rounder = self.rounding.rounder
        products = (rows.data * self._weights[rows.indices, output] + rounder) - rounder
        return type(rows)((products, rows.indices, rows.indptr), rows.shape)

    def contribution(self, feature: int | None) -> Array:
        columns = slice(None) if feature is None else self.columns[feature]
        parts = self._by_column[:, columns] @ self._weights[columns]
        return self.device.put((parts + self._form.base if feature is None else parts).T)
