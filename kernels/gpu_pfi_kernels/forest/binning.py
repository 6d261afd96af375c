"""Turns values into bins, and surveys the bins.

A column's cuts are the forest's distinct thresholds on it, and its bins are the intervals between
them. No split can tell two values of one bin apart, so the tree kernels see only bins. A column
with n cuts has n + 1 such bins and one for missing values. In an array with an entry for every bin,
column c's therefore start at `first_cut[c] + 2 * c`.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels import simd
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


FAN = simd.WIDTH
"""The cuts in a block of a search tree. The CPU compares a value with them all at once."""


class Search(NamedTuple):
    """Each column's cuts as a tree of blocks, so that a value takes few steps to its bin.

    Level 0 has the cuts, then infinity up to the end of a block. Each further level has the last
    entries of the blocks below, filled up likewise, until one block holds them.
    """

    blocks: Array
    """float64 (blocks * FAN,)."""

    starts: Array
    """int64 (columns, levels): where each level starts in `blocks`, or -1 above the highest."""


def search_trees(cuts: Array, first_cut: Array) -> Search:
    """Column c has the cuts `cuts[first_cut[c]:first_cut[c + 1]]`, ascending and at least one."""
    counts, levels, starts, size = np.diff(first_cut), [], [], 0
    while counts.any():
        lengths = (counts // FAN + (counts > 0)) * FAN
        firsts, level = np.cumsum(lengths) - lengths, np.full(lengths.sum(), np.inf)
        places = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(len(cuts))
        level[places] = cuts
        levels.append(level)
        starts.append(np.where(counts > 0, size + firsts, -1))
        cuts, counts, size = cuts[places % FAN == FAN - 1], counts // FAN, size + len(level)
    return Search(np.concatenate(levels), np.stack(starts, axis=1).astype(np.int64))


@portable
def _count_below(blocks: Array, at: Any, value: Any) -> Any:
    """Of the block that starts here. Its last entry is never below a value that gets to it."""
    count, step = 0, FAN // 2
    while step:
        count += step * wide(blocks[np.uint64(at + count + step - 1)] < value)
        step >>= 1
    return count


@simd.on_cpu(_count_below)
def _count_at_once(blocks: Array, at: Any, value: Any) -> Any:
    return simd.count_below(blocks, at, value)


@kernel()
def find_bins(
    team: Team, values: Array, search: Search, first_cut: Array, missing: Array, bins: Array
) -> None:
    """A bin is the count of the column's cuts below the value; NaN is one past the last bin.

    `missing[c]` is set if column c holds NaN.
    """
    n_rows, n_columns = values.shape
    n_blocks = (n_rows + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    for item in range(first_thread(team), n_blocks * n_columns, all_threads(team)):
        first, column = item // n_columns * ROWS_AT_ONCE, item % n_columns
        end, nan_bin = (
            min(first + ROWS_AT_ONCE, n_rows),
            first_cut[column + 1] - first_cut[column] + 1,
        )
        # All rows take a level in turn, since each step of one search waits for the step before.
        known = 0
        for level in range(search.starts.shape[1] - 1, -1, -1):
            start = search.starts[column, level]
            if start < 0:
                continue
            for row in range(first, end):
                cell = np.uint64(row), np.uint64(column)
                value, below = np.float64(values[cell]), known * bins[cell]
                below += _count_below(search.blocks, start + below, value)
                if level == 0 and value != value:
                    below, missing[column] = nan_bin, 1
                bins[cell] = below
            known = FAN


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

    `examples` must start as -1. `cuts` and `first_cut` are as `search_trees` takes them.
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
