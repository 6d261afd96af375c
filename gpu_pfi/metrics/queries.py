"""NDCG: how well each query's rows are ranked. The queries are the `clusters`."""

import math
from typing import NamedTuple, final

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets, Unscorable
from gpu_pfi.metrics.base import Definition, Unsuited, WholeScorer
from gpu_pfi.models import Output
from gpu_pfi_kernels.gains import CHUNK, Relevant, sum_gains


class _Bucket(NamedTuple):
    """Queries of about one length, which are sorted as the rows of one array."""

    rows: Array
    """(queries, longest length). The number of rows stands for padding."""

    relevant: Relevant


@final
class Ndcg(WholeScorer):
    """The mean of scikit-learn's `ndcg_score` over the queries, each with its rows' mean weight.

    So a row's gain is its y, and a query with no gain at all scores 0.
    """

    # The scores, then twice as many with their padding, and a sort's copy of those.
    bytes_per_prediction = 48
    has_alternatives = False

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        queries, sizes = self._queries()
        gains = self._gains()
        places = np.arange(min(definition.setting or len(gains), sizes.max()))
        discounts = 1 / np.log2(places + 2)
        self._discounts = self.device.put(np.append(0, discounts.cumsum()))

        # From here on, each query's rows are together and in their ideal order.
        order = np.lexsort((-gains, queries))
        gains, queries = gains[order], queries[order]
        place = np.arange(len(order)) - (sizes.cumsum() - sizes)[queries]
        ideal = np.bincount(queries, gains * np.append(discounts, 0)[place.clip(0, len(places))])
        weights = np.ones(len(sizes))
        if len(targets.weights):
            weights = np.bincount(queries, to_host(targets.weights)[order]) / sizes
        counted = (ideal > 0) & (weights > 0)
        if not counted.any():
            raise Unscorable(
                f"metric {definition.name!r} needs a relevant row, and y has none among the rows "
                "that have weight. Pass more rows."
            )
        gains *= (weights / weights.sum() / np.where(counted, ideal, np.inf))[queries]

        self._buckets: list[_Bucket] = []
        doublings = np.where(counted, np.ceil(np.log2(sizes)), -1)
        for doubling in np.unique(doublings[counted]):
            chosen = doublings == doubling
            own = chosen[queries]
            number = (chosen.cumsum() - 1)[queries[own]]
            rows = np.full((chosen.sum(), sizes[chosen].max()), len(order))
            rows[number, place[own]] = order[own]
            relevant = (each[gains[own] > 0] for each in (order[own], number, gains[own]))
            put = self.device.put
            self._buckets.append(_Bucket(put(rows), Relevant(*map(put, relevant))))
        self.resident_bytes = 96 * targets.n_rows  # Finding the buckets takes more than they do.
        self.bytes_per_variant = 8 * self.device.lanes(sum_gains)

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
        device, (n_variants, _, n_rows) = self.device, predictions.shape
        scores = device.xp.empty((n_variants, n_rows + 1), predictions.dtype)
        scores[:, :n_rows], scores[:, n_rows] = self.one_score(predictions), -np.inf
        total = device.xp.zeros(n_variants)
        for rows, relevant in self._buckets:
            padded = device.put(device.xp.take(scores, rows, axis=1)).reshape(-1, rows.shape[1])
            ranked = device.put(device.sort_rows(padded)).reshape(n_variants, *rows.shape)
            n_chunks = math.ceil(len(relevant.rows) / CHUNK)
            partial = device.xp.empty((n_variants, n_chunks, device.lanes(sum_gains)))
            arguments = scores, ranked, relevant, self._discounts, partial
            device.run(sum_gains, n_variants * n_chunks, *arguments)
            total += partial.reshape(n_variants, -1).sum(axis=1)
        return total
