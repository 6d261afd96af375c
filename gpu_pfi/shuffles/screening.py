"""Which other columns bear on a feature, judged on a sample."""

from functools import lru_cache

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data.table import Table
from gpu_pfi.shuffles.columns import (
    CodedColumn,
    Sample,
    Scale,
    ScaledColumn,
    join_columns,
    ranks,
    standardised,
    with_magnitude,
)

_SAMPLE_BYTES, _SAMPLE_ROWS = 2**26, (500, 20_000)  # the rows' places fit in int16
_MOST_INVERTED = 2_000  # the columns whose correlation matrix can be inverted in seconds
_MOST_BINS, _BIN_ROWS = 16, 8  # enough to follow a few waves
_MOST_RELATED = 48  # enough for the other columns of most one-hot sets
_FOLDS = 5
_LEAST_Z = 4.5  # chance seldom takes one of a hundred columns so far
_LEAST_PARTIAL = 0.05  # a weaker column explains under 0.25% of what the others leave


class Screen:
    """What all features share: a sample, its columns' bins and their partial correlations."""

    def __init__(self, table: Table) -> None:
        from scipy.sparse import csr_array

        most_rows = np.clip(_SAMPLE_BYTES // table.row_bytes, *_SAMPLE_ROWS)
        self.sample = sample = Sample(table, most_rows)
        self.column = lru_cache(128)(lambda position: ScaledColumn(sample.column(position)))
        n_rows, n_columns = len(sample.rows), sample.n_columns

        # A column's zeros follow from its other bins. Without them, sparse data stays sparse.
        rows, sizes = zip(*(_bins(*sample.nonzero(at)) for at in range(n_columns)), strict=True)
        self._bin_columns = owners = np.repeat(np.arange(n_columns), list(map(len, sizes)))
        self._bin_sizes, members = np.concatenate(sizes), np.concatenate(rows, dtype=np.int32)
        starts = np.append(0, self._bin_sizes.cumsum()).astype(np.int32)
        ones = np.ones(len(members), np.float32)
        self._bins = csr_array((ones, members, starts), shape=(len(owners), n_rows))
        self._n_unbinned = n_rows - np.bincount(owners, self._bin_sizes, n_columns)
        self._degrees_of_freedom = np.maximum(
            np.bincount(owners, None, n_columns) - (self._n_unbinned == 0), 1
        )

        self._partial_correlations = None
        if n_columns <= min(_MOST_INVERTED, n_rows - 10):
            values = np.hstack([self.column(at).values for at in range(n_columns)])
            inverse = np.linalg.inv(values.T @ values + 1e-8 * n_rows * np.eye(n_columns))
            scale = inverse.diagonal() ** -0.5
            self._partial_correlations = np.abs(inverse * scale * scale[:, None])

    def related(self, group: HostArray) -> list[int]:
        """The columns that bear on a group alone, strongest first, then those that do in sums."""
        found = self._marginally_related(
            join_columns(self.column(at).scores for at in group), [*group]
        )
        values = join_columns(self.column(at).on("values") for at in group)

        def residuals(columns: list[int]) -> HostArray:
            encoded = list(map(self.column, columns))
            return np.asarray(
                values - held_out_predictions(encoded, "values", values, np.arange(len(values)))
            )

        if self._partial_correlations is not None:
            strength = self._partial_correlations[group].max(axis=0)
            strength[[*group, *found]] = 0
            freedom = len(values) - self.sample.n_columns
            more = _strongest(strength, max(_LEAST_Z / freedom**0.5, _LEAST_PARTIAL), _MOST_RELATED)
            # Two outliers that share a row make a correlation, but predict no other row.
            return found + more if found or (more and residuals(more).var() < values.var()) else []
        # With too many columns for that, each round looks for what those found leave unexplained.
        more = found
        while more and len(found) < _MOST_RELATED:
            more = self._marginally_related(residuals(found), [*group, *found])
            found = found + more
        return found

    def _marginally_related(self, target: HostArray, excluded: list[int]) -> list[int]:
        """An analysis of variance over every column's bins, which sees dependence of any shape."""
        target = standardised(with_magnitude(target)).astype(np.float32)
        n_dimensions = 1 / max(np.square(target.T @ target / len(target)).sum(), 1e-6)

        def z_scores(target: HostArray) -> HostArray:
            between = -self._degrees_of_freedom.astype(float)
            for sums in (self._bins @ target).T:
                between += np.bincount(self._bin_columns, sums**2 / self._bin_sizes, len(between))
                between += np.bincount(
                    self._bin_columns, sums, len(between)
                ) ** 2 / self._n_unbinned.clip(1)
            between[excluded] = 0
            return np.asarray(between * np.sqrt(n_dimensions / (2 * self._degrees_of_freedom)))

        if (seen := z_scores(target)).max() <= _LEAST_Z:
            return []
        # Rare values meet by chance more often than a normal law says, so chance is measured.
        rng = np.random.default_rng(0)
        chance = max(z_scores(rng.permutation(target)).max() for _ in range(4))
        return _strongest(seen, max(_LEAST_Z, 1.3 * chance), _MOST_RELATED // 4)


def held_out_predictions(
    columns: list[ScaledColumn], scale: Scale, target: HostArray, rows: HostArray
) -> HostArray:
    """Least squares on `rows`, each fold of which is predicted by the others.

    Columns enter on this scale, and as scores, which serve categories and monotone transforms.
    """
    parts = [column.scores for column in columns]
    parts += [column.on(scale) for column in columns if column.ordered and scale != "scores"]
    design = np.hstack([np.ones((len(target), 1)), *parts])
    folds = [rows[fold::_FOLDS] for fold in range(_FOLDS)]
    squares = np.array([(part := design[fold]).T @ part for fold in folds])
    products = np.array([design[fold].T @ target[fold] for fold in folds])
    ridge = 1e-8 * len(design) * np.eye(design.shape[1])
    weights = np.linalg.solve(squares.sum(0) - squares + ridge, products.sum(0) - products)
    predictions = design @ weights.mean(axis=0)
    for fold, own in zip(folds, weights, strict=True):
        predictions[fold] = design[fold] @ own
    return np.asarray(predictions)


def _bins(rows: HostArray, column: CodedColumn) -> tuple[HostArray, HostArray]:
    """These rows, bin after bin, and the bins' sizes. A lone row can show no agreement."""
    bins = column.codes + 1
    if column.ordered:
        n_bins = min(len(rows) // _BIN_ROWS, _MOST_BINS)
        bins = np.fmax(ranks(column.codes) * n_bins + 1, 0).astype(np.int16)
    sizes, order = np.bincount(bins), np.argsort(bins, kind="stable")
    return rows[order[sizes[bins[order]] > 1]].astype(np.int16), sizes[sizes > 1]


def _strongest(strength: HostArray, least: float, most: int) -> list[int]:
    found = np.flatnonzero(strength > least)
    return list(found[np.argsort(-strength[found], kind="stable")[:most]])
