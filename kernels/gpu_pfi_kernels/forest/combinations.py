"""The distinct combinations of some columns' bins, found on the host in one pass."""

import numpy as np

from gpu_pfi_kernels.kernel import Array, Integer, host_function, portable


@portable
def _differ(first: Array, second: Array, columns: Array) -> Integer:
    difference = 0
    for position in range(len(columns)):
        difference |= first[columns[position]] ^ second[columns[position]]
    return difference


@host_function
def find_combinations(
    bins: Array, columns: Array, table: Array, examples: Array, numbers: Array
) -> int:
    """Give each row the number of its combination, and each combination an example row.

    Returns their count, or -1 once `examples` is too short. `table` is a hash table, all -1, whose
    length is a greater power of two.
    """
    count = 0
    for row in range(len(bins)):
        own, key = bins[row], np.uint64(0)
        for position in range(len(columns)):
            key = (key + np.uint64(own[columns[position]])) * np.uint64(0x9E3779B97F4A7C15)
        at = np.int64(key >> np.uint64(40)) & (len(table) - 1)
        while table[at] >= 0 and _differ(own, bins[examples[table[at]]], columns):
            at = (at + 1) & (len(table) - 1)
        if table[at] < 0:
            if count == len(examples):
                return -1
            table[at], examples[count] = count, row
            count += 1
        numbers[row] = table[at]
    return count
