"""Groups of columns that carry the same information."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations_with_replacement
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray, is_sparse
from gpu_pfi.data import as_table
from gpu_pfi.shuffles.columns import Sample, ranks

_SAMPLE_BYTES = 16_000_000
_SAMPLE_ROWS = 2_000, 10_000  # 2,000 rows give a correlation a standard error of about 0.02.
_BLOCK_COLUMNS = 1_000  # BLAS reaches its speed here, and the pairs of two blocks take 4 MB.
_MOST_LINKED = 15_000  # SciPy's linkage takes 17 bytes for each pair, which makes 1.8 GiB.
_FEWEST_SHARED_ROWS = 20  # On fewer rows, unrelated columns too often agree by chance.
_SCREENING_PAIRS = 128  # A first look at so many pairs of rows rules out most columns.
_SCREENING_MARGIN = 0.4  # The first look is noisy, so it must miss the threshold by this much.
_ROUNDING = 1e-4  # In float32, an exact copy's correlation may fall this far short of 1.

Pairs: TypeAlias = tuple[HostArray, HostArray, HostArray]
"""Pairs of columns, as two arrays of positions, and how strongly each pair is related."""


def correlated_groups(X: Any, threshold: float = 0.8) -> dict[str, list[Any]]:
    """Group the columns that carry the same information, for `features=`.

    A model may split its reliance between two related columns, and shuffling only one makes rows
    that could never occur. Shuffling them together avoids both faults.

    The strength of a pair runs from 0 to 1. For numbers and dates it is the absolute value of
    Spearman's rank correlation. For a category or text column it is the square root of the share
    of the other column's variation that it explains, corrected for chance. Categories that are
    coded as plain numbers count as numbers. Each pair is judged on the rows where both have a
    value. Groups come from complete-linkage clustering, so every pair in a group reaches the
    threshold. Large data is judged on a fixed sample of 2,000 to 10,000 rows, so the same X always
    gives the same groups.

    Parameters
    ----------
    X : array, sparse matrix or data frame of shape (n_rows, n_features)
        The features, in any container that `permutation_importance` takes. Leave out the target.
    threshold : float, default 0.8
        The weakest strength allowed within a group, above 0 and at most 1. A lower threshold gives
        larger groups.

    Returns
    -------
    dict
        Lists of column names (or positions), with every column in exactly one, in the order of X.
        A key is the names of its columns joined by " + ". A column that is related to no other is a
        group by itself.

    Raises
    ------
    ValueError
        If `threshold` is out of range, or if chains of related pairs link more than 15,000 columns
        into one set.
    TypeError
        If a column holds values that cannot be compared, such as lists.

    Examples
    --------
    >>> import gpu_pfi, numpy as np, pandas as pd
    >>> height, age = np.random.default_rng(0).uniform(1, 2, size=(2, 200))
    >>> X = pd.DataFrame({"height": height, "age": age, "weight": 20 * height**2})
    >>> groups = gpu_pfi.correlated_groups(X)
    >>> groups
    {'height + weight': ['height', 'weight'], 'age': ['age']}

    Each group is then shuffled as one feature:

    >>> from sklearn.linear_model import LinearRegression
    >>> y = X["weight"] + X["age"]
    >>> model = LinearRegression().fit(X, y)
    >>> result = gpu_pfi.permutation_importance(model, X, y, features=groups)
    >>> list(result.features)
    ['height + weight', 'age']
    """
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 < threshold <= 1:
        raise ValueError(f"threshold must be a number above 0 and at most 1, got {threshold!r}.")
    table = as_table(X)
    if table.parts and len(table.row_shape) > 1:
        raise ValueError(
            "correlated_groups cannot compare the columns of a part of X that has more than two "
            "dimensions with those of other parts. Pass that part alone, and the others together."
        )
    lowest = max(float(threshold) - _ROUNDING, float(threshold) / 2)
    sample = Sample(table, _SAMPLE_BYTES, _SAMPLE_ROWS)
    # Complete linkage never joins across a weak pair, so each linked set is clustered by itself.
    linked = _linked_sets(sample, lowest)
    clusters = [cluster for members in linked for cluster in _clusters(sample, members, lowest)]
    return _named(sorted(clusters), table.names)


def _related_pairs(sample: Sample, positions: Sequence[int], threshold: float) -> Iterator[Pairs]:
    """Yield batches of the pairs of these columns whose strength is at least `threshold`.

    Columns are given as indices into `positions`. Ranks are compared in blocks of columns, so that
    no matrix of all pairs is ever held.
    """
    from scipy import sparse

    numbers: list[int] = []
    blocks: list[Any] = []
    waiting: list[Any] = []
    categories: dict[int, HostArray] = {}
    stack = sparse.vstack if sample.sparse else np.stack
    for place, position in enumerate(positions):
        codes, ordered, _ = sample.column(position)
        counts = np.bincount(codes + 1, minlength=2)[1:]
        # Skip nearly constant columns: one or two odd rows would match other columns by chance.
        if counts.sum() - counts.max() < (3 if len(codes) >= _FEWEST_SHARED_ROWS else 1):
            continue
        if not ordered:
            categories[place] = np.where(codes < 0, np.nan, codes).astype(np.float32)
            continue
        ranked = ranks(codes)
        # Centring on the median keeps sparse data sparse, and sums of squares accurate.
        ranked -= np.sort(ranked)[counts.sum() // 2]
        numbers.append(place)
        waiting.append(sparse.csr_array(ranked[None]) if sample.sparse else ranked)
        if len(waiting) == _BLOCK_COLUMNS:
            blocks, waiting = [*blocks, stack(waiting)], []
    if waiting:
        blocks, waiting = [*blocks, stack(waiting)], []

    places = np.array(numbers, np.intp)
    if categories:
        yield from _category_pairs(categories, positions, places, blocks, threshold)
    blocks = [_RankBlock(block) for block in blocks]
    # The first block meets all others first, so that a large related set shows early.
    for earlier, later in combinations_with_replacement(range(len(blocks)), 2):
        first, second, strength = _rank_correlations(blocks[earlier], blocks[later], threshold)
        first, second = first + earlier * _BLOCK_COLUMNS, second + later * _BLOCK_COLUMNS
        yield places[first], places[second], strength


class _RankBlock:
    """Ranks shaped (columns, rows), dense or sparse. Missing ones are set to zero in place."""

    def __init__(self, ranked: Any) -> None:
        self.values, self.missing = ranked, ranked.astype(bool)
        stored, missing = (
            (ranked.data, self.missing.data) if is_sparse(ranked) else (ranked, self.missing)
        )
        stored[np.isnan(stored, out=missing)] = 0
        self.n_missing = self.missing.sum(axis=1).astype(np.float32)
        self.sums, self.square_sums = ranked.sum(axis=1), (ranked * ranked).sum(axis=1)


def _rank_correlations(x: _RankBlock, y: _RankBlock, threshold: float) -> Pairs:
    """The pairs of two blocks' columns whose absolute correlation is at least `threshold`.

    Each pair counts only the rows where both have a value. So the sums over all rows are reduced by
    those over the rows where the other column is missing.
    """
    n_rows = shared = x.values.shape[1]
    sum_x, sum_y = x.sums[:, None], y.sums
    square_x, square_y = x.square_sums[:, None], y.square_sums
    if x.n_missing.any() or y.n_missing.any():
        missing_x, missing_y = x.missing.astype(np.float32), y.missing.astype(np.float32)
        shared = n_rows - x.n_missing[:, None] - y.n_missing + _products(missing_x, missing_y)
        sum_x = sum_x - _products(x.values, missing_y)
        sum_y = sum_y - _products(missing_x, y.values)
        square_x = square_x - _products(x.values * x.values, missing_y)
        square_y = square_y - _products(missing_x, y.values * y.values)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread_x, spread_y = square_x - sum_x**2 / shared, square_y - sum_y**2 / shared
        strength = np.abs(_products(x.values, y.values) - sum_x / shared * sum_y)
        strength /= np.sqrt(spread_x * spread_y)
    linked = strength >= threshold
    if linked.any():
        linked &= shared >= min(_FEWEST_SHARED_ROWS, n_rows // 2 + 1)
        # A column that is constant on the shared rows has only rounding errors for a spread.
        linked &= (spread_x > 1e-5 * x.square_sums[:, None]) & (spread_y > 1e-5 * y.square_sums)
    first, second = np.divmod(np.flatnonzero(linked), linked.shape[1])
    return first, second, strength[first, second]


def _products(first: Any, second: Any) -> Any:
    products = first @ second.T
    return products.toarray() if is_sparse(products) else products


def _category_pairs(
    categories: dict[int, HostArray],
    positions: Sequence[int],
    number_places: HostArray,
    blocks: list[HostArray],
    threshold: float,
) -> Iterator[Pairs]:
    """Compare pairs of rows that share a category with pairs taken at random.

    One minus the ratio of their differences estimates the correlation ratio (squared) for a
    number and Goodman and Kruskal's tau for a category, with no bias towards many categories.
    """
    places = np.array(list(categories))
    coded = np.stack(list(categories.values()), axis=1)
    ranked = np.ascontiguousarray(np.vstack(blocks).T) if blocks else None
    identifiers = np.zeros(len(places), bool)
    explained = np.zeros((len(places), len(places)), np.float32)
    for index, (place, codes) in enumerate(categories.items()):
        order = np.argsort(codes, kind="stable")
        # A seed for each column gives a pair the same strength among any other columns.
        rng = np.random.default_rng(positions[place])
        starts = rng.permutation(np.flatnonzero(np.diff(codes[order]) == 0))
        n_present = np.count_nonzero(codes == codes)
        identifiers[index] = len(starts) < n_present / 3
        if len(starts) < min(_FEWEST_SHARED_ROWS, len(codes) / 3):
            continue
        # Each row is paired with one of its category and with a random one. The same rows serve
        # as both partners, so that a rare value counts alike on both sides.
        pairs = order[np.stack([starts, starts + 1, np.roll(starts, 1) + 1])]
        explained[index] = _root_explained(coded, pairs, _mismatch, threshold)
        if ranked is not None and not identifiers[index]:
            strength = _root_explained(ranked, pairs, np.square, threshold)
            found = np.flatnonzero(strength >= threshold)
            yield np.full(len(found), place), number_places[found], strength[found]

    # Where rows repeat, a column of mostly unique values, such as an ID, explains every other.
    # So it counts as related only if it is explained in turn.
    for index, place in enumerate(places):
        both = explained[index], explained[:, index]
        strength = np.where(identifiers[index] | identifiers, np.minimum(*both), np.maximum(*both))
        found = np.flatnonzero(strength >= threshold)
        yield np.full(len(found), place), places[found], strength[found]


def _mismatch(differences: HostArray) -> Any:
    return np.minimum(np.abs(differences), 1)


def _root_explained(
    values: HostArray, pairs: HostArray, distance: Callable[[HostArray], Any], threshold: float
) -> HostArray:
    """For each column of `values`, the square root of the share that a category explains.

    `pairs` has shape (3, pairs): a row, a row of the same category, and a random row. Columns that
    the first few pairs show to be weak get 0.
    """

    def unexplained(own: HostArray, alike: HostArray, unlike: HostArray) -> tuple[Any, Any]:
        near, far = distance(own - alike), distance(own - unlike)
        n_near, n_far = (near == near).sum(axis=0), (far == far).sum(axis=0)
        near_sum, far_sum = np.fmax(near, 0).sum(axis=0), np.fmax(far, 0).sum(axis=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return (near_sum / n_near) / (far_sum / n_far), n_near

    rough, n_pairs = unexplained(*values[pairs[:, :_SCREENING_PAIRS]])
    weak = (rough > 1 - threshold**2 + _SCREENING_MARGIN) & (n_pairs >= _SCREENING_PAIRS / 2)
    candidates = np.flatnonzero(~weak)
    share, n_pairs = unexplained(*values.take(candidates, axis=1)[pairs])
    enough = n_pairs >= min(_FEWEST_SHARED_ROWS, len(values) / 3)
    strength = np.zeros(values.shape[1])
    strength[candidates] = np.sqrt(np.fmax(1 - share, 0)) * enough
    return strength


def _linked_sets(sample: Sample, threshold: float) -> list[list[int]]:
    """The sets of columns that chains of related pairs connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_columns = sample.n_columns
    labels = np.arange(n_columns)
    for first, second, _ in _related_pairs(sample, range(n_columns), threshold):
        new = labels[first] != labels[second]
        if not new.any():
            continue
        pairs = labels[first[new]], labels[second[new]]
        graph = coo_array((np.ones(new.sum(), bool), pairs), shape=(n_columns, n_columns))
        labels = connected_components(graph, directed=False)[1][labels]
        if np.bincount(labels).max() > _MOST_LINKED:
            raise ValueError(
                f"X has more than {_MOST_LINKED:,} columns that chains of related pairs link into "
                "one set, and clustering needs memory for every pair of them. Raise threshold, or "
                f"call correlated_groups on at most {_MOST_LINKED:,} columns at a time."
            )
    return _by_label(np.arange(n_columns), labels)


def _clusters(sample: Sample, members: list[int], threshold: float) -> list[list[int]]:
    """Split a linked set by complete linkage. Its pairs are measured again, to save memory."""
    from scipy.cluster.hierarchy import fcluster, linkage

    size = len(members)
    if size <= 2:
        return [members]
    distances = np.ones(size * (size - 1) // 2)
    for first, second, strength in _related_pairs(sample, members, threshold):
        low, high = np.minimum(first, second), np.maximum(first, second)
        condensed = low * (2 * size - low - 3) // 2 + high - 1
        distances[condensed[low < high]] = 1 - strength[low < high].clip(max=1)
    if distances.max() <= 1 - threshold:
        return [members]
    tree = linkage(distances, "complete")
    return _by_label(np.array(members), fcluster(tree, 1 - threshold, "distance"))


def _by_label(positions: HostArray, labels: HostArray) -> list[list[int]]:
    found: dict[int, list[int]] = {}
    for position, label in zip(positions.tolist(), labels.tolist(), strict=True):
        found.setdefault(label, []).append(position)
    return list(found.values())


def _named(clusters: list[list[int]], names: Sequence[Hashable]) -> dict[str, list[Any]]:
    lone_names = {str(names[cluster[0]]) for cluster in clusters if len(cluster) == 1}
    groups: dict[str, list[Any]] = {}
    for cluster in clusters:
        members = [names[position] for position in cluster]
        key = " + ".join(map(str, members))
        # A column can itself be called "a + b".
        while key in groups or (len(members) > 1 and key in lone_names):
            key = f"({key})"
        groups[key] = members
    return groups
