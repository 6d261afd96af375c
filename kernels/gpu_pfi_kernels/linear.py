"""A linear model's margins for shuffled rows, with no matrix built."""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable

ROWS = 64


class Terms(NamedTuple):
    weights: Array
    """float64 (outputs, columns)."""

    base: Array
    """float64 (outputs,)."""

    columns: Array
    """int32: the features' columns, one feature after another."""

    variants: Array
    """int32 (variants, 4): its row of the result, where its columns start and end, and its row of
    the donors. In the order of the last, so that a donor is fetched once for all its columns."""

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
    """Fill `margins[variant, output, row]`; rows and donors are as for `walk`.

    For scratch, `own_sums` is float64 (teams, ROWS), and `fetched` (teams, 2, ROWS) like `values`.
    """
    _, n_outputs, n_rows = margins.shape
    whole, rounder = own_sums[team.number], terms.rounder
    given, kept = fetched[team.number, 0], fetched[team.number, 1]
    donor_step = 1 if donors.shape[1] > 1 else 0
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
                    # Touch each cache line of the donors now, when all can be fetched at once.
                    fetched_source = source
                    for row in range(team.lane, count, team.lanes):
                        touched = values[np.uint64(mine[np.uint32(row)])]
                        for column in range(0, len(weights), 16):
                            given[np.uint32(row)] += touched[np.uint32(column)]
                if end - start == 1 and donor_step:
                    at = np.uint32(terms.columns[start])
                    weight = weights[at]
                    # Scattered loads apart from arithmetic: more are under way, and it vectorises.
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
