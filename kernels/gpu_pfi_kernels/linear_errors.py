"""A linear model's squared errors with each column shuffled, summed as they are made.

Margins by variant would have to be gathered one value at a time. Summing at once lets the lanes run
along a donor's row instead, which is contiguous.
"""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable

ROWS = 8


@portable
def _rounded(margin: Any, single: bool) -> Any:
    return np.float64(np.float32(margin)) if single else margin


@kernel(lanes=128, reorder_sums=True)
def sum_linear_errors(
    team: Team, values: Array, slopes: Array, base: float, single: bool, truths: Array,
    weights: Array, first_row: int, donors: Array, own: Array, changes: Array,
) -> None:  # fmt: skip
    """Add each weighted change in loss to `changes[team, repeat, column]`, for one output.

    `values`, `truths` and `weights` (empty for ones) cover all rows. `single` rounds margins to
    float32. `own` is float64 (2, rows): it gets each row's margin and its loss.
    """
    n_repeats, n_rows = donors.shape
    for first in range(team.number * ROWS, n_rows, team.size * ROWS):
        end = min(first + ROWS, n_rows)
        for row in range(first + team.lane, end, team.lanes):
            mine, margin = values[first_row + row], base
            for column in range(len(slopes)):
                margin += slopes[column] * np.float64(mine[column])
            own[0, row] = margin
            own[1, row] = (_rounded(margin, single) - truths[first_row + row]) ** 2
        team.wait()
        for row in range(first, end):
            mine, margin = values[first_row + row], own[0, row]
            before = _rounded(margin, single)
            doubled_error = 2 * (before - truths[first_row + row])
            weight = weights[first_row + row] if len(weights) else 1.0
            for repeat in range(n_repeats):
                team.expect(values[np.uint64(donors[repeat, min(row + 1, n_rows - 1)])])
                given, sums = values[np.uint64(donors[repeat, row])], changes[team.number, repeat]
                for column in range(team.lane, len(slopes), team.lanes):
                    at = np.uint32(column)
                    shift = slopes[at] * (np.float64(given[at]) - np.float64(mine[at]))
                    shift = _rounded(margin + shift, True) - before if single else shift
                    sums[at] += weight * shift * (shift + doubled_error)
