"""Small strata of rows that the other columns predict alike, for conditional shuffles.

A sample shows which columns bear on a feature, and which way of ordering the rows by them gives
neighbours that agree best on it. All rows are put in that order, which is then cut into strata.
No row's own value helps to place it.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import get_args

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.threads import ONE_BLAS_THREAD
from gpu_pfi.data.table import Table
from gpu_pfi.shuffles.columns import Scale, ScaledColumn, join_columns, ranks, with_magnitude
from gpu_pfi.shuffles.screening import Screen, held_out_predictions

_MOST_PAIRS = 100_000_000  # of a feature and a column; so many take minutes to screen
_CACHED_CELLS = 2**22  # about 100 MB of encoded columns
_ROWS_AT_ONCE = 2**21  # across threads, each of which holds all rows of some columns
_STRATUM_ROWS = 4, 32  # fewer make all repeats alike, and more gain nothing
_SINGLETON = -2  # the key of all categories that only one row holds


def find_strata(table: Table, groups: Sequence[HostArray], n_jobs: int) -> list[HostArray | None]:
    """For each group of column positions, each row's stratum, numbered from 0 with no gaps.

    None means that the other columns say nothing significant about the group. The answer depends
    on the table and the group alone.
    """
    shape, n_columns = getattr(table.view(slice(0, 1)), "shape", ()), len(table.names)
    if len(shape) > 2:
        raise ValueError(
            f"conditional=True needs X to have two dimensions, but it has {len(shape)}: it "
            "cannot say which rows have similar sequences. Leave conditional=False, and shuffle "
            "related features together with features=correlated_groups(X)."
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
    """Copies of a row, as in oversampled data, would predict all of each other's values.

    Rows of coarse columns are also equal by chance. They count as copies only if one of the first
    columns is so fine that it tells nearly all unequal rows apart.
    """
    columns, rows = np.arange(len(table.names)), slice(0, table.n_rows)
    counts = (int(table.codes(at, rows).max()) for at in columns[:100, None])
    codes = to_host(table.codes(columns, rows))
    _, first, places = np.unique(codes, return_index=True, return_inverse=True)
    if max(50, table.n_rows / 20) < len(first) < table.n_rows and max(counts) > 0.9 * len(first):
        return table.take(first), places
    return table, rows


def _group_strata(
    screen: Screen, column: Callable[[int], ScaledColumn], group: HostArray
) -> HostArray | None:
    related = screen.related(group)
    if not related:
        return None
    target = with_magnitude(join_columns(screen.column(at).scores for at in group))
    target = np.c_[target, join_columns(screen.column(at).on("values") for at in group) / 2]
    best, least = 0, np.inf
    for index, make in enumerate(
        _candidate_keys(screen.column, group, related, np.arange(len(target)))
    ):
        ordered = target[_order(make())]
        distance = np.mean([np.square(ordered[lag:] - ordered[:-lag]).mean() for lag in (1, 2, 3)])
        if distance < 0.98 * least:  # an order that is no better is not worth further columns
            best, least = index, distance

    # Rows start in a random order, or ties in sorted data would give away their values.
    shuffled = np.random.default_rng(0).permutation(len(column(group[0]).codes))
    key = list(_candidate_keys(column, group, related, shuffled))[best]()
    order = shuffled[_order(key[shuffled])]
    breaks = _key_breaks(key[order], join_columns(column(at).scores for at in group)[order])
    for at in group:
        breaks |= _value_breaks(column(at), order, in_group=len(group) > 1)
    labels = _stratum_starts(breaks, least / (2 * target.var(axis=0).mean() + 1e-12)).cumsum() - 1
    return np.asarray(labels.astype(np.min_scalar_type(labels[-1]))[np.argsort(order)])


def _candidate_keys(
    column: Callable[[int], ScaledColumn], group: HostArray, related: list[int], rows: HostArray
) -> Iterator[Callable[[], HostArray]]:
    """Ways to make what rows are ordered by, shaped (rows, dimensions), the simplest first."""

    def one_column(position: int) -> HostArray:
        codes = column(position).codes
        singleton = not column(position).ordered and np.bincount(codes + 1)[codes + 1] == 1
        return np.where(singleton, _SINGLETON, codes)[:, None]

    def regression(scale: Scale) -> HostArray:
        target = join_columns(column(at).on(scale) for at in group)
        # Only scores show that a value is missing.
        known = sum(column(at).codes[rows] >= (-1 if scale == "scores" else 0) for at in group)
        return held_out_predictions(list(map(column, related)), scale, target, rows[known > 0])

    def side_by_side(count: int) -> HostArray:
        return np.hstack([column(at).scores for at in related[:count]])

    yield from (partial(one_column, position) for position in related[:4])
    if len(related) > 1:
        yield from (partial(regression, scale) for scale in get_args(Scale))
        yield from (partial(side_by_side, count) for count in (2, 3) if count <= len(related))


def _order(key: HostArray) -> HostArray:
    from scipy.spatial import KDTree

    if key.shape[1] == 1:
        return np.argsort(key[:, 0], kind="stable")
    return np.asarray(KDTree(key, leafsize=1, balanced_tree=False).indices)


def _run_lengths(changes: HostArray) -> HostArray:
    runs = np.append(0, changes.cumsum())
    return np.asarray(np.bincount(runs)[runs])


def _key_breaks(key: HostArray, scores: HostArray) -> HostArray:
    """For each two neighbours in the order, whether their keys set them apart."""
    from scipy.ndimage import binary_dilation, maximum_filter1d

    jumps, singleton = (
        np.square(np.diff(key, axis=0), dtype=float).sum(axis=1),
        key[:, 0] == _SINGLETON,
    )
    tied, alike = _run_lengths(jumps > 0) > 1, (jumps == 0) & ~singleton[1:]
    breaks = (jumps > 0) & tied[1:] & tied[:-1]
    if key.shape[1] > 1:  # a path through several dimensions must sometimes leap
        leaps = (jumps > 0) & (jumps == maximum_filter1d(jumps, 5, mode="constant", cval=np.inf))
        breaks |= leaps & ~binary_dilation(breaks) & ~np.roll(leaps, 1)
    # If repeated categories fix the feature, a singleton one is taken to fix it too.
    elif alike.mean() > 0.25 and np.diff(scores, axis=0)[alike].var() < 0.05 * scores.var():
        breaks |= singleton[1:] | singleton[:-1]
    return np.asarray(breaks)


def _value_breaks(column: ScaledColumn, order: HostArray, in_group: bool) -> HostArray:
    """For each two neighbours, whether the order has told their values apart beyond doubt."""
    from scipy.ndimage import uniform_filter1d

    breaks, at = np.zeros(len(order) - 1, bool), np.flatnonzero(column.codes[order] >= 0)
    if len(at) < _STRATUM_ROWS[0]:
        return breaks
    codes = column.codes[order[at]]
    lengths = _run_lengths(changes := np.diff(codes) != 0)
    tied, gathered = lengths > 1, lengths == np.bincount(codes)[codes]
    found = changes & tied[1:] & tied[:-1] & (gathered[1:] | gathered[:-1])
    if column.ordered:
        # In a tail that is sorted to within three places, a gap is only the spacing of the rows.
        steps = np.abs(np.diff(ranks(codes)))
        sure = uniform_filter1d(steps * len(at), 7) < 3
        # One order cannot sort several columns so finely. Unrelated rows have a median of 0.29.
        if in_group and changes.any() and np.median(steps[changes]) < 0.06:
            sure |= steps < 0.2
        for signed in codes, -codes:  # a gap with every row on its proper side is no chance
            below, above = np.maximum.accumulate(signed), np.minimum.accumulate(signed[::-1])[::-1]
            clean = below[:-1] < above[1:]
            for end in slice(None), slice(None, None, -1):  # unless it parts only a row or two
                clean[end][:2] &= clean[end][2:7].any() or tied[end][2]
            sure |= clean
        # Rows may be left alone here, so only gaps that hold a thousandth of the variance count.
        found |= sure & (np.diff(column.values[order[at], 0]) ** 2 > len(order) / 1000)
    breaks[at[:-1][found]] = breaks[at[1:][found] - 1] = True
    return breaks


def _stratum_starts(breaks: HostArray, unexplained: float) -> HostArray:
    """Whether each place in the order starts a stratum."""
    from scipy.ndimage import binary_dilation

    # Strata are small where the prediction is good, and near the ends, where rows lie far apart.
    places = np.arange(len(breaks) + 1)
    sizes = np.clip(np.minimum(places, places[::-1]) * unexplained / 4, *_STRATUM_ROWS)
    regular = np.diff(np.floor(np.append(0, np.cumsum(1 / sizes))), prepend=0) > 0
    breaks = np.r_[True, breaks, True]
    return np.asarray(breaks | (regular & ~binary_dilation(breaks)))[:-1]
