"""Finds the rows that hold each column's unusual values, on which an engine is checked."""

import numpy as np

from gpu_pfi_kernels.forest.binning import ROWS_AT_ONCE
from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel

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
        own, is_new = values[row], False
        # Few rows hold a new extreme, and this loop does several columns at once on the CPU.
        for column in range(team.lane, len(own), team.lanes):
            at = np.uint64(column)
            is_new |= (own[at] < lowest[at]) | (-own[at] < highest[at])
        for column in range(team.lane, len(own) if is_new else 0, team.lanes):
            at = np.uint64(column)
            if own[at] < lowest[at]:
                lowest[at], lowest_row[at] = own[at], row
            if -own[at] < highest[at]:
                highest[at], highest_row[at] = -own[at], row


@kernel()
def find_bin_examples(
    team: Team, values: Array, bins: Array, cuts: Array, first_cut: Array, examples: Array
) -> None:
    """`examples[3 * bin + place in the bin]` gets any one row that is there. It starts as -1.

    The arrays are those of `find_bins`, and column c's bins start at `first_cut[c] + 2 * c`.
    """
    n_rows, n_columns = values.shape
    n_blocks = (n_rows + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    for item in range(first_thread(team), n_blocks * n_columns, all_threads(team)):
        block, column = item // n_columns, item % n_columns
        own = cuts[first_cut[column] : first_cut[column + 1]]
        found, last = examples[3 * (first_cut[column] + 2 * column) :], len(own) - 1
        for row in range(block * ROWS_AT_ONCE, min((block + 1) * ROWS_AT_ONCE, n_rows)):
            cell = np.uint64(row), np.uint64(column)
            value, above = np.float64(values[cell]), np.int64(bins[cell])
            near, place = NEAR * abs(value) + 1e-30, 3 * above
            if abs(own[np.uint64(min(above, last))] - value) <= near:
                place += AT_UPPER_CUT
            elif abs(own[np.uint64(min(max(above - 1, 0), last))] - value) <= near:
                place += AT_LOWER_CUT
            found[np.uint64(place)] = row
