"""Discounted gains of queries whose scores the caller has sorted, ties included."""

from typing import NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, wide
from gpu_pfi_kernels.ranking import skip

CHUNK = 4096
"""The rows that a team takes at a time, so that one variant can occupy many teams."""


class Relevant(NamedTuple):
    """The rows that have a gain."""

    rows: Array
    queries: Array
    """int64: each one's position among the scores, and that of its query among the sorted."""

    gains: Array


@kernel(lanes=128)
def sum_gains(
    team: Team, scores: Array, ranked: Array, relevant: Relevant, discounts: Array, partial: Array
) -> None:
    """Write the sums of the gains times their discounts to `partial[variant, chunk, lane]`.

    `ranked[variant, query]` is a query's scores in ascending order, after any padding.
    `discounts[k]` is the sum of the first k places' discounts, and later places have none. Tied
    rows get the mean discount of the places that they share.
    """
    n_variants, _, width = ranked.shape
    n_chunks, cutoff = partial.shape[1], len(discounts) - 1
    last_place = np.uint64(max(width - cutoff, 0))
    for item in range(team.number, n_variants * n_chunks, team.size):
        variant, chunk = np.uint64(item // n_chunks), item % n_chunks
        total, end = 0.0, min((chunk + 1) * CHUNK, len(relevant.rows))
        for number in range(chunk * CHUNK + team.lane, end, team.lanes):
            at = np.uint64(number)
            score = scores[variant, np.uint64(relevant.rows[at])]
            rivals = ranked[variant, np.uint64(relevant.queries[at])]
            if score < rivals[last_place]:
                continue
            start = wide(last_place) if score > rivals[last_place] else wide(0)
            below = skip(rivals, start, score, False)
            through = skip(rivals, below, score, True)
            shared = discounts[min(width - below, cutoff)] - discounts[min(width - through, cutoff)]
            total += relevant.gains[at] * shared / max(through - below, 1)
        partial[variant, chunk, team.lane] = total
