"""Sets of rows that resemble each other in the other columns, for conditional shuffles.

These are the conditional subgroups of Molnar, König, Bischl and Casalicchio: the leaves of a small
tree that predicts a feature from the rest. A trial tree is grown on two thirds of a sample and
pruned on the last third; if it gains anything, a tree of its size is grown on the whole sample.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np

from gpu_pfi.arrays import HostArray
from gpu_pfi.correlation import Coded, Sample, ranks
from gpu_pfi.data.base import Table

_LEAF_ROWS = 30
_SAMPLE_ROWS = 3_000
_TRIAL_SHARE = 2 / 3
_MOST_PREDICTORS = 12
_MOST_OUTPUTS = 16
_SCREENING_BINS = 16
_SCREENING_LEVEL = 0.1
_CATEGORY_ROWS = 3
_SPREAD_WEIGHT = 0.3
_LEAST_GAIN = 0.01
_LEAST_Z = 3.5
_CACHED_CELLS = 2**26


def find_strata(table: Table, groups: Sequence[HostArray], n_jobs: int) -> list[HostArray | None]:
    """For each group of column positions, each row's leaf, numbered from 0 with no gaps.

    Every leaf has at least 30 rows. None stands for one leaf: the other columns say nothing
    significant about the group. The answer depends on the table and the group alone.
    """
    from joblib import effective_n_jobs

    shape = getattr(table.view(slice(0, 1)), "shape", ())
    if len(shape) > 2:
        raise ValueError(
            f"conditional=True needs X to have two dimensions, but it has {len(shape)}: a tree "
            "cannot say which rows have similar sequences. Leave conditional=False, and shuffle "
            "related features together with features=correlated_groups(X)."
        )
    if table.n_rows < 2 * _LEAF_ROWS or len(table.names) < 2:
        return [None] * len(groups)
    finder = _Finder(table)
    with ThreadPoolExecutor(effective_n_jobs(n_jobs)) as pool:
        return list(pool.map(finder.strata, groups))


class _Finder:
    """What all groups share: a sample, and its columns cut into bins."""

    def __init__(self, table: Table) -> None:
        self.sample = Sample(table, _SAMPLE_ROWS)
        self.n_trial = int(len(self.sample.rows) * _TRIAL_SHARE)
        self.screen = _Screen(self.sample, self.n_trial)
        n_cached = max(_CACHED_CELLS // table.n_rows, _MOST_PREDICTORS)
        self.whole_column = lru_cache(n_cached)(self.sample.whole_column)

    def strata(self, group: HostArray) -> HostArray | None:
        group = np.unique(group)
        target = _target(self.sample, group)
        trial, held_out = slice(self.n_trial), slice(self.n_trial, None)
        if not np.ptp(target[trial], axis=0).any():
            return None
        direction = _main_direction(target[trial])
        positions = self.screen.related(target[trial], group)
        if not len(positions):
            return None

        predictors = [self._predictor(position, direction) for position in positions]
        sampled = np.stack([values[self.sample.rows] for values in predictors], axis=1)
        tree = _grow(sampled[trial], target[trial], int(_LEAF_ROWS * _TRIAL_SHARE), self.n_trial)
        splits = _useful_splits(tree.tree_, sampled[held_out], target[held_out])
        if not len(splits):
            return None

        used = np.unique(tree.tree_.feature[splits])
        n_leaves = int((len(splits) + 1) / _TRIAL_SHARE)
        tree = _grow(sampled.take(used, axis=1), target, _LEAF_ROWS, n_leaves)
        if tree.get_n_leaves() < 2:
            return None
        leaves = np.cumsum(tree.tree_.children_left < 0) - 1
        nodes = tree.tree_.apply(np.stack([predictors[index] for index in used], axis=1))
        labels = leaves[nodes]
        if len(labels) > len(self.sample.rows):
            main = predictors[used[tree.tree_.feature[0]]]
            _split_tail(labels, main)
            _split_tail(labels, -main)
        return np.asarray(labels.astype(np.min_scalar_type(labels.max())))

    def _predictor(self, position: int, direction: HostArray) -> HostArray:
        """A whole column as numbers to split on: categories go in the order of their targets."""
        codes, ordered = self.whole_column(position)
        if ordered:
            return codes.astype(np.float32)
        levels = codes + 1
        seen = levels[self.sample.rows[: self.n_trial]]
        counts = np.bincount(seen, minlength=levels.max() + 1)
        means = np.bincount(seen, direction, len(counts)) / np.maximum(counts, 1)
        # Rare categories share one place, or the tree would learn the rows by heart.
        common = np.flatnonzero(counts >= _CATEGORY_ROWS)
        places = np.full(len(counts), np.count_nonzero(means[common] < 0) - 0.5, np.float32)
        places[common[np.argsort(means[common], kind="stable")]] = np.arange(len(common))
        return places.take(levels)


class _Screen:
    """An analysis of variance of a target over the bins of every column at once.

    Bins see a dependence of any shape, where a correlation would see only a rise or a fall.
    """

    def __init__(self, sample: Sample, n_rows: int) -> None:
        from scipy.sparse import csr_array

        rows, sizes, n_bins, rest = [], [], [], []
        for position in range(sample.n_columns):
            bins = _bins(sample.column(position), n_rows)
            counts = np.bincount(bins)
            # The largest bin follows from the others. Without it, sparse data stays sparse.
            largest = counts.argmax()
            rest.append(counts[largest])
            counts[largest] = 0
            members = np.flatnonzero(bins != largest).astype(np.int32)
            rows.append(members[np.argsort(bins[members], kind="stable")])
            sizes.append(counts[counts > 0])
            n_bins.append(len(sizes[-1]))
        self.sizes, self.n_bins, self.rest = np.concatenate(sizes), np.array(n_bins), np.array(rest)
        self.members = csr_array(
            (np.ones(self.sizes.sum(), np.float32), np.concatenate(rows), _starts(self.sizes)),
            shape=(len(self.sizes), n_rows),
        )
        self.columns = csr_array(
            (np.ones(len(self.sizes)), np.arange(len(self.sizes)), _starts(self.n_bins)),
            shape=(sample.n_columns, len(self.sizes)),
        )

    def related(self, target: HostArray, group: HostArray) -> HostArray:
        """The positions, outside the group, of the columns that best explain the target."""
        from scipy.special import chdtri

        centred = target - target.mean(axis=0)
        covariance = centred.T @ centred / len(centred)
        sums = np.stack([self.members @ output for output in centred.T.astype(np.float32)], axis=1)
        between = self.columns @ (np.square(sums).sum(axis=1) / self.sizes)
        between += np.square(self.columns @ sums).sum(axis=1) / self.rest
        between /= np.trace(covariance)
        between[group] = 0

        # Satterthwaite: a sum over correlated outputs is close to a scaled chi-square.
        n_outputs = np.trace(covariance) ** 2 / np.square(covariance).sum()
        n_bins, index = np.unique(np.maximum(self.n_bins, 1), return_inverse=True)
        chance = chdtri(n_bins * n_outputs, _SCREENING_LEVEL / len(between)) / n_outputs
        significant = np.flatnonzero(between > chance[index])
        explained = (between - self.n_bins)[significant]
        return significant[np.argsort(-explained, kind="stable")[:_MOST_PREDICTORS]]


def _split_tail(labels: HostArray, values: HostArray) -> None:
    """Cut the leaf with the largest value into leaves that double in size from there inwards.

    A sample has too few rows of a heavy tail to cut it, yet most of the variance may lie there.
    """
    rows = np.flatnonzero(labels == labels[values.argmax()])
    size, label = _LEAF_ROWS, int(labels.max())
    while len(rows) >= 3 * size:
        outer = values[rows] >= np.partition(values[rows], -size)[-size]  # ties stay together
        if len(rows) - outer.sum() < _LEAF_ROWS:
            break
        label += 1
        labels[rows[outer]] = label
        rows, size = rows[~outer], 2 * size


def _starts(sizes: HostArray) -> HostArray:
    return np.append(0, np.cumsum(sizes))


def _bins(column: Coded, n_rows: int) -> HostArray:
    """Bins for the first rows of a column. Bin 0 has missing values and rare categories."""
    codes = column.codes[:n_rows]
    if not column.ordered:
        common = np.bincount(codes + 1)[codes + 1] >= _CATEGORY_ROWS
        return np.where(common, codes + 1, 0).astype(np.int16)
    n_bins = min(max(n_rows // 20, 4), _SCREENING_BINS)
    return np.asarray(np.nan_to_num(ranks(codes) * n_bins + 1).astype(np.int16))


def _target(sample: Sample, group: HostArray) -> HostArray:
    """What a tree should predict, shaped (rows, outputs), with about equal weight a column."""
    rng = np.random.default_rng(0)
    outputs = np.empty((len(sample.rows), 0))
    for position in group:
        outputs = np.hstack([outputs, _outputs(sample.column(position), rng)])
        if outputs.shape[1] > 4 * _MOST_OUTPUTS:
            outputs = _folded(outputs, rng)
    return _folded(outputs, rng) if outputs.shape[1] > _MOST_OUTPUTS else outputs


def _folded(outputs: HostArray, rng: np.random.Generator) -> Any:
    """Later outputs added to the first with random weights, which keeps distances on average."""
    first, later = outputs[:, :_MOST_OUTPUTS], outputs[:, _MOST_OUTPUTS:]
    return first + later @ rng.normal(0, _MOST_OUTPUTS**-0.5, (later.shape[1], _MOST_OUTPUTS))


def _outputs(column: Coded, rng: np.random.Generator) -> HostArray:
    from scipy.special import ndtri

    codes, ordered = column
    if not ordered:
        n_levels = codes.max() + 2
        few = n_levels <= _MOST_OUTPUTS
        points = np.eye(n_levels) if few else rng.normal(size=(n_levels, _MOST_OUTPUTS))
        return _standardised(points[codes])
    # Normal scores resist outliers, yet still earn the tails their own leaves.
    scores = np.nan_to_num(ndtri(ranks(codes).astype(float)))[:, None]
    outputs = [_standardised(scores)]
    if codes.max() > 1:
        # Other columns can fix how far a value is from the middle without fixing its side.
        outputs.append(_SPREAD_WEIGHT * _standardised(np.abs(scores)))
    if codes.min() < 0:
        missing = (codes < 0)[:, None]
        outputs.append(2 * (missing - missing.mean()))
    return np.hstack(outputs)


def _standardised(outputs: HostArray) -> HostArray:
    centred = outputs - outputs.mean(axis=0)
    return np.asarray(centred / max(np.sqrt(centred.var(axis=0).sum()), 1e-6))


def _main_direction(target: HostArray) -> HostArray:
    centred = target - target.mean(axis=0)
    return np.asarray(centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1])


def _grow(predictors: HostArray, target: HostArray, leaf_rows: int, n_leaves: int) -> Any:
    """A tree grown best split first, so that its nodes are numbered in the order of growth."""
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(
        min_samples_leaf=leaf_rows,
        max_leaf_nodes=n_leaves,
        min_impurity_decrease=1e-9,
        random_state=0,
    )
    return tree.fit(predictors, target, check_input=False)


def _useful_splits(tree: Any, predictors: HostArray, target: HostArray) -> HostArray:
    """The first splits, as many as do best on these held-out rows; none if that may be chance."""
    splits = np.flatnonzero(tree.children_left >= 0)
    splits = splits[np.argsort(tree.children_left[splits])]
    if not len(splits):
        return np.empty(0, np.intp)
    visits = tree.decision_path(predictors).T
    counts, sums = visits @ np.ones(len(target)), visits @ target
    means = tree.value[:, :, 0]
    # A node's squared error, less the rows' own squares, which cancel in every gain.
    errors = counts * np.square(means).sum(axis=1) - 2 * (means * sums).sum(axis=1)
    left, right = tree.children_left[splits], tree.children_right[splits]
    gains = np.cumsum(errors[splits] - errors[left] - errors[right])
    n_splits = gains.argmax() + 1

    centred = target - target.mean(axis=0)
    if gains.max() <= _LEAST_GAIN * np.square(centred).sum():
        return np.empty(0, np.intp)
    # By chance alone, the product of predictions and targets has mean 0 and this variance.
    leaves = np.setdiff1d([left[:n_splits], right[:n_splits]], splits[:n_splits])
    predictions = visits[leaves].T @ means[leaves]
    predictions -= predictions.mean(axis=0)
    variance = ((predictions.T @ predictions) * (centred.T @ centred)).sum() / (len(target) - 1)
    significant = (predictions * centred).sum() > _LEAST_Z * np.sqrt(variance)
    return np.asarray(splits[: n_splits if significant else 0])
