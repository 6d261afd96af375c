"""Values to bins: the intervals between a forest's thresholds."""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable

ROWS_AT_ONCE = 64


@portable
def _step(cuts: Array, position: Any, size: Any, value: Any) -> Any:
    # A product, not a branch: the outcome cannot be predicted.
    return position + size * np.int64(cuts[np.uint64(position + size - 1)] < value)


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
        last = min((block + 1) * ROWS_AT_ONCE, n_rows) - 1
        # Four searches side by side, as each step of one waits for the step before.
        for row in range(block * ROWS_AT_ONCE, last + 1, 4):
            row_a, row_b = np.uint64(row), np.uint64(min(row + 1, last))
            row_c, row_d = np.uint64(min(row + 2, last)), np.uint64(min(row + 3, last))
            a, b = np.float64(values[row_a, column]), np.float64(values[row_b, column])
            c, d = np.float64(values[row_c, column]), np.float64(values[row_d, column])
            at_a = at_b = at_c = at_d = first
            left = count + 1
            while left > 1:
                half = left >> 1
                at_a, at_b = _step(cuts, at_a, half, a), _step(cuts, at_b, half, b)
                at_c, at_d = _step(cuts, at_c, half, c), _step(cuts, at_d, half, d)
                left -= half
            bins[row_a, column] = at_a - first if a == a else count + 1
            bins[row_b, column] = at_b - first if b == b else count + 1
            bins[row_c, column] = at_c - first if c == c else count + 1
            bins[row_d, column] = at_d - first if d == d else count + 1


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
