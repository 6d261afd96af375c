"""The forest engine for many passes over the rows, each with few features.

A metric that ranks all rows can keep only so many variants at once. The whole forest is therefore
summed just once for each row. A pass then runs the nodes that its features can reach, and of the
donors it bins only its features' columns.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.threads import blocks, do_all
from gpu_pfi.engines.base import Engine, Predict, Predictions, Tile
from gpu_pfi.engines.forest import launches
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi.engines.forest.pruning import NODE_BYTES, pruned
from gpu_pfi.engines.margins import outputs_of
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants

if TYPE_CHECKING:
    from gpu_pfi.engines.forest.engine import ForestEngine

CACHED_BINS = 1 << 19
"""On the CPU, about so many bins are found at a time."""

MOST_ROWS_READ = 1 << 16

TileEncoder = Callable[[slice, Array], tuple[Array, int, Array]]
"""As `MarginEngine.encode_tile`."""


class NarrowEngine(Engine):
    def __init__(
        self, engine: "ForestEngine", donors: Donors, packed: Packed, columns: list[HostArray]
    ) -> None:
        """`columns` are each feature's in the bin table."""
        super().__init__(replace(engine.job, budget=engine.job.budget.copy()))
        self._engine, self._packed, self._columns = engine, packed, columns
        self.name, self.used, self.batch = engine.name, engine.used, engine.batch
        self.row_bytes, self.good_rows = engine.row_bytes, engine.good_rows
        self._n_rows, self._streams = donors.n_rows, engine.encoded.whole is None
        self._has_groups = max(map(len, columns)) > 1
        self._most_bins = int(np.diff(packed.first_cut).max()) + 2
        self._bin_type = np.min_scalar_type(self._most_bins - 1)

        budget = self.job.budget
        # One set of variants may still be under way while the next is prepared.
        budget.reserve(2 * (packed.nbytes + launches.program_bytes(packed)))
        if self._streams:
            self._n_readers = max(engine.threads(donors.n_rows), 1)
            read = self._n_readers * (engine.encoded.piece_row_bytes + 4 * engine.encoded.width)
            self._piece = min(budget.fitting(16 * read), MOST_ROWS_READ)
            budget.reserve(self._piece * read)
            most_kept = max(budget.left // (self.row_bytes * donors.n_rows), 1)
            n_features = math.ceil((most_kept - 1) / donors.n_repeats) + 1
            # Two sets of one sweep may each hold the feature that lies between them.
            n_columns = sum(sorted(map(len, columns))[-n_features:]) + max(map(len, columns))
            budget.reserve(self.job.table.n_rows * n_columns * self._bin_type.itemsize)
        budget.reserve(NODE_BYTES * len(packed.nodes) + 4 * packed.n_channels * donors.n_rows)

    @cached_property
    def _own_sums(self) -> Array:
        """(channels, rows): the whole forest's, which the tiles of the baseline fill."""
        return self.device.xp.empty((self._packed.n_channels, self._n_rows), np.int32)

    def kernel(self, exact: bool) -> str:
        return self._engine.kernel(exact)

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        tile = self._engine.best_tile(n_variants, donors)
        if self._streams and self.device.kind == "cpu":
            most = max(CACHED_BINS // self._engine.encoded.width // self.good_rows, 1)
            return Tile(tile.variants, min(tile.rows, most * self.good_rows))
        return tile

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        encoded, n_donors = self._engine.encoded, donors.n_sources(tile.variants + 1) * tile.rows
        size = self._engine.tile_bytes(Tile(tile.variants + 1, tile.rows), donors)
        size += 4 * self._packed.n_channels * tile.rows
        if self._streams:
            size += encoded.tile_bytes(tile.rows, 0) - encoded.tile_bytes(tile.rows, n_donors)
            giving = n_donors if self._has_groups else self._most_bins
            size += (tile.rows + giving) * 4 * encoded.width + 8 * (tile.variants + 3) * tile.rows
        return size

    def threads(self, n_predictions: int) -> int:
        return self._engine.threads(n_predictions)

    def pass_nanoseconds(self) -> float:
        return self._engine.pass_nanoseconds()

    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        engine, own_sums, n_variants = self._engine, self._own_sums, len(variants)
        is_first = variants.feature[0] == BASELINE
        if not is_first:  # The pruned trees' own sums are taken from those of each variant.
            variants, sources = variants[np.append(0, range(n_variants))], np.append(0, sources)
            variants.feature[0] = BASELINE
        tested = [self._columns[feature] for feature, _ in variants.runs()[1:]]
        columns = np.unique(np.concatenate([np.empty(0, np.int64), *tested]))
        encode_tile: TileEncoder = engine.encode_tile
        if self._streams and self._has_groups:
            encode_tile = partial(self._with_donors, self._read(columns))
        elif self._streams:
            kept = self._read(columns)
            shuffled = zip(variants.feature[1:].tolist(), sources[1:].tolist(), strict=True)
            gifts = [(kept[self._columns[feature][0]], source) for feature, source in shuffled]
            encode_tile = partial(self._with_every_bin, gifts)
            sources = np.arange(len(variants))
        trees = engine if is_first else engine.with_trees(pruned(self._packed, columns))
        sum_trees = trees.summer(variants, sources.astype(np.int32), exact)

        def predict(rows: slice, donors: Array) -> Predictions:
            n_rows = rows.stop - rows.start
            sums = sum_trees(*encode_tile(rows, donors), n_rows)
            if is_first:
                own_sums[:, rows] = sums[0]
            else:
                sums += own_sums[:, rows] - sums[0]
            margins = engine.empty_margins(len(sums), n_rows)
            engine.scale(sums, margins, exact)
            engine.apply_row_inputs(margins, rows)
            return outputs_of(margins[-n_variants:], engine.head, self.job.outputs)

        return predict

    def _read(self, columns: HostArray) -> dict[int, Array]:
        """All rows' bins in each of these columns."""
        if not len(columns):
            return {}
        find, n_rows = self._engine.binner(columns), self.job.table.n_rows
        kept = self.device.xp.empty((len(columns), n_rows), self._bin_type)

        def keep(rows: slice) -> None:
            kept[:, rows] = find(rows).T

        do_all(keep, blocks(n_rows, self._piece), self.device, self._n_readers)
        return {column: kept[number] for number, column in enumerate(columns.tolist())}

    def _table(self, rows: slice, n_more: int) -> Array:
        """These rows' bins, and after them room for rows that only give."""
        own, _, _ = self._engine.encode_tile(rows, self.device.xp.empty((0, 1), np.int64))
        bins = self.workspace.array("bins", (len(own) + n_more, own.shape[1]), np.int32)
        bins[: len(own)] = own
        return bins

    def _with_donors(
        self, kept: dict[int, Array], rows: slice, donors: Array
    ) -> tuple[Array, int, Array]:
        """Each donor gets a row, which holds only the shuffled columns."""
        n_rows, bins = rows.stop - rows.start, self._table(rows, donors.size)
        for column, of_column in kept.items():
            bins[n_rows:, column] = of_column[donors.ravel()]
        places = self.device.xp.arange(n_rows, len(bins), dtype=np.int64)
        return bins, 0, places.reshape(donors.shape)

    def _with_every_bin(
        self, gifts: list[tuple[Array, int]], rows: slice, donors: Array
    ) -> tuple[Array, int, Array]:
        """One row for each bin stands for all donors that have it, which keeps the table small.

        `gifts` has each variant's column of bins and its source, but for the baseline.
        """
        xp, n_rows = self.device.xp, rows.stop - rows.start
        bins = self._table(rows, self._most_bins)
        bins[n_rows:] = xp.arange(self._most_bins, dtype=np.int32)[:, None]
        places = xp.zeros((1 + len(gifts), n_rows), np.int64)
        for variant, (of_column, source) in enumerate(gifts, 1):
            places[variant] = of_column.take(donors[source])
        places += n_rows
        return bins, 0, places
