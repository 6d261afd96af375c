"""Areas under ROC and precision-recall curves, ties included.

The caller sorts the scores of each class. Both areas are then sums over the positives of a term
that depends on how many negatives score lower, which a merge of the two sorted lists finds. Each
lane writes its own partial sum, so the total is the same on every run.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable

CHUNK = 16384
"""The positives that a team takes at a time, so that one variant can occupy many teams."""


class Sorted(NamedTuple):
    scores: Array
    """(variants, rows of one class), ascending."""

    running: Array
    """float64 (variants, rows + 1): the weight of the first 0, 1, ... rows. Empty means ones."""


@portable
def skip(scores: Array, start: Any, score: Any, ties_too: bool) -> Any:
    """The first position from `start` on that is not below (or tied with) `score`.

    Steps double and then halve, so a short way costs little and a long one its logarithm.
    """
    position, step, growing = start, 1, True
    while step:
        probe = position + step - 1
        passed = False
        if probe < len(scores):
            other = scores[np.uint64(probe)]
            passed = other <= score if ties_too else other < score
        position += step if passed else 0
        growing = growing and passed
        step = step << 1 if growing else step >> 1
    return position


@portable
def _weight_before(rows: Sorted, variant: Any, position: Any) -> Any:
    if rows.running.shape[1]:
        return rows.running[np.uint64(variant), np.uint64(position)]
    return np.float64(position)


@portable
def _weight_below(rows: Sorted, variant: Any, start: Any, score: Any) -> tuple[Any, Any]:
    """The count of rows below `score`, and their weight plus half that of the tied ones."""
    scores = rows.scores[np.uint64(variant)]
    below = skip(scores, start, score, False)
    through = skip(scores, below, score, True)
    weight = _weight_before(rows, variant, below) + _weight_before(rows, variant, through)
    return below, 0.5 * weight


@kernel(lanes=64)
def sum_areas(team: Team, positives: Sorted, negatives: Sorted, roc: bool, partial: Array) -> None:
    """Write the unscaled areas, in parts, to `partial[variant, chunk, lane]`.

    Each positive adds its weight times that of the negatives below it if `roc`, and else its weight
    times the precision at its score.
    """
    n_variants, n_positives = positives.scores.shape
    n_chunks = partial.shape[1]
    for item in range(team.number, n_variants * n_chunks, team.size):
        variant, chunk = item // n_chunks, item % n_chunks
        scores = positives.scores[variant]
        all_positive = _weight_before(positives, variant, n_positives)
        all_negative = _weight_before(negatives, variant, negatives.scores.shape[1])
        total, below, first_tied = 0.0, 0, 0
        end = min((chunk + 1) * CHUNK, n_positives)
        for row in range(chunk * CHUNK + team.lane, end, team.lanes):
            score = scores[np.uint64(row)]
            weight = _weight_before(positives, variant, row + 1)
            weight -= _weight_before(positives, variant, row)
            below, beaten = _weight_below(negatives, variant, below, score)
            if roc:
                total += weight * beaten
            elif weight > 0:
                first_tied = skip(scores, first_tied, score, False)
                hits = all_positive - _weight_before(positives, variant, first_tied)
                misses = all_negative - _weight_before(negatives, variant, below)
                total += weight * hits / (hits + misses)
        partial[variant, chunk, team.lane] = total


@kernel()
def place_rows(
    team: Team, scores: Array, positive: Array, positives: Sorted, negatives: Sorted, lost: Array
) -> None:
    """Write to `lost[variant, 0, row]` the share of the other class on the wrong side of the row.

    This is one minus DeLong's placement value, from which an AUC gets its interval.
    """
    n_variants, n_rows = scores.shape
    for variant in range(team.number, n_variants, team.size):
        for row in range(team.lane, n_rows, team.lanes):
            others = negatives if positive[row] else positives
            _, beaten = _weight_below(others, variant, 0, scores[variant, row])
            share = beaten / _weight_before(others, variant, others.scores.shape[1])
            lost[variant, 0, row] = 1.0 - share if positive[row] else share
