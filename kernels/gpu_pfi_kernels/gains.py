"""Discounted gains of queries whose scores the caller has sorted, ties included."""

from typing import NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, wide
from gpu_pfi_kernels.ranking import skip


class Relevant(NamedTuple):
    """The rows that have a gain, query after query."""

    starts: Array
    """int64 (queries + 1,): where each query's begin."""

    rows: Array
    """int64: their positions among the scores."""

    gains: Array


@kernel(lanes=128)
def sum_gains(
    team: Team, scores: Array, ranked: Array, relevant: Relevant, discounts: Array, sums: Array
) -> None:
    """Write the sums of the gains times their discounts to `sums[variant, query]`.

    `ranked[variant, query]` is a query's scores in ascending order, after any padding.
    `discounts[k]` is the sum of the first k places' discounts, and later places have none. Tied
    rows get the mean discount of the places that they share.
    """
    n_variants, n_queries, width = ranked.shape
    cutoff = len(discounts) - 1
    last_place = np.uint64(max(width - cutoff, 0))
    for item in range(first_thread(team), n_variants * n_queries, all_threads(team)):
        variant, query = item // n_queries, item % n_queries
        own, rivals, total = scores[variant], ranked[variant, query], 0.0
        for number in range(relevant.starts[query], relevant.starts[query + 1]):
            at = np.uint64(number)
            score = own[np.uint64(relevant.rows[at])]
            if score < rivals[last_place]:
                continue
            start = wide(last_place) if score > rivals[last_place] else wide(0)
            below = skip(rivals, start, score, False)
            through = skip(rivals, below, score, True)
            shared = discounts[min(width - below, cutoff)] - discounts[min(width - through, cutoff)]
            total += relevant.gains[at] * shared / max(through - below, 1)
        sums[variant, query] = total
