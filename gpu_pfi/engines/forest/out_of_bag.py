"""The forest engine, where each row is predicted by the trees that did not see it.

Each tree gets a new root, which sends the rows that it saw straight to a leaf of zero. These roots
test further columns, which no feature shuffles. So the kernels serve as they are, and do not walk
the tree for those rows.
"""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of
from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.composed.trees import as_one_forest
from gpu_pfi.engines.covering import Examples, Mixture
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.from_form import from_form
from gpu_pfi.errors import Unsupported, reading_model
from gpu_pfi.models.bags import as_bag, likeliest
from gpu_pfi.models.forms import Encoder, Forest
from gpu_pfi.models.parsed import ParsedModel

TREES_IN_A_COLUMN = 4
"""A further column is a category with a bit for each. More would give it too many bins."""

_BITS = np.arange(1 << TREES_IN_A_COLUMN)[:, None] >> np.arange(TREES_IN_A_COLUMN) & 1


def out_of_bag_engine(parsed: ParsedModel, job: Job) -> Engine | None:
    if "out of bag" not in parsed.cache:
        fitted, form = as_bag(parsed.model).fitted, parsed.form
        if isinstance(form, Unsupported):
            if parsed.split and parsed.split.reason:
                raise form.without_traceback()
            with reading_model():
                form = as_one_forest(fitted) or form
        inner = copy(parsed)
        inner.cache = {}
        inner.form = _with_roots(form, fitted.n_features_in_) if isinstance(form, Forest) else form
        parsed.cache["out of bag"] = inner
    return from_form(Forest, OutOfBagEngine, parsed.cache["out of bag"], job)


def _with_roots(forest: Forest, width: int) -> Forest:
    """The sum, not the mean, of the trees that did not see a row of `width` columns."""
    n_trees = len(forest.roots)
    column, bit = np.divmod(np.arange(n_trees), TREES_IN_A_COLUMN)
    roots = np.arange(n_trees, dtype=np.int32) + len(forest.column)
    tree, codes = np.nonzero(_BITS.T[bit])
    none = np.zeros(2 * n_trees)
    added = {  # The new roots, and then their leaves.
        "column": np.append(width + column, np.full(n_trees, -1)),
        "left": np.tile(forest.roots, 2),
        "right": np.tile(roots + n_trees, 2),
        "threshold": none,
        "missing_left": none,
        "leaf_values": np.zeros((2 * n_trees, forest.leaf_values.shape[1])),
        "category_nodes": roots[tree],
        "category_codes": codes,
    }
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(forest, name), more.astype(getattr(forest, name).dtype)])
        for name, more in added.items()
    }
    encode = partial(_with_blanks, forest.encode, width)
    head = replace(forest.head, label=likeliest)
    return replace(forest, roots=roots, divisor=1.0, head=head, encode=encode, **arrays)


def _with_blanks(encode: Encoder, width: int, rows: Any, columns: HostArray) -> Array:
    """An encoder does not know which rows it has, so the engine fills in the further columns."""
    own = encode(rows, columns[columns < width])
    values = namespace(own).zeros((len(own), len(columns)), own.dtype)
    values[:, : own.shape[1]] = own
    return values


class OutOfBagEngine(ForestEngine):
    def __init__(self, job: Job, parsed: ParsedModel) -> None:
        unseen = job.unseen
        assert unseen is not None
        n_rows, n_columns = len(unseen), -(-unseen.shape[1] // TREES_IN_A_COLUMN)
        job.budget.reserve(n_rows * (n_columns + 8))
        super().__init__(job, parsed)
        codes = np.zeros((n_rows, n_columns), np.uint8)
        for bit in range(TREES_IN_A_COLUMN):
            marks = unseen[:, bit::TREES_IN_A_COLUMN].view(np.uint8)
            codes[:, : marks.shape[1]] |= marks << bit
        cuts = np.split(self._packed.cuts, self._packed.first_cut[1:-1])[-n_columns:]
        for column, own in enumerate(cuts):
            codes[:, column] = np.searchsorted(own, np.arange(len(_BITS)))[codes[:, column]]
        self._bins, self._counts = self.device.put(codes), self.device.put(unseen.sum(1), float)
        if self.encoded.whole is not None:
            for rows in blocks(job.table.n_rows, n_rows):
                self._mark(self.encoded.whole[rows], slice(0, rows.stop - rows.start))

    def _mark(self, bins: Array, rows: slice | Array) -> None:
        own = self._bins[rows]
        bins[: len(own), -own.shape[1] :] = own

    def examples(self) -> Examples:
        examples = super().examples()
        is_own = self._examples.columns < self.encoded.width - self._bins.shape[1]
        return Examples(*(each[is_own] for each in examples))

    def encode_mixture(self, mixture: Mixture) -> Array:
        bins = super().encode_mixture(mixture)
        self._mark(bins, to_device_of(mixture.rows % len(self._bins), bins))
        return bins

    def encode_tile(self, rows: slice, donors: Array) -> tuple[Array, int, Array]:
        found = super().encode_tile(rows, donors)
        if self.encoded.whole is None:
            self._mark(found[0], rows)
        return found

    def apply_row_inputs(self, margins: Array, rows: slice | Array) -> None:
        margins /= self._counts[rows]
