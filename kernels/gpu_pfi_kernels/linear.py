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
    """int32 (variants, 3): where its columns start and end, and its row of the donors."""

    rounder: float
    """Adding and subtracting this rounds a product to a grid on which sums are exact, so that
    rows with equal values get equal margins however they came by them. 0 rounds nothing."""


@portable
def _product(weight: Any, value: Any, rounder: Any) -> Any:
    return (weight * np.float64(value) + rounder) - rounder


@kernel(lanes=ROWS)
def shift_margins(
    team: Team, terms: Terms, values: Array, first_row: int, donors: Array, memory: Array,
    margins: Array,
) -> None:  # fmt: skip
    """Fill `margins[variant, output, row]`; rows and donors are as for `walk`.

    `memory` is float64 (teams, 2, ROWS): a row's whole sum, and the sum without one feature.
    """
    n_variants, n_outputs, n_rows = margins.shape
    whole, rest, rounder = memory[team.number, 0], memory[team.number, 1], terms.rounder
    donor_step = 1 if donors.shape[1] > 1 else 0
    for first in range(team.number * ROWS, n_rows, team.size * ROWS):
        count = min(ROWS, n_rows - first)
        for output in range(n_outputs):
            weights, base = terms.weights[output], terms.base[output]
            for row in range(team.lane, count, team.lanes):
                whole[np.uint32(row)] = 0.0
            for column in range(len(weights)):
                for row in range(team.lane, count, team.lanes):
                    own = values[np.uint64(first_row + first + row), column]
                    whole[np.uint32(row)] += _product(weights[column], own, rounder)

            removed = -1, -1
            for variant in range(n_variants):
                start, end = (
                    np.int64(terms.variants[variant, 0]),
                    np.int64(terms.variants[variant, 1]),
                )
                mine, out = donors[terms.variants[variant, 2]], margins[variant, output]
                if (start, end) != removed:
                    removed = start, end  # type: ignore[assignment]
                    for row in range(team.lane, count, team.lanes):
                        total = whole[np.uint32(row)]
                        for term in range(start, end):
                            at = np.uint32(terms.columns[np.uint32(term)])
                            own = values[np.uint64(first_row + first + row), at]
                            total -= _product(weights[at], own, rounder)
                        rest[np.uint32(row)] = total
                if end - start == 1 and donor_step:
                    at = np.uint32(terms.columns[start])
                    weight = weights[at]
                    for row in range(team.lane, count, team.lanes):
                        position = np.uint64(first + row)
                        moved = _product(weight, values[np.uint64(mine[position]), at], rounder)
                        out[position] = (rest[np.uint32(row)] + moved) + base
                    continue
                for row in range(team.lane, count, team.lanes):
                    donor = np.uint64(mine[np.uint64((first + row) * donor_step)])
                    total = rest[np.uint32(row)]
                    for term in range(start, end):
                        at = np.uint32(terms.columns[np.uint32(term)])
                        total += _product(weights[at], values[donor, at], rounder)
                    out[np.uint64(first + row)] = total + base
