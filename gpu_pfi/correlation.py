"""Groups of columns that carry the same information."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.arrays import HostArray, is_instance, to_host
from gpu_pfi.data import as_table
from gpu_pfi.data.base import Table

_FEWEST_ROWS = 2_000
_MOST_ROWS = 10_000
_SAMPLE_BYTES = 16_000_000
_BLOCK_CELLS = 1_000_000
_FEWEST_SHARED_ROWS = 20
_SCREENING_PAIRS = 128
_SCREENING_MARGIN = 0.4
_ROUNDING = 1e-4

_UNORDERED = {"string", "bytes", "mixed", "mixed-integer", "unknown-array", "complex"}

Links: TypeAlias = tuple[HostArray, HostArray, HostArray]
"""Pairs of columns, as two arrays of positions, and how strongly each pair is related."""


def correlated_groups(X: Any, threshold: float = 0.8) -> dict[str, list[Any]]:
    """Group the columns that carry the same information, for `features=`.

    A model can lean on either of two related columns, and shuffling only one makes rows that
    could never occur. Shuffling them together avoids both faults.

    Numbers and dates are compared by the size of Spearman's rank correlation. A category or text
    column is compared by the root of the share of the other column's variation that it explains,
    corrected for chance. Each pair is judged on the rows where both have a value. Groups come from
    complete-linkage clustering, so every pair in a group reaches the threshold. Large data is
    judged on a fixed sample of 2,000 to 10,000 rows.

    Parameters
    ----------
    X : array, sparse matrix or data frame of shape (n_rows, n_features)
        Anything that `permutation_importance` takes.
    threshold : float, above 0 and at most 1
        The weakest relation allowed within a group.

    Returns
    -------
    dict
        Lists of column names (or positions), with every column in exactly one, in the order of X.
        A key is the names of its columns joined by " + ".

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> height, age = np.random.default_rng(0).uniform(1, 2, size=(2, 200))
    >>> X = pd.DataFrame({"height": height, "age": age, "weight": 20 * height**2})
    >>> correlated_groups(X)
    {'height + weight': ['height', 'weight'], 'age': ['age']}
    """
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 < threshold <= 1:
        raise ValueError(f"threshold must be a number above 0 and at most 1, got {threshold!r}.")
    table = as_table(X)
    n_rows = min(max(_SAMPLE_BYTES // max(table.row_bytes, 1), _FEWEST_ROWS), _MOST_ROWS)
    lowest = max(float(threshold) - _ROUNDING, float(threshold) / 2)
    links = list(_links(Sample(table, n_rows), lowest))
    return _named(_clusters(links, len(table.names), lowest), table.names)


class Coded(NamedTuple):
    """A column of any type as whole numbers: equal values share a code, and missing is -1."""

    codes: HostArray

    ordered: bool
    """Whether codes rise with the values, as for numbers and dates."""


class Sample:
    """A fixed random sample of a table's rows, in random order, read a column at a time."""

    def __init__(self, table: Table, most_rows: int) -> None:
        import narwhals as nw

        n_rows = min(table.n_rows, most_rows)
        self.rows = np.random.default_rng(0).choice(table.n_rows, n_rows, replace=False)
        self.n_columns = len(table.names)
        self._whole = table
        self._part = table.take(self.rows).on_host()
        container = self._part.view(slice(None))
        self.sparse = _is_sparse(container)
        self._by_column = container.tocsc() if self.sparse else None
        frame = nw.from_native(container, eager_only=True, pass_through=True)
        dtypes = frame.schema.dtypes() if isinstance(frame, nw.DataFrame) else []
        self._categories = {
            position
            for position, dtype in enumerate(dtypes)
            if isinstance(dtype, nw.Categorical | nw.Enum)
        }

    def column(self, position: int) -> Coded:
        """The sampled rows of a column. Each step of a sequence counts as a row."""
        if self._by_column is None:
            return self._coded(self._part.column(position), position)
        matrix = self._by_column
        stored = slice(*matrix.indptr[position : position + 2])
        values = np.bincount(matrix.indices[stored], matrix.data[stored], len(self.rows))
        return self._coded(values, position)

    def whole_column(self, position: int) -> Coded:
        return self._coded(to_host(self._whole.column(position)), position)

    def _coded(self, values: HostArray, position: int) -> Coded:
        import pandas as pd

        values = values.ravel()
        ordered = position not in self._categories
        ordered = ordered and pd.api.types.infer_dtype(values) not in _UNORDERED
        try:
            codes, distinct = pd.factorize(values, sort=ordered)
        except TypeError as error:
            raise TypeError(
                f"Column {self._whole.names[position]!r} of X holds values that cannot be "
                f"compared ({error}). Turn them into numbers or text."
            ) from error
        # With one value, being missing is all that a column can tell.
        if len(distinct) == 1:
            codes = codes + 1
        return Coded(codes.astype(np.int32), ordered or len(distinct) <= 2)


def ranks(codes: HostArray) -> HostArray:
    """Average ranks, scaled to lie between 0 and 1; NaN where the value is missing."""
    counts = np.bincount(codes + 1)[1:]
    middles = (counts.cumsum() - counts / 2) / max(int(counts.sum()), 1)
    return np.append(middles, np.nan).astype(np.float32).take(codes)


def _is_sparse(container: object) -> bool:
    return is_instance(container, "scipy.sparse", "sparray", "spmatrix")


def _links(sample: Sample, lowest: float) -> Iterator[Links]:
    """Every pair of columns whose relation is at least `lowest`."""
    from scipy import sparse

    numbers: dict[int, Any] = {}
    categories: dict[int, HostArray] = {}
    for position in range(sample.n_columns):
        codes, ordered = sample.column(position)
        counts = np.bincount(codes + 1, minlength=2)[1:]
        # A value or two apart from the rest would agree with other columns by chance.
        if counts.sum() - counts.max() < (3 if len(codes) >= _FEWEST_SHARED_ROWS else 1):
            continue
        if not ordered:
            categories[position] = np.where(codes < 0, np.nan, codes).astype(np.float32)
            continue
        ranked = ranks(codes)
        # Zero stays zero in sparse data, and sums of squares lose little to cancellation.
        ranked -= np.sort(ranked)[counts.sum() // 2]
        numbers[position] = sparse.csr_array(ranked[None]) if sample.sparse else ranked

    number_positions = np.array(list(numbers), np.intp)
    number_rows = None
    if numbers:
        stack = sparse.vstack if sample.sparse else np.stack
        number_rows = stack(list(numbers.values()))
        for first, second, strength in _rank_correlations(number_rows, lowest):
            yield number_positions[first], number_positions[second], strength
    if categories:
        yield from _category_links(categories, number_positions, number_rows, lowest)


def _rank_correlations(ranked: Any, lowest: float) -> Iterator[Links]:
    """From ranks shaped (columns, rows), dense or sparse, a block of columns at a time."""
    from scipy import sparse

    n_columns, n_rows = ranked.shape
    values, missing = ranked.copy(), ranked.copy()
    if sparse.issparse(ranked):
        missing.data = np.isnan(ranked.data).astype(np.float32)
        missing.eliminate_zeros()
        values.data = np.nan_to_num(ranked.data)
    else:
        missing[:] = np.isnan(ranked)
        values[np.isnan(ranked)] = 0
    squares = values * values
    n_missing, sums, square_sums = (part.sum(axis=1) for part in (missing, values, squares))

    step = max(_BLOCK_CELLS // n_columns, 1)
    for start in range(0, n_columns, step):
        block, later = slice(start, start + step), slice(start, None)
        shared = n_rows - n_missing[block, None] - n_missing[later]
        sum_x, sum_y = sums[block, None], sums[later]
        square_x, square_y = square_sums[block, None], square_sums[later]
        if n_missing.any():
            shared = shared + _products(missing[block], missing[later])
            sum_x = sum_x - _products(values[block], missing[later])
            sum_y = sum_y - _products(missing[block], values[later])
            square_x = square_x - _products(squares[block], missing[later])
            square_y = square_y - _products(missing[block], squares[later])
        with np.errstate(divide="ignore", invalid="ignore"):
            spread_x, spread_y = square_x - sum_x**2 / shared, square_y - sum_y**2 / shared
            covariance = _products(values[block], values[later]) - sum_x * sum_y / shared
            strength = np.abs(covariance) / np.sqrt(spread_x * spread_y)
        first, second = np.nonzero(
            (strength >= lowest)
            & (shared >= min(_FEWEST_SHARED_ROWS, n_rows // 2 + 1))
            & (spread_x > 1e-5 * square_sums[block, None])
            & (spread_y > 1e-5 * square_sums[later])
        )
        yield first + start, second + start, strength[first, second]


def _products(first: Any, second: Any) -> Any:
    products = first @ second.T
    return products.toarray() if _is_sparse(products) else products


def _category_links(
    categories: dict[int, HostArray], number_positions: HostArray, number_rows: Any, lowest: float
) -> Iterator[Links]:
    """Compare pairs of rows that share a category with pairs taken at random.

    One minus the ratio of their differences estimates the correlation ratio (squared) for a
    number and Goodman and Kruskal's tau for a category, with no bias towards many categories.
    """
    positions = np.array(list(categories))
    coded = np.stack(list(categories.values()), axis=1)
    ranked = None if number_rows is None else np.ascontiguousarray(number_rows.T)
    rng = np.random.default_rng(0)
    identifiers = np.zeros(len(positions), bool)
    explained = np.zeros((len(positions), len(positions)), np.float32)
    for index, codes in enumerate(categories.values()):
        order = np.argsort(codes, kind="stable")
        starts = rng.permutation(np.flatnonzero(np.diff(codes[order]) == 0))
        n_present = np.count_nonzero(codes == codes)
        identifiers[index] = len(starts) < n_present / 3
        if len(starts) < min(_FEWEST_SHARED_ROWS, len(codes) / 3):
            continue
        # The same rows in all three, so that a rare value counts alike on both sides.
        pairs = order[np.stack([starts, starts + 1, np.roll(starts, 1) + 1])]
        explained[index] = _explained(coded, pairs, _differ, lowest)
        if ranked is not None and not identifiers[index]:
            strength = _explained(ranked, pairs, np.square, lowest)
            found = np.flatnonzero(strength >= lowest)
            yield np.full(len(found), positions[index]), number_positions[found], strength[found]

    # A column of mostly lone values fixes every other in repeated rows: it must be fixed in turn.
    strength = np.where(
        identifiers[:, None] | identifiers,
        np.minimum(explained, explained.T),
        np.maximum(explained, explained.T),
    )
    first, second = np.nonzero(strength >= lowest)
    yield positions[first], positions[second], strength[first, second]


def _differ(differences: HostArray) -> Any:
    return np.minimum(np.abs(differences), 1)


def _explained(
    values: HostArray, pairs: HostArray, distance: Callable[[HostArray], Any], lowest: float
) -> HostArray:
    """For each column, the root of the share explained; 0 where a first look shows it small."""

    def unexplained(own: HostArray, alike: HostArray, unlike: HostArray) -> tuple[Any, Any]:
        near, far = distance(own - alike), distance(own - unlike)
        n_near, n_far = (near == near).sum(axis=0), (far == far).sum(axis=0)
        near_sum, far_sum = np.fmax(near, 0).sum(axis=0), np.fmax(far, 0).sum(axis=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return (near_sum / n_near) / (far_sum / n_far), n_near

    rough, n_pairs = unexplained(*values[pairs[:, :_SCREENING_PAIRS]])
    weak = (rough > 1 - lowest**2 + _SCREENING_MARGIN) & (n_pairs >= _SCREENING_PAIRS / 2)
    candidates = np.flatnonzero(~weak)
    share, n_pairs = unexplained(*values.take(candidates, axis=1)[pairs])
    enough = n_pairs >= min(_FEWEST_SHARED_ROWS, len(values) / 3)
    strength = np.zeros(values.shape[1])
    strength[candidates] = np.sqrt(np.fmax(1 - share, 0)) * enough
    return strength


def _clusters(links: list[Links], n_columns: int, lowest: float) -> list[list[int]]:
    """Complete linkage. It never joins across a weak pair, so linked sets are clustered apart."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial.distance import squareform

    if not links:
        return [[position] for position in range(n_columns)]
    first, second, strength = (np.concatenate(part) for part in zip(*links, strict=True))
    graph = csr_array((strength.astype(float), (first, second)), shape=(n_columns, n_columns))
    graph = graph.maximum(graph.T)
    clusters = []
    for members in _by_label(np.arange(n_columns), connected_components(graph)[1]):
        if len(members) <= 2:
            clusters.append(members)
            continue
        distances = 1 - squareform(graph[members][:, members].toarray(), checks=False)
        tree = linkage(distances.clip(0), "complete")
        clusters += _by_label(np.array(members), fcluster(tree, 1 - lowest, "distance"))
    return sorted(clusters)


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
