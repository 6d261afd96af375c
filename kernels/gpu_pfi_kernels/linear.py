"""A linear model's margins and squared errors for shuffled rows, with no shuffled matrix built.

Shuffling a column moves a row's margin by `weight * (donor's value - own value)`. `shift_margins`
writes those margins, for any metric to score. It must gather the donors' values one at a time.
`sum_linear_errors` serves only squared errors and stores no margin, so its lanes can run along a
donor's row, which is contiguous.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable

ROWS = 64
"""The rows that a team of `shift_margins` takes at a time, one for each lane on CUDA."""

FUSED_ROWS = 8
"""The same for `sum_linear_errors`, which reads each row twice and wants it still in the cache."""


class Terms(NamedTuple):
    weights: Array
    """float64 (outputs, columns)."""

    base: Array
    """float64 (outputs,)."""

    columns: Array
    """int32: the features' columns, one feature after another."""

    variants: Array
    """int32 (variants, 4): the row of the result, the start and end in `columns`, and the source.
    They are sorted by source, so that a donor is fetched once for all its columns."""

    rounder: float
    """Adding and subtracting this rounds a product to a grid on which sums are exact, so that
    rows with equal values get equal margins however they came by them. 0 rounds nothing."""


@portable
def _product(weight: Any, value: Any, rounder: Any) -> Any:
    return (weight * np.float64(value) + rounder) - rounder


@kernel(lanes=ROWS)
def shift_margins(
    team: Team, terms: Terms, values: Array, first_row: int, donors: Array, own_sums: Array,
    fetched: Array, margins: Array,
) -> None:  # fmt: skip
    """Fill `margins[variant, output, i]` for the rows `values[first_row + i]`.

    For each block of rows it sums their own margins once, then adds each variant's change. The
    scratch array `own_sums` is float64 (teams, ROWS); `fetched` is (teams, 2, ROWS), like `values`.
    """
    _, n_outputs, n_rows = margins.shape
    whole, rounder = own_sums[team.number], terms.rounder
    given, kept = fetched[team.number, 0], fetched[team.number, 1]
    donor_step = 1 if donors.shape[1] > 1 else 0
    # With over a quarter of the columns shuffled, nearly all of a donor's row will be read.
    uses_whole_rows = donor_step > 0 and 4 * len(terms.variants) > len(donors) * values.shape[1]
    for first in range(team.number * ROWS, n_rows, team.size * ROWS):
        count, own = min(ROWS, n_rows - first), values[first_row + first :]
        for output in range(n_outputs):
            weights, base = terms.weights[output], terms.base[output]
            for row in range(team.lane, count, team.lanes):
                whole[np.uint32(row)] = 0.0
            for column in range(len(weights)):
                for row in range(team.lane, count, team.lanes):
                    i = np.uint32(row)
                    whole[i] += _product(weights[column], own[i, column], rounder)

            fetched_source = np.int32(-1)
            for number in range(len(terms.variants)):
                entry = terms.variants[number]
                variant, start, end, source = entry[0], entry[1], entry[2], entry[3]
                mine, out = donors[source, first * donor_step :], margins[variant, output, first:]
                if source != fetched_source and uses_whole_rows:
                    # Reading one value in 16 brings in all of the donors' cache lines side by side.
                    # The sum is not used; it only keeps the compiler from dropping the reads.
                    fetched_source = source
                    for row in range(team.lane, count, team.lanes):
                        touched = values[np.uint64(mine[np.uint32(row)])]
                        for column in range(0, len(weights), 16):
                            given[np.uint32(row)] += touched[np.uint32(column)]
                if end - start == 1 and donor_step:
                    at = np.uint32(terms.columns[start])
                    weight = weights[at]
                    # In loops of their own, the scattered loads overlap and the sums vectorise.
                    for row in range(team.lane, count, team.lanes):
                        i = np.uint32(row)
                        given[i], kept[i] = values[np.uint64(mine[i]), at], own[i, at]
                    for row in range(team.lane, count, team.lanes):
                        i = np.uint32(row)
                        change = _product(weight, given[i], rounder) - _product(
                            weight, kept[i], rounder
                        )
                        out[i] = whole[i] + change + base
                    continue
                for row in range(team.lane, count, team.lanes):
                    i, donor = np.uint32(row), np.uint64(mine[np.uint32(row * donor_step)])
                    total = whole[i]
                    for term in range(start, end):
                        at = np.uint32(terms.columns[np.uint32(term)])
                        change = _product(weights[at], values[donor, at], rounder)
                        total += change - _product(weights[at], own[i, at], rounder)
                    out[i] = total + base


@portable
def _rounded(margin: Any, is_float32: bool) -> Any:
    return np.float64(np.float32(margin)) if is_float32 else margin


@kernel(lanes=128, reorder_sums=True)
def sum_linear_errors(
    team: Team, values: Array, slopes: Array, base: float, is_float32: bool, truths: Array,
    weights: Array, first_row: int, donors: Array, own: Array, changes: Array,
) -> None:  # fmt: skip
    """Add each weighted change in loss to `changes[team, repeat, column]`, for one output.

    `values`, `truths` and `weights` (empty for ones) cover all rows. `is_float32` rounds margins
    as such a model does. `own` is float64 (2, rows): it gets each row's margin and its loss.
    """
    n_repeats, n_rows = donors.shape
    for first in range(team.number * FUSED_ROWS, n_rows, team.size * FUSED_ROWS):
        end = min(first + FUSED_ROWS, n_rows)
        for row in range(first + team.lane, end, team.lanes):
            mine, margin = values[first_row + row], base
            for column in range(len(slopes)):
                margin += slopes[column] * np.float64(mine[column])
            own[0, row] = margin
            own[1, row] = (_rounded(margin, is_float32) - truths[first_row + row]) ** 2
        team.wait()
        for row in range(first, end):
            mine, margin = values[first_row + row], own[0, row]
            before = _rounded(margin, is_float32)
            doubled_error = 2 * (before - truths[first_row + row])
            weight = weights[first_row + row] if len(weights) else 1.0
            for repeat in range(n_repeats):
                team.prefetch(values[np.uint64(donors[repeat, min(row + 1, n_rows - 1)])])
                given, sums = values[np.uint64(donors[repeat, row])], changes[team.number, repeat]
                for column in range(team.lane, len(slopes), team.lanes):
                    at = np.uint32(column)
                    shift = slopes[at] * (np.float64(given[at]) - np.float64(mine[at]))
                    shift = _rounded(margin + shift, True) - before if is_float32 else shift
                    # This is (error + shift)² - error², with no large terms that cancel.
                    sums[at] += weight * shift * (shift + doubled_error)
