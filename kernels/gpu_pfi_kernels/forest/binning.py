"""Values to bins: the intervals between a forest's thresholds."""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable

ROWS_AT_ONCE = 64


Four = tuple[Any, Any, Any, Any]


@portable
def _read_four(values: Array, row: Any, last: Any, column: Any) -> Four:
    return (
        np.float64(values[np.uint64(min(row, last)), column]),
        np.float64(values[np.uint64(min(row + 1, last)), column]),
        np.float64(values[np.uint64(min(row + 2, last)), column]),
        np.float64(values[np.uint64(min(row + 3, last)), column]),
    )


@portable
def _step(cuts: Array, below: Any, power: Any, value: Any) -> Any:
    """A shift, as the compiler would turn a choice into a branch that cannot be predicted."""
    cut = cuts[np.uint64(min(below + (1 << power), len(cuts)) - 1)]
    return below + (np.int64(cut < value) << power)


@portable
def _step_four(cuts: Array, below: Four, power: Any, values: Four) -> Four:
    return (
        _step(cuts, below[0], power, values[0]),
        _step(cuts, below[1], power, values[1]),
        _step(cuts, below[2], power, values[2]),
        _step(cuts, below[3], power, values[3]),
    )


@portable
def _store_four(
    bins: Array, row: Any, last: Any, column: Any, values: Four, below: Four, nan_bin: Any
) -> Any:
    """Returns whether any value is NaN."""
    a, b, c, d = values
    bins[np.uint64(min(row, last)), column] = min(below[0], nan_bin - 1) if a == a else nan_bin
    bins[np.uint64(min(row + 1, last)), column] = min(below[1], nan_bin - 1) if b == b else nan_bin
    bins[np.uint64(min(row + 2, last)), column] = min(below[2], nan_bin - 1) if c == c else nan_bin
    bins[np.uint64(min(row + 3, last)), column] = min(below[3], nan_bin - 1) if d == d else nan_bin
    return a != a or b != b or c != c or d != d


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
        # Eight searches side by side, as each step of one waits for the step before.
        for row in range(block * ROWS_AT_ONCE, last + 1, 8):
            some = _read_four(values, row, last, column)
            more = _read_four(values, row + 4, last, column)
            some_below = more_below = (0, 0, 0, 0)
            for power in range(powers - 1, -1, -1):
                some_below = _step_four(own, some_below, power, some)
                more_below = _step_four(own, more_below, power, more)
            some_nan = _store_four(bins, row, last, column, some, some_below, len(own) + 1)
            more_nan = _store_four(bins, row + 4, last, column, more, more_below, len(own) + 1)
            if some_nan or more_nan:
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
