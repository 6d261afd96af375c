"""Strata for conditional shuffles: small sets of rows that the other columns predict alike.

For each feature:
1. `Screen` finds the related columns on a sample.
2. Each candidate key, such as one related column or a regression on them all, orders the sample.
   The key whose neighbouring rows agree best on the feature is chosen.
3. All rows are ordered by that key. No row's own value helps to place it.
4. The order is cut into strata: at clear jumps in the key or the feature, and at regular steps.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TypeAlias, get_args

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.threads import ONE_BLAS_THREAD
from gpu_pfi.data.table import Table
from gpu_pfi.shuffles.columns import Scale, ScaledColumn, join_columns, ranks, with_magnitude
from gpu_pfi.shuffles.screening import Screen, held_out_predictions

_MOST_PAIRS = 100_000_000  # Screening so many pairs of a feature and a column takes minutes.
_CACHED_CELLS = 2**22  # So many cells of scaled columns take about 100 MB.
_ROWS_AT_ONCE = 2**21  # This limits the threads, each of which holds all rows of some columns.
_STRATUM_ROWS = 4, 32  # Fewer rows make all repeats alike, and more gain nothing.
_SINGLETON = -2  # All categories that only one row holds share this key, which no code equals.

_Columns: TypeAlias = Callable[[int], ScaledColumn]
"""Reads the column at a position."""


def find_strata(table: Table, groups: Sequence[HostArray], n_jobs: int) -> list[HostArray | None]:
    """For each group of column positions, each row's stratum, numbered from 0 with no gaps.

    None means that the other columns say nothing significant about the group. The answer depends
    on the table and the group alone.
    """
    ndim, n_columns = 1 + len(table.row_shape), len(table.names)
    if ndim > 2:
        subject, how = "X", "features=correlated_groups(X)"
        if table.irregular:
            subject, how = "each part of X" if table.parts else "X", 'features={"name": [columns]}'
        raise ValueError(
            f"conditional=True needs {subject} to have two dimensions, but it has {ndim}: it "
            "cannot say which rows have similar sequences. Leave conditional=False, and shuffle "
            f"related features together with {how}."
        )
    if len(groups) > (most := max(_MOST_PAIRS // n_columns, 1)):
        raise ValueError(
            f"conditional=True compares each feature with all {n_columns:,} columns of X, and so "
            f"takes at most {most:,} features in a call, not {len(groups):,}. Name fewer in "
            "features=. With one seed, a feature gets the same answer whichever others are named."
        )
    if n_columns < 2:
        return [None] * len(groups)
    table, places = _without_duplicate_rows(table)
    n_threads = min(n_jobs, max(_ROWS_AT_ONCE // table.n_rows, 1))
    with ONE_BLAS_THREAD.held(), ThreadPoolExecutor(n_threads) as pool:
        screen = Screen(table)
        cached = lru_cache(max(_CACHED_CELLS // table.n_rows, 4))
        column = cached(lambda position: ScaledColumn(screen.sample.whole_column(position)))
        found = pool.map(partial(_group_strata, screen, column), map(np.unique, groups))
        return [None if labels is None else labels[places] for labels in found]


def _without_duplicate_rows(table: Table) -> tuple[Table, HostArray | slice]:
    """The table without repeated rows, and the index of each original row in it.

    Copies of a row, as in oversampled data, would predict all of each other's values. But rows of
    coarse columns are also equal by chance. So equal rows count as copies only if one of the first
    100 columns tells nine tenths of the distinct rows apart.
    """
    columns, rows = np.arange(len(table.names)), slice(0, table.n_rows)
    counts = (int(table.codes(at, rows).max()) for at in columns[:100, None])
    codes = to_host(table.codes(columns, rows))
    _, first, places = np.unique(codes, return_index=True, return_inverse=True)
    if max(50, table.n_rows / 20) < len(first) < table.n_rows and max(counts) > 0.9 * len(first):
        return table.take(first), places
    return table, rows


def _group_strata(screen: Screen, column: _Columns, group: HostArray) -> HostArray | None:
    """Each row's stratum for one group. `column` reads all rows, and `screen` only the sample."""
    related = screen.related(group)
    if not related:
        return None
    best, unexplained = _best_key(screen, group, related)
    # Rows start in a random order, or ties in sorted data would give away their values.
    shuffled = np.random.default_rng(0).permutation(len(column(group[0]).codes))
    key = list(_candidate_keys(column, group, related, shuffled))[best]()
    order = shuffled[_order(key[shuffled])]
    breaks = _key_breaks(key[order], join_columns(column(at).scores for at in group)[order])
    for at in group:
        breaks |= _value_breaks(column(at), order, in_group=len(group) > 1)
    labels = _stratum_starts(breaks, unexplained).cumsum() - 1
    return np.asarray(labels.astype(np.min_scalar_type(labels[-1]))[np.argsort(order)])


def _best_key(screen: Screen, group: HostArray, related: list[int]) -> tuple[int, float]:
    """The index of the key that orders the sample best, and the share of variance that it leaves.

    An order is judged by the squared distance between the feature's values in nearby rows. For a
    random order, that is twice the variance.
    """
    column = screen.column
    scores = with_magnitude(join_columns(column(at).scores for at in group))
    target = np.c_[scores, join_columns(column(at).on("values") for at in group) / 2]
    best, least = 0, np.inf
    for index, make in enumerate(_candidate_keys(column, group, related, np.arange(len(target)))):
        ordered = target[_order(make())]
        distance = np.mean([np.square(ordered[lag:] - ordered[:-lag]).mean() for lag in (1, 2, 3)])
        if distance < 0.98 * least:  # A less simple key must be clearly better.
            best, least = index, distance
    return best, least / (2 * target.var(axis=0).mean() + 1e-12)


def _candidate_keys(
    column: _Columns, group: HostArray, related: list[int], rows: HostArray
) -> Iterator[Callable[[], HostArray]]:
    """Yield functions that make a key to order the rows by, the simplest first.

    A key has shape (rows, dimensions). It is one related column, a regression on all of them, or
    the strongest two or three side by side. `rows` is dealt into the regression's folds.
    """

    def one_column(position: int) -> HostArray:
        codes = column(position).codes
        singleton = not column(position).ordered and np.bincount(codes + 1)[codes + 1] == 1
        return np.where(singleton, _SINGLETON, codes)[:, None]

    def regression(scale: Scale) -> HostArray:
        target = join_columns(column(at).on(scale) for at in group)
        # Only scores mark missing values, so the other scales fit on the rows that have a value.
        known = sum(column(at).codes[rows] >= (-1 if scale == "scores" else 0) for at in group)
        return held_out_predictions(list(map(column, related)), scale, target, rows[known > 0])

    def side_by_side(count: int) -> HostArray:
        return np.hstack([column(at).scores for at in related[:count]])

    yield from (partial(one_column, position) for position in related[:4])
    if len(related) > 1:
        yield from (partial(regression, scale) for scale in get_args(Scale))
        yield from (partial(side_by_side, count) for count in (2, 3) if count <= len(related))


def _order(key: HostArray) -> HostArray:
    """An order in which rows with near keys are neighbours: sorted, or along a k-d tree."""
    from scipy.spatial import KDTree

    if key.shape[1] == 1:
        return np.argsort(key[:, 0], kind="stable")
    return np.asarray(KDTree(key, leafsize=1, balanced_tree=False).indices)


def _run_lengths(changes: HostArray) -> HostArray:
    """For each element, the length of its run, given whether each two neighbours differ."""
    runs = np.append(0, changes.cumsum())
    return np.asarray(np.bincount(runs)[runs])


def _key_breaks(key: HostArray, scores: HostArray) -> HostArray:
    """For each two neighbours in the order, whether their keys put them in different strata."""
    from scipy.ndimage import binary_dilation, maximum_filter1d

    jumps = np.square(np.diff(key, axis=0), dtype=float).sum(axis=1)
    singleton = key[:, 0] == _SINGLETON
    tied, alike = _run_lengths(jumps > 0) > 1, (jumps == 0) & ~singleton[1:]
    # Cut between two runs of equal keys, such as two categories.
    breaks = (jumps > 0) & tied[1:] & tied[:-1]
    if key.shape[1] > 1:  # A path through several dimensions must sometimes leap.
        leaps = (jumps > 0) & (jumps == maximum_filter1d(jumps, 5, mode="constant", cval=np.inf))
        breaks |= leaps & ~binary_dilation(breaks) & ~np.roll(leaps, 1)
    # If the categories that repeat determine the feature, assume that singletons do too.
    elif alike.mean() > 0.25 and np.diff(scores, axis=0)[alike].var() < 0.05 * scores.var():
        breaks |= singleton[1:] | singleton[:-1]
    return np.asarray(breaks)


def _value_breaks(column: ScaledColumn, order: HostArray, in_group: bool) -> HostArray:
    """For each two neighbours in the order, whether a sure jump in the feature parts them.

    Where the order has clearly separated two values, the other columns determine which one a row
    has, and exchanging them would make rows that cannot occur. Missing values are passed over.
    """
    from scipy.ndimage import uniform_filter1d

    breaks, at = np.zeros(len(order) - 1, bool), np.flatnonzero(column.codes[order] >= 0)
    if len(at) < _STRATUM_ROWS[0]:
        return breaks
    codes = column.codes[order[at]]
    lengths = _run_lengths(changes := np.diff(codes) != 0)
    tied, gathered = lengths > 1, lengths == np.bincount(codes)[codes]
    # Cut between two runs of equal values if either run holds every row that has its value.
    found = changes & tied[1:] & tied[:-1] & (gathered[1:] | gathered[:-1])
    if column.ordered:
        # `sure` marks where the order is known to be right. That holds where it sorts the values to
        # within three ranks, as it may in a sparse tail.
        steps = np.abs(np.diff(ranks(codes)))
        sure = uniform_filter1d(steps * len(at), 7) < 3
        # One order cannot sort a group's columns so finely. There, a median step far below that of
        # unrelated rows, which is 0.29, is evidence enough.
        if in_group and changes.any() and np.median(steps[changes]) < 0.06:
            sure |= steps < 0.2
        for signed in codes, -codes:  # A gap with every row on its proper side is not chance,
            below, above = np.maximum.accumulate(signed), np.minimum.accumulate(signed[::-1])[::-1]
            clean = below[:-1] < above[1:]
            for end in slice(None), slice(None, None, -1):  # unless it parts only a row or two.
                clean[end][:2] &= clean[end][2:7].any() or tied[end][2]
            sure |= clean
        # A cut may leave a row with no donor but itself, so only gaps that hold a thousandth of the
        # variance are cut.
        found |= sure & (np.diff(column.values[order[at], 0]) ** 2 > len(order) / 1000)
    breaks[at[:-1][found]] = breaks[at[1:][found] - 1] = True
    return breaks


def _stratum_starts(breaks: HostArray, unexplained: float) -> HostArray:
    """Whether each place in the order starts a stratum: at each break, and at regular steps.

    A regular cut next to a break is dropped, because it would leave a stratum of one row.
    """
    from scipy.ndimage import binary_dilation

    # Strata are small where the prediction is good, and near the ends, where rows lie far apart.
    places = np.arange(len(breaks) + 1)
    sizes = np.clip(np.minimum(places, places[::-1]) * unexplained / 4, *_STRATUM_ROWS)
    regular = np.diff(np.floor(np.append(0, np.cumsum(1 / sizes))), prepend=0) > 0
    breaks = np.r_[True, breaks, True]
    return np.asarray(breaks | (regular & ~binary_dilation(breaks)))[:-1]
