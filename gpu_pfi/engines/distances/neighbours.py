"""The neighbours engine: one search serves all of a feature's variants of a row.

Where rounding could change which points are the nearest, the model's own search is asked.
"""

import math
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.threads import blocks, one_openmp_thread
from gpu_pfi.engines.base import Job, Tile, spread
from gpu_pfi.engines.distances.points import PointsEngine
from gpu_pfi.engines.margins import Fill
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import Neighbours
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.shuffles.donors import Donors, Variants
from gpu_pfi_kernels.distances import CHUNK, Runs, find_neighbours

SEEDS_FOR_EACH = 3
"""Of the row's own nearest points, for each place in a variant's list."""

SPARE_PLACES = 1, 8
"""Beyond the neighbours. One shows a tie, and more can show that the tied points are alike."""

FEW_TIES, MANY_TIES = 0.03, 0.3
"""Shares of a sample's variants: above the first, more places pay; above the second, nothing."""

SAMPLED_ROWS, SAMPLED_FEATURES = 32, 8

ROWS_IN_A_PRODUCT = 8
"""BLAS rounds the rows left over from such blocks differently, so the model is given none."""

WEIGHT_DIGITS = 1e7
"""A neighbour's squared distance must be this many times the bound on the model's rounding."""


class _Lists(NamedTuple):
    """Each is shaped (places, rows, variants)."""

    distances: Array
    """To the power of the metric."""

    points: Array


class NeighboursEngine(PointsEngine):
    name = "neighbours"

    def __init__(self, job: Job, parsed: ParsedModel) -> None:
        form = parsed.form
        assert isinstance(form, Neighbours)
        super().__init__(job, form, parsed.split)
        self._model, self._is_classifier = form, form.targets.dtype.kind == "i"
        self.refuse_overflow(max(form.power, 1))
        job.budget.reserve(form.targets.nbytes)
        self._targets = self.device.put(form.targets.T)
        self._expands = form.power == 2 and not form.has_tree
        centres = np.zeros(self.width) if self._expands else form.points.mean(axis=0)
        self._centres = self.device.put(centres)
        self.batch = max(self.batch // form.count, self.good_rows)

        self._places = min(form.count + SPARE_PLACES[0], self.n_points)
        self.refuse_unless_quicker(self._own_nanoseconds())
        if self._share_asked() > FEW_TIES:
            self._places = min(form.count + SPARE_PLACES[1], self.n_points)
            if job.engine == "auto" and self._share_asked() > MANY_TIES:
                raise Unsupported("many rows have neighbours that tie, as far as rounding can tell")

    def kernel(self, exact: bool) -> str:
        return "search"

    def nanoseconds(self, n_predictions: int) -> float:
        each = 0.1 * self.n_points + 50 * self._places
        return self.job.table.n_rows * self._row_nanoseconds() + n_predictions * each

    def _row_nanoseconds(self) -> float:
        """For a row's own distances, and a scan of them for each feature."""
        columns = self.width + sum(map(len, self.groups))
        term = 0.3 if self._model.power in (1, 2) else 20
        return self.n_points * (term * columns + 0.7 * (len(self.used) + 1))

    def _own_nanoseconds(self) -> float:
        """Roughly what the model itself takes for a row."""
        form = self._model
        term = 0.05 if self._expands else 0.8 if form.power in (1, 2) else 20
        visited = float(self.n_points)
        if form.has_tree:
            # A tree visits more points the more columns have a say in the distance.
            variances = form.points.var(axis=0)
            columns = variances.sum() ** 2 / max((variances**2).sum(), 1e-300)
            visited = min(visited, (30 + 4 * form.count) * 1.7 ** min(columns, 64))
        return 500 + 60 * form.count + visited * (1.5 + term * self.width)

    def _share_asked(self) -> float:
        n_rows, features = (
            self.job.table.n_rows,
            self.used[spread(len(self.used), SAMPLED_FEATURES)],
        )
        if not len(features):
            return 0.0
        sample = self.device.put(spread(n_rows, SAMPLED_ROWS)[None])
        values, _, at = self.encoded.around(slice(0, 0), sample)
        values = values[at[0]]
        donors = self.device.put(np.roll(np.arange(len(values)), 1)[None], np.int64)
        variants = Variants(features, np.zeros(len(features), np.int64), np.ones(len(features)))
        runs = self.runs(variants, np.zeros(len(features), np.int32))
        lists = self._search(runs, values, 0, donors, len(values))
        return float(self._unsure(lists, runs, values, values, donors).mean())

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        teams, lanes = self.launch_shape(find_neighbours, tile.rows)
        seeds = SEEDS_FOR_EACH * self._places
        scratch = teams * (2 * self.n_points + 2 * seeds + 5 * lanes * max(seeds, 2 * CHUNK))
        lists = tile.variants * tile.rows * (5 * self._places + 2 * self.n_outputs + 8)
        given = 3 * self.width * (tile.rows * (donors.n_sources(tile.variants) + 2) + tile.variants)
        return super().tile_bytes(tile, donors) + 8 * (scratch + lists + given)

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        runs, xp = self.runs(variants, sources), self.device.xp

        def fill(values: Array, first_row: int, donors: Array, margins: Array) -> None:
            own, form = values[first_row : first_row + margins.shape[2]], self._model
            lists = self._search(runs, values, first_row, donors, len(own))
            unsure = self._unsure(lists, runs, own, values, donors)
            distances, points = (each[: form.count] for each in lists)
            if form.by_distance:
                distances = xp.sqrt(distances) if form.power == 2 else distances ** (1 / form.power)
            made = self._margins(distances, points)
            if form.by_distance and self._is_classifier and "label" in self.job.outputs:
                unsure |= self._is_close_vote(made)
            places, rows = xp.nonzero(unsure.T)
            for part in blocks(len(rows), max(donors.size, len(own))):
                at = rows[part], places[part]
                givers = donors[runs.sources[at[1]], at[0] * (donors.shape[1] > 1)]
                features = variants.feature[to_host(at[1])]
                made[:, at[0], at[1]] = self._ask(own[at[0]], values[givers], features)
            margins[...] = made.transpose(2, 0, 1)

        return fill

    def _search(self, runs: Runs, values: Array, first_row: int, donors: Array, n: int) -> _Lists:
        array, form = self.workspace.array, self._model
        teams, lanes = self.launch_shape(find_neighbours, n)
        seeds = min(SEEDS_FOR_EACH * self._places, self.n_points)
        size, shape = max(seeds, 2 * CHUNK), (n, len(runs.sources), self._places)
        lists = array("distances", shape, np.float64), array("nearest", shape, np.int32)
        self.device.run(
            find_neighbours,
            teams,
            *(self.points, form.power, form.by_distance, runs, values, first_row, donors),
            array("wholes", (teams, 2, self.n_points), np.float64),
            array("seeds", (teams, seeds), np.int32),
            array("seed distances", (teams, seeds), np.float64),
            array("scratch", (teams, lanes, 4, size), np.float64),
            array("listed", (teams, lanes, size), np.int32),
            *lists,
        )
        return _Lists(*(each.transpose(2, 0, 1) for each in lists))

    def _unsure(self, lists: _Lists, runs: Runs, own: Array, values: Array, donors: Array) -> Array:
        """(rows, variants): where the model's rounding or ours may change a prediction."""
        xp, form, (distances, points) = self.device.xp, self._model, lists

        def size(rows: Array) -> Array:
            return (abs(rows - self._centres) ** form.power).sum(axis=-1)

        # The terms that we subtract, and those of an expanded square, are within these sizes.
        last, terms = abs(distances[form.count - 1]), 2 * self.width + 8
        sizes = size(own)[:, None] + size(values[donors])[runs.sources].T + last
        slack = 2 ** (form.power + 1) * terms * np.finfo(float).eps * sizes
        rounding = slack
        if values.dtype == np.float32 and not form.has_tree:  # It may round terms to float32.
            slack = slack + form.power * terms * float(np.finfo(np.float32).eps) * last
        unsure = distances[form.count] - distances[form.count - 1] <= slack
        if self._places > form.count + 1:
            # A tie does not matter if all its points are listed, and have the same targets.
            at = xp.nonzero(unsure)
            gaps, listed = distances[:, at[0], at[1]], points[:, at[0], at[1]]
            tied = abs(gaps - gaps[form.count - 1]) <= 2 * slack[at]
            targets = self._targets[:, listed]
            differs = (targets != targets[:, form.count - 1 : form.count]).any(axis=0)
            unsure[at] = tied[-1] | (tied & differs).any(axis=0)
        if form.by_distance and self._expands:
            unsure |= distances[0] <= WEIGHT_DIGITS * rounding
        return unsure

    def _margins(self, distances: Array, points: Array) -> Array:
        """From arrays shaped (neighbours, ...), one shaped (outputs, ...)."""
        xp, weights = self.device.xp, [1.0] * len(points)
        if self._model.by_distance:
            with np.errstate(divide="ignore"):
                weights = xp.where(distances[0] == 0, distances == 0, 1 / distances)
        elif not self._is_classifier and self.n_outputs == 1:
            # NumPy adds along the last axis in pairs. The model does, so the last bits agree.
            return self._targets.take(xp.moveaxis(points, 0, -1), axis=1).mean(axis=-1)
        sums = xp.zeros((self.n_outputs, *points.shape[1:]))
        size = math.prod(points.shape[1:])
        cells = xp.arange(size).reshape(points.shape[1:])
        for neighbours, weight in zip(points, weights, strict=True):
            targets = self._targets.take(neighbours, axis=1)
            if self._is_classifier:
                sums.reshape(-1)[targets * size + cells] += weight
            else:
                sums += targets * weight
        return sums if self._is_classifier else sums / sum(weights)

    def _is_close_vote(self, weights: Array) -> Array:
        by_target = weights.reshape(len(self._targets), -1, *weights.shape[1:])
        digits = np.finfo(self.encoded.dtype).eps ** 0.5
        leading = by_target >= (1 - digits) * by_target.max(axis=1, keepdims=True)
        return (leading.sum(axis=1) > 1).any(axis=0)

    def _ask(self, own: Array, given: Array, features: HostArray) -> Array:
        """The margins, by the model's own search, of rows that each take a feature as given."""
        rows, given = to_host(own), to_host(given)
        for feature in np.unique(features).tolist():
            cells = np.ix_(features == feature, self.columns_of(feature))
            rows[cells] = given[cells]
        # A row that a shuffle leaves as it was, or gives one value twice, comes many times.
        as_bytes = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}")[:, 0]
        _, first, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
        first = np.resize(first, -(-len(first) // ROWS_IN_A_PRODUCT) * ROWS_IN_A_PRODUCT)
        with one_openmp_thread():
            parts = blocks(len(first), self.job.batch_size or len(first))
            found = zip(*(self._model.search(rows[first[part]]) for part in parts), strict=True)
            distances, points = (self.device.put(np.concatenate(each).T) for each in found)
        return self._margins(distances, points)[:, self.device.put(inverse)]
