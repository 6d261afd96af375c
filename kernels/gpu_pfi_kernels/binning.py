"""Values to bins: the intervals between a forest's thresholds."""

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel

ROWS_AT_ONCE = 32


@kernel()
def find_bins(team: Team, values: Array, cuts: Array, first_cut: Array, bins: Array) -> None:
    """A bin is the count of the column's cuts below the value; NaN is one past the last bin.

    Column c has the cuts `cuts[first_cut[c]:first_cut[c + 1]]`, ascending and at least one.
    """
    n_rows, n_columns = values.shape
    n_blocks = (n_rows + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    for item in range(first_thread(team), n_blocks * n_columns, all_threads(team)):
        block, column = item // n_columns, np.uint64(item % n_columns)
        first = first_cut[column]
        count = first_cut[np.int64(column) + 1] - first
        for row in range(block * ROWS_AT_ONCE, min((block + 1) * ROWS_AT_ONCE, n_rows)):
            value = np.float64(values[np.uint64(row), column])
            position, left = first, count
            while left > 1:
                half = left >> 1
                # A mask, not a branch: the outcome cannot be predicted.
                position += half & -np.int64(cuts[np.uint64(position + half - 1)] < value)
                left -= half
            found = position - first + np.int64(cuts[np.uint64(position)] < value)
            bins[np.uint64(row), column] = found if value == value else count + 1


@kernel()
def count_bins(
    team: Team, bins: Array, first_row: int, first_cut: Array, counts: Array, examples: Array
) -> None:
    """Add to each bin's count, and note any one row in it.

    Column c's bins start at `first_cut[c] + 2 * c`.
    """
    n_rows, n_columns = bins.shape
    n_blocks = (n_rows + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    for item in range(first_thread(team), n_blocks * n_columns, all_threads(team)):
        block, column = item // n_columns, item % n_columns
        first = first_cut[column] + 2 * column
        for row in range(block * ROWS_AT_ONCE, min((block + 1) * ROWS_AT_ONCE, n_rows)):
            at = np.uint64(first + bins[np.uint64(row), np.uint64(column)])
            team.add(counts, at, 1)
            examples[at] = first_row + row
