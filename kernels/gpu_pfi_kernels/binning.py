"""Values to bins: the intervals between a forest's thresholds."""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable

ROWS_AT_ONCE = 64


@portable
def _step(cuts: Array, below: Any, power: Any, value: Any) -> Any:
    """A shift, as the compiler would turn a choice into a branch that cannot be predicted."""
    cut = cuts[np.uint64(min(below + (1 << power), len(cuts)) - 1)]
    return below + (np.int64(cut < value) << power)


@portable
def _store(bins: Array, row: Any, column: Any, value: Any, below: Any, count: Any) -> None:
    bins[row, column] = min(below, count) if value == value else count + 1


@kernel()
def find_bins(
    team: Team, values: Array, cuts: Array, first_cut: Array, missing: Array, bins: Array
) -> None:
    """A bin is the count of the column's cuts below the value; NaN is one past the last bin.

    Column c has the cuts `cuts[first_cut[c]:first_cut[c + 1]]`, ascending and at least one.
    `missing[c]` is set if it holds NaN.
    """
    n_rows, n_columns = values.shape
    n_blocks = (n_rows + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    for item in range(first_thread(team), n_blocks * n_columns, all_threads(team)):
        block, column = item // n_columns, np.uint64(item % n_columns)
        own = cuts[first_cut[column] : first_cut[np.int64(column) + 1]]
        last, powers = min((block + 1) * ROWS_AT_ONCE, n_rows) - 1, 1
        while len(own) >> powers:
            powers += 1
        # Four searches side by side, as each step of one waits for the step before.
        for row in range(block * ROWS_AT_ONCE, last + 1, 4):
            row_a, row_b = np.uint64(row), np.uint64(min(row + 1, last))
            row_c, row_d = np.uint64(min(row + 2, last)), np.uint64(min(row + 3, last))
            a, b = np.float64(values[row_a, column]), np.float64(values[row_b, column])
            c, d = np.float64(values[row_c, column]), np.float64(values[row_d, column])
            below_a = below_b = below_c = below_d = 0
            for power in range(powers - 1, -1, -1):
                below_a, below_b = _step(own, below_a, power, a), _step(own, below_b, power, b)
                below_c, below_d = _step(own, below_c, power, c), _step(own, below_d, power, d)
            _store(bins, row_a, column, a, below_a, len(own))
            _store(bins, row_b, column, b, below_b, len(own))
            _store(bins, row_c, column, c, below_c, len(own))
            _store(bins, row_d, column, d, below_d, len(own))
            if a != a or b != b or c != c or d != d:
                missing[column] = 1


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
