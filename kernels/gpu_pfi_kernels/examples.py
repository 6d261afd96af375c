"""Finds the rows that hold each column's unusual values, on which an engine is checked."""

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel

NEAR = 2.0**-22
"""Two float32 steps: a value this close to a cut shows on which side a library puts its ties."""

INSIDE, AT_LOWER_CUT, AT_UPPER_CUT = range(3)


@kernel(lanes=128)
def find_extremes(team: Team, values: Array, extremes: Array, rows: Array) -> None:
    """`extremes[team, 0 or 1, column]` gets the lowest value or minus the highest, among the
    team's rows, and `rows` where that is. They start as infinity and 0. NaN is passed over."""
    lowest, highest = extremes[team.number, 0], extremes[team.number, 1]
    lowest_row, highest_row = rows[team.number, 0], rows[team.number, 1]
    for row in range(team.number, len(values), team.size):
        own, number = values[row], np.int32(row)
        # No branch, so that the CPU does several columns at once.
        for column in range(team.lane, len(own), team.lanes):
            at = np.uint32(column)
            value, low, high = own[at], lowest[at], highest[at]
            low_row, high_row = lowest_row[at], highest_row[at]
            lowest_row[at] = number if value < low else low_row
            highest_row[at] = number if -value < high else high_row
            lowest[at] = value if value < low else low
            highest[at] = -value if -value < high else high


@kernel(lanes=128)
def find_bin_examples(
    team: Team, values: Array, bins: Array, cuts: Array, first_cut: Array, examples: Array
) -> None:
    """`examples[bin, place in the bin]` gets any one row that is there. It starts as -1.

    The arrays are those of `find_bins`, and column c's bins start at `first_cut[c] + 2 * c`.
    """
    for row in range(team.number, len(values), team.size):
        for column in range(team.lane, values.shape[1], team.lanes):
            at = np.uint64(column)
            first, last = first_cut[at], first_cut[np.uint64(column + 1)] - 1
            value, above = np.float64(values[row, at]), first + bins[row, at]
            near = NEAR * abs(value) + 1e-30
            at_lower = abs(cuts[np.uint64(min(max(above - 1, first), last))] - value) <= near
            at_upper = abs(cuts[np.uint64(min(above, last))] - value) <= near
            place = np.uint64(max(at_lower * AT_LOWER_CUT, at_upper * AT_UPPER_CUT))
            if examples[np.uint64(above + 2 * column), place] < 0:
                examples[np.uint64(above + 2 * column), place] = row
