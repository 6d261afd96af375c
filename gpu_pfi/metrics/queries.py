"""NDCG: how well each query's rows are ranked. The queries are the `clusters`."""

from typing import NamedTuple, final

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets, Unscorable
from gpu_pfi.metrics.base import Definition, Distances, RowLosses, Unsuited, WholeScorer
from gpu_pfi.models import Output
from gpu_pfi_kernels.gains import Relevant, sum_gains


class _Bucket(NamedTuple):
    """Queries of about one length, which are sorted as the rows of one array."""

    queries: Array

    rows: Array
    """(queries, longest length). The number of rows stands for padding."""

    relevant: Relevant


@final
class Ndcg(WholeScorer, RowLosses):
    """The mean of scikit-learn's `ndcg_score` over the queries, each with its rows' mean weight.

    So a row's gain is its y, and a query with no gain at all scores 0. A query's loss is 1 - NDCG,
    which its rows share equally.
    """

    # The scores, then twice as many with their padding, and a sort's copy of those.
    bytes_per_prediction = 48
    has_alternatives = False
    largest_loss = 1.0

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        queries, sizes = self._queries()
        gains, put = self._gains(), self.device.put
        weights = np.ones(len(sizes))
        if len(targets.weights):
            weights = np.bincount(queries, to_host(targets.weights)) / sizes
        self._query_of_row = put(queries)
        self.centre = put((targets.total_weight / weights.sum() / sizes)[queries])
        places = np.arange(min(definition.setting or len(gains), sizes.max()))
        discounts = 1 / np.log2(places + 2)
        self._discounts = put(np.append(0, discounts.cumsum()))

        # From here on, each query's rows are together and in their ideal order.
        order = np.lexsort((-gains, queries))
        gains, queries = gains[order], queries[order]
        place = np.arange(len(order)) - (sizes.cumsum() - sizes)[queries]
        ideal = np.bincount(queries, gains * np.append(discounts, 0)[place.clip(0, len(places))])
        weights /= weights.sum()
        counted = (ideal > 0) & (weights > 0)
        if not counted.any():
            raise Unscorable(
                f"metric {definition.name!r} needs a relevant row, and y has none among the rows "
                "that have weight. Pass more rows."
            )
        gains /= np.where(counted, ideal, np.inf)[queries]

        self._buckets: list[_Bucket] = []
        doublings = np.where(counted, np.ceil(np.log2(sizes)), -1)
        for doubling in np.unique(doublings[counted]):
            chosen = doublings == doubling
            own = chosen[queries]
            number, has_gain = (chosen.cumsum() - 1)[queries[own]], gains[own] > 0
            rows = np.full((chosen.sum(), sizes[chosen].max()), len(order))
            rows[number, place[own]] = order[own]
            starts = np.searchsorted(number[has_gain], np.arange(len(rows) + 1))
            relevant = Relevant(put(starts), put(order[own][has_gain]), put(gains[own][has_gain]))
            self._buckets.append(_Bucket(put(np.flatnonzero(chosen)), put(rows), relevant))
        self._weights = put(weights)
        self.resident_bytes = 112 * targets.n_rows  # Finding the buckets takes more than they do.

    def _queries(self) -> tuple[HostArray, HostArray]:
        """Each row's query, numbered from 0, and each query's length."""
        name, row_data = self.definition.name, self.targets.row_data
        if row_data.n_stand_ins:
            raise Unsuited(
                f"metric {name!r} needs each query's rows in one place, so a cluster does not "
                "serve it. Use gpu_pfi.permutation_importance on queries that fit on one machine."
            )
        if row_data.clusters is None:
            raise Unsuited(
                f"metric {name!r} ranks the rows of each query. Pass clusters= with the query of "
                "each row."
            )
        _, queries, sizes = np.unique(row_data.clusters, return_inverse=True, return_counts=True)
        if sizes.max() == 1:
            raise Unscorable(
                f"clusters has another label in every row, so metric {name!r} has nothing to rank. "
                "Pass the query of each row."
            )
        return queries, sizes

    def _gains(self) -> HostArray:
        targets, name = self.targets, self.definition.name
        if targets.n_targets > 1 or len(targets.classes) > 2:
            raise Unsuited(
                f"metric {name!r} takes one relevance and one score for each row, so y must be one "
                "column, and model must predict a value or one of two classes."
            )
        truth = to_host(targets.truth[0])
        if truth.min() < 0:
            raise Unsuited(
                f"y holds {truth.min():g}, but metric {name!r} needs relevances of 0 or more. Give "
                "irrelevant rows 0."
            )
        return np.asarray(truth == self.positive if targets.classes else truth, np.float64)

    def scores(self, predictions: Array) -> Array:
        return (self._of_each_query(predictions) * self._weights).sum(axis=1)

    def check_rows(self, option: str) -> None:
        name, within = self.definition.name, self.targets.row_data.within
        if option in ("tolerance", "time_limit"):
            raise Unsuited(
                f"{option} scores samples of the rows, which would split the queries that metric "
                f"{name!r} ranks. Leave it out."
            )
        if option == "confidence" and not _keeps_to(within, to_host(self._query_of_row)):
            # A query's change cannot be divided among the many queries that gave it values.
            raise Unsuited(
                f"confidence serves metric {name!r} where rows are shuffled only within their own "
                "query. Pass within= the same labels as clusters, or else confidence=None."
            )

    def distances(self, predictions: Array, rows: slice) -> Distances:
        xp = self.device.xp
        lost = xp.take(1 - self._of_each_query(predictions), self._query_of_row, axis=1)
        lost *= self.centre
        return Distances(lost[:, None], xp.zeros((1, lost.shape[1])), squared=False)

    def _of_each_query(self, predictions: Array) -> Array:
        """float64 (variants, queries)."""
        device, (n_variants, _, n_rows) = self.device, predictions.shape
        scores = device.xp.empty((n_variants, n_rows + 1), predictions.dtype)
        scores[:, :n_rows], scores[:, n_rows] = self.one_score(predictions), -np.inf
        found = device.xp.zeros((n_variants, len(self._weights)))
        for queries, rows, relevant in self._buckets:
            padded = device.put(device.xp.take(scores, rows, axis=1)).reshape(-1, rows.shape[1])
            ranked = device.put(device.sort_rows(padded)).reshape(n_variants, *rows.shape)
            sums = device.xp.empty((n_variants, len(queries)))
            device.run_threads(
                sum_gains, sums.size, scores, ranked, relevant, self._discounts, sums
            )
            found[:, queries] = sums
        return found


def _keeps_to(strata: HostArray | None, queries: HostArray) -> bool:
    """Whether the rows of each stratum are all of one query."""
    if strata is None:
        return False
    of_stratum = np.zeros(strata.max() + 1, queries.dtype)
    of_stratum[strata] = queries
    return bool((of_stratum[strata] == queries).all())
