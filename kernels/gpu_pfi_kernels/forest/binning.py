"""Turns values into bins, and surveys the bins.

A column's cuts are the forest's distinct thresholds on it, and its bins are the intervals between
them. No split can tell two values of one bin apart, so the tree kernels see only bins. A column
with n cuts has n + 1 such bins and one for missing values. In an array with an entry for every bin,
column c's therefore start at `first_cut[c] + 2 * c`.
"""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import (
    Array,
    Team,
    all_threads,
    first_thread,
    kernel,
    portable,
    wide,
)

ROWS_AT_ONCE = 64
"""A lane takes this many rows of one column, while that column's cuts are in the cache."""

NEAR = 2.0**-22
"""Two float32 steps: a value this close to a cut shows on which side a library puts its ties."""

INSIDE, AT_LOWER_CUT, AT_UPPER_CUT = range(3)
"""The places that a value can have in its bin."""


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
    """One step of a binary search: move on by `2**power` cuts if they are all below the value.

    It shifts, since the compiler would turn a choice into a branch that cannot be predicted.
    """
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
    """Store four rows' bins, and return whether any of their values is NaN."""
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
        # Eight searches run side by side, since each step of one waits for the step before.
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
    """Add each bin's rows to `counts`, and write any one of them to `examples`."""
    n_rows, n_columns = bins.shape
    n_blocks = (n_rows + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    for item in range(first_thread(team), n_blocks * n_columns, all_threads(team)):
        block, column = item // n_columns, item % n_columns
        first = first_cut[column] + 2 * column
        for row in range(block * ROWS_AT_ONCE, min((block + 1) * ROWS_AT_ONCE, n_rows)):
            at = np.uint64(first + bins[np.uint64(row), np.uint64(column)])
            team.add(counts, at, 1)
            examples[at] = first_row + row


@kernel()
def find_bin_examples(
    team: Team, values: Array, bins: Array, cuts: Array, first_cut: Array, examples: Array
) -> None:
    """Write to `examples[3 * bin + place]` any one row whose value has that place in that bin.

    `examples` must start as -1. The other arrays are those of `find_bins`.
    """
    n_rows, n_columns = values.shape
    n_blocks = (n_rows + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    for item in range(first_thread(team), n_blocks * n_columns, all_threads(team)):
        block, column = item // n_columns, item % n_columns
        own = cuts[first_cut[column] : first_cut[column + 1]]
        found, last = examples[3 * (first_cut[column] + 2 * column) :], len(own) - 1
        for row in range(block * ROWS_AT_ONCE, min((block + 1) * ROWS_AT_ONCE, n_rows)):
            cell = np.uint64(row), np.uint64(column)
            value, above = np.float64(values[cell]), wide(bins[cell])
            # The constant keeps values beside a cut at zero from being missed.
            near, place = NEAR * abs(value) + 1e-30, 3 * above
            if abs(own[np.uint64(min(above, last))] - value) <= near:
                place += AT_UPPER_CUT
            elif abs(own[np.uint64(min(max(above - 1, 0), last))] - value) <= near:
                place += AT_LOWER_CUT
            found[np.uint64(place)] = row


@kernel()
def combine_bins(
    team: Team, bins: Array, columns: Array, n_bins: Array, numbers: Array, examples: Array
) -> None:
    """Append to each row's number its bins in `columns`, as digits of the bases `n_bins`.

    `examples[number]` gets any one row that has that number.
    """
    for row in range(first_thread(team), len(bins), all_threads(team)):
        own, number = bins[np.uint64(row)], wide(numbers[np.uint64(row)])
        for place in range(len(columns)):
            number = number * n_bins[place] + own[np.uint64(columns[place])]
        numbers[np.uint64(row)], examples[np.uint64(number)] = number, row
