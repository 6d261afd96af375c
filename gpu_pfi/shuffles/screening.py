"""Which other columns help to predict a feature, judged on a sample of the rows."""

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

_SAMPLE_BYTES = 2**26
_SAMPLE_ROWS = 500, 20_000  # A row's position in the sample must fit in int16.
_MOST_INVERTED = 2_000  # The correlation matrix of so many columns is inverted in seconds.
_MOST_BINS, _BIN_ROWS = 16, 8  # So many bins can follow a dependence that turns several times.
_MOST_RELATED = 48  # This covers the other columns of most one-hot sets.
_FOLDS = 5
_LEAST_Z = 4.5  # Chance seldom gives such a z-score to one of a hundred columns.
_LEAST_PARTIAL = 0.05  # A weaker column explains under 0.25% of what the others leave.


class Screen:
    """Finds the columns that are related to a feature. It holds what all features share.

    It has two tests. An analysis of variance over a column's bins sees dependence of any shape on
    that one column. Partial correlations see columns that matter only together, as in a sum.
    """

    def __init__(self, table: Table) -> None:
        from scipy.sparse import csr_array

        self.sample = sample = Sample(table, _SAMPLE_BYTES, _SAMPLE_ROWS)
        self.column = lru_cache(128)(lambda position: ScaledColumn(sample.column(position)))
        n_rows, n_columns = len(sample.rows), sample.n_columns

        # `_bins` has a row for each bin of each column, which marks the bin's members. Zeros are
        # left out, so that sparse data stays sparse. Their sum follows from the other bins' sums.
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
        """The columns that predict a group singly, strongest first, then those that do jointly."""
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
        # There are too many columns to invert, so each round screens the last round's residuals.
        more = found
        while more and len(found) < _MOST_RELATED:
            more = self._marginally_related(residuals(found), [*group, *found])
            found = found + more
        return found

    def _marginally_related(self, target: HostArray, excluded: list[int]) -> list[int]:
        """The columns whose bins differ significantly in their mean target, strongest first."""
        target = standardised(with_magnitude(target)).astype(np.float32)
        # Correlated dimensions count as fewer than they are.
        n_dimensions = 1 / max(np.square(target.T @ target / len(target)).sum(), 1e-6)

        def z_scores(target: HostArray) -> HostArray:
            """For each column, how far the sum of squares between its bins exceeds chance."""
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
        # Rare values coincide more often than a normal distribution says, so a column must also
        # beat, by a margin, the best z-score of a few shuffled targets.
        rng = np.random.default_rng(0)
        chance = max(z_scores(rng.permutation(target)).max() for _ in range(4))
        return _strongest(seen, max(_LEAST_Z, 1.3 * chance), _MOST_RELATED // 4)


def held_out_predictions(
    columns: list[ScaledColumn], scale: Scale, target: HostArray, rows: HostArray
) -> HostArray:
    """Predict `target` by least squares, each fold of `rows` from the other folds.

    Rows outside `rows` get the folds' mean weights. Columns enter on this scale and also as scores,
    which serve categories and monotone transforms.
    """
    parts = [column.scores for column in columns]
    parts += [column.on(scale) for column in columns if column.ordered and scale != "scores"]
    design = np.hstack([np.ones((len(target), 1)), *parts])
    folds = [rows[fold::_FOLDS] for fold in range(_FOLDS)]
    squares = np.array([(part := design[fold]).T @ part for fold in folds])
    products = np.array([design[fold].T @ target[fold] for fold in folds])
    # A tiny ridge keeps collinear columns solvable.
    ridge = 1e-8 * len(design) * np.eye(design.shape[1])
    weights = np.linalg.solve(squares.sum(0) - squares + ridge, products.sum(0) - products)
    predictions = design @ weights.mean(axis=0)
    for fold, own in zip(folds, weights, strict=True):
        predictions[fold] = design[fold] @ own
    return np.asarray(predictions)


def _bins(rows: HostArray, column: CodedColumn) -> tuple[HostArray, HostArray]:
    """These rows, sorted by bin, and the bins' sizes. Numbers are binned by quantile.

    Bins of one row are left out, since they cannot show that rows agree.
    """
    bins = column.codes + 1
    if column.ordered:
        n_bins = min(len(rows) // _BIN_ROWS, _MOST_BINS)
        bins = np.fmax(ranks(column.codes) * n_bins + 1, 0).astype(np.int16)
    sizes, order = np.bincount(bins), np.argsort(bins, kind="stable")
    return rows[order[sizes[bins[order]] > 1]].astype(np.int16), sizes[sizes > 1]


def _strongest(strength: HostArray, least: float, most: int) -> list[int]:
    found = np.flatnonzero(strength > least)
    return list(found[np.argsort(-strength[found], kind="stable")[:most]])
