"""Which other columns bear on a feature, judged on a sample."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Literal, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data.table import Table
from gpu_pfi.shuffles.correlation import Coded, Sample, ranks

_SAMPLE_BYTES, _SAMPLE_ROWS = 2**26, (500, 20_000)  # the rows' places fit in int16
_MOST_INVERTED = 2_000  # the columns whose correlation matrix can be inverted in seconds
_MOST_OUTPUTS = 16  # so many random directions keep any number of categories apart
_MOST_BINS, _BIN_ROWS = 16, 8  # enough to follow a few waves
_MOST_RELATED = 48  # enough for the other columns of most one-hot sets
_FOLDS = 5
_LEAST_Z = 4.5  # chance seldom takes one of a hundred columns so far
_LEAST_PARTIAL = 0.05  # a weaker column explains under 0.25% of what the others leave

Scale: TypeAlias = Literal["values", "logs", "scores"]


class Encoded:
    """A column of any type as standardised numbers, shaped (rows, outputs)."""

    def __init__(self, column: Coded) -> None:
        self.codes, self.ordered, self._distinct = column

    @cached_property
    def values(self) -> HostArray:
        """In the column's own units, in which sums are linear."""
        return self._by_row(self._levels())

    @cached_property
    def logs(self) -> HostArray:
        """Logarithms of the sizes, in which products and ratios are linear."""
        sizes = np.abs(self._levels())
        return self._by_row(np.log(sizes.clip(sizes[sizes > 0].min(initial=1))))

    @cached_property
    def scores(self) -> HostArray:
        """Normal scores and a mark for missing values, or a point for each category."""
        from scipy.special import ndtri

        codes = self.codes
        if not self.ordered:
            size, rng = codes.max() + 2, np.random.default_rng(0)
            few = size <= _MOST_OUTPUTS
            points = np.eye(size) if few else rng.normal(size=(size, _MOST_OUTPUTS))
            return _standardised(points[codes])
        shares = ranks(codes).astype(float).clip(max=1 - 1e-9)  # float32 can round the last to 1
        scores = _standardised(np.nan_to_num(ndtri(shares))[:, None])
        return np.c_[scores, 2 * (codes < 0)] if codes.min() < 0 else scores

    def on(self, scale: Scale) -> HostArray:
        """Categories always give scores, since their codes follow the order of the rows."""
        return np.asarray(getattr(self, scale if self.ordered else "scores"))

    def _levels(self) -> HostArray:
        import pandas as pd

        if self.ordered and len(self._distinct) > 2:
            numbers = np.asarray(pd.to_numeric(self._distinct, errors="coerce"), float)
            if (finite := numbers[np.isfinite(numbers)]).any():
                scaled: HostArray = numbers.clip(finite[0], finite[-1]) / np.abs(finite).max()
                return np.nan_to_num(scaled)
        return np.arange(self.codes.max() + 1.0)

    def _by_row(self, levels: HostArray) -> HostArray:
        mean = levels[self.codes[self.codes >= 0]].mean() if len(levels) else 0
        return _standardised(np.append(levels, mean)[self.codes, None])


class Screen:
    """What all features share: a sample, its columns' bins and their partial correlations."""

    def __init__(self, table: Table) -> None:
        from scipy.sparse import csr_array

        most_rows = np.clip(_SAMPLE_BYTES // table.row_bytes, *_SAMPLE_ROWS)
        self.sample = sample = Sample(table, most_rows)
        self.column = lru_cache(128)(lambda position: Encoded(sample.column(position)))
        n_rows, n_columns = len(sample.rows), sample.n_columns

        # A column's zeros follow from its other bins. Without them, sparse data stays sparse.
        rows, sizes = zip(*(_bins(*sample.nonzero(at)) for at in range(n_columns)), strict=True)
        self._owners = owners = np.repeat(np.arange(n_columns), list(map(len, sizes)))
        self._sizes, members = np.concatenate(sizes), np.concatenate(rows, dtype=np.int32)
        starts = np.append(0, self._sizes.cumsum()).astype(np.int32)
        ones = np.ones(len(members), np.float32)
        self._bins = csr_array((ones, members, starts), shape=(len(owners), n_rows))
        self._rest = n_rows - np.bincount(owners, self._sizes, n_columns)
        self._freedom = np.maximum(np.bincount(owners, None, n_columns) - (self._rest == 0), 1)

        self._partial = None
        if n_columns <= min(_MOST_INVERTED, n_rows - 10):
            values = np.hstack([self.column(at).values for at in range(n_columns)])
            inverse = np.linalg.inv(values.T @ values + 1e-8 * n_rows * np.eye(n_columns))
            scale = inverse.diagonal() ** -0.5
            self._partial = np.abs(inverse * scale * scale[:, None])

    def related(self, group: HostArray) -> list[int]:
        """The columns that bear on a group alone, strongest first, then those that do in sums."""
        found = self._alone(joined(self.column(at).scores for at in group), [*group])
        values = joined(self.column(at).on("values") for at in group)

        def left_by(columns: list[int]) -> HostArray:
            encoded = list(map(self.column, columns))
            return np.asarray(values - held_out(encoded, "values", values, np.arange(len(values))))

        if self._partial is not None:
            strength = self._partial[group].max(axis=0)
            strength[[*group, *found]] = 0
            freedom = len(values) - self.sample.n_columns
            more = _strongest(strength, max(_LEAST_Z / freedom**0.5, _LEAST_PARTIAL), _MOST_RELATED)
            # Two outliers that share a row make a correlation, but predict no other row.
            return found + more if found or (more and left_by(more).var() < values.var()) else []
        # With too many columns for that, each round looks for what those found leave unexplained.
        more = found
        while more and len(found) < _MOST_RELATED:
            more = self._alone(left_by(found), [*group, *found])
            found = found + more
        return found

    def _alone(self, target: HostArray, excluded: list[int]) -> list[int]:
        """An analysis of variance over every column's bins, which sees dependence of any shape."""
        target = _standardised(with_spread(target)).astype(np.float32)
        n_outputs = 1 / max(np.square(target.T @ target / len(target)).sum(), 1e-6)

        def z_scores(target: HostArray) -> HostArray:
            between = -self._freedom.astype(float)
            for sums in (self._bins @ target).T:
                between += np.bincount(self._owners, sums**2 / self._sizes, len(between))
                between += np.bincount(self._owners, sums, len(between)) ** 2 / self._rest.clip(1)
            between[excluded] = 0
            return np.asarray(between * np.sqrt(n_outputs / (2 * self._freedom)))

        if (seen := z_scores(target)).max() <= _LEAST_Z:
            return []
        # Rare values meet by chance more often than a normal law says, so chance is measured.
        rng = np.random.default_rng(0)
        chance = max(z_scores(rng.permutation(target)).max() for _ in range(4))
        return _strongest(seen, max(_LEAST_Z, 1.3 * chance), _MOST_RELATED // 4)


def held_out(columns: list[Encoded], scale: Scale, target: HostArray, rows: HostArray) -> HostArray:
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


def with_spread(scores: HostArray) -> HostArray:
    """Other columns can fix how far a value is from the middle without fixing its side."""
    return np.hstack([scores, np.abs(scores[:, :1]) / 2])


def joined(parts: Iterable[HostArray]) -> HostArray:
    """Side by side; or, if too many, folded with random weights, which keeps distances."""
    parts, rng = iter(parts), np.random.default_rng(0)
    first = next(parts)
    for part in parts:
        first, later = np.hsplit(np.hstack([first, part]), [_MOST_OUTPUTS])
        first += later @ rng.normal(0, _MOST_OUTPUTS**-0.5, (later.shape[1], first.shape[1]))
    return first


def _bins(rows: HostArray, column: Coded) -> tuple[HostArray, HostArray]:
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


def _standardised(outputs: HostArray) -> HostArray:
    centred = outputs - outputs.mean(axis=0)
    return np.asarray(centred / max(np.sqrt(centred.var(axis=0).sum()), 1e-12))
