"""Makes one category column of a group of columns with few combinations, such as a one-hot set.

Only single columns have step functions, and those are several times faster than a walk.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest.binning import find_combinations
from gpu_pfi_kernels.forest.trees import COLUMN, LOW, SPAN, as_words

MAX_COMBINATIONS = 1024
"""Each node on the group gets a byte for each combination, so more would outweigh the gain."""


class Merged(NamedTuple):
    packed: Packed

    bins: dict[int, HostArray]
    """The new bins of each merged group's first column. No node tests its other columns."""


def merge_groups(
    packed: Packed, bins: HostArray, features: Sequence[HostArray], most_jumps: Sequence[float],
    memory: int,
) -> Merged | None:  # fmt: skip
    """Rewrite the forest so that groups of several columns are one category column each.

    Each combination of bins in the data becomes a category, and each node on the group a test for
    the combinations that it sends right. A group stays as it is if it overlaps another feature, or
    would have more than its `most_jumps`, or does not fit in `memory` bytes. It returns None if all
    stay. `bins` holds all rows, on the host.
    """
    uses = np.bincount(np.concatenate(features))
    groups = [
        (columns, most)
        for columns, most in zip(features, most_jumps, strict=True)
        if len(columns) > 1 and uses[columns].max() == 1
    ]
    memory -= 2 * packed.nbytes + 2 * len(bins) * (len(groups) + 5)
    if not groups or memory < 0:
        return None
    nodes, sets, n_sets = packed.nodes.copy(), [packed.trees.sets], len(packed.trees.sets)
    n_cuts, merged_bins = np.diff(packed.first_cut), {}
    for columns, most in groups:
        # A combination takes 24 bytes for each node while `_sides` works, and 16 for each column.
        # Positions in the sets must also fit an int32.
        each = 24 * int(packed.splits_on[columns].sum()) + 16 * len(columns)
        affordable = (min(memory, 2**31) - 2 * n_sets) // each
        found = _combinations(bins, columns, min(affordable - 2, MAX_COMBINATIONS))
        if found is None:
            continue
        combinations, numbers = found
        place = np.full(bins.shape[1] + 1, -1)  # Leaves, of column -1, get the last entry.
        place[columns] = np.arange(len(columns))
        testing = np.flatnonzero(place[packed.nodes[:, COLUMN]] >= 0)
        # Like any column it has at least two bins, and one for missing values, which stays empty.
        n_bins = max(len(combinations), 2) + 1
        tested = combinations[np.minimum(np.arange(n_bins), len(combinations) - 1)].T
        sides = _sides(packed, testing, tested[place[nodes[testing, COLUMN]]])
        if np.count_nonzero(sides[:, 1:] != sides[:, :-1]) > most:
            continue
        sets.append(sides.ravel())
        nodes[testing, LOW] = n_sets + n_bins * np.arange(len(testing))
        nodes[testing, COLUMN], nodes[testing, SPAN] = columns[0], -1
        n_sets += sides.size
        n_cuts[columns[0]], merged_bins[int(columns[0])] = n_bins - 2, numbers
    if not merged_bins:
        return None
    trees = packed.trees._replace(nodes=as_words(nodes), sets=np.concatenate(sets))
    first_cut = np.append(0, np.cumsum(n_cuts))
    cuts = np.zeros(first_cut[-1])  # These are only counted, since the rows have their bins.
    merged = replace(packed, trees=trees, nodes=nodes, cuts=cuts, first_cut=first_cut, cache={})
    return Merged(merged, merged_bins)


def _combinations(
    bins: HostArray, columns: HostArray, most: int
) -> tuple[HostArray, HostArray] | None:
    """The distinct combinations and each row's number among them, or None if there are over `most`.

    They are sorted, so that a node changes sides between few neighbours.
    """
    examples, numbers = np.empty(max(most, 0), np.int64), np.empty(len(bins), np.int16)
    table = np.full(4 * MAX_COMBINATIONS, -1, np.int16)
    count = find_combinations(bins, columns.astype(np.uint32), table, examples, numbers)
    if count < 0:
        return None
    combinations = bins[examples[:count, None], columns]
    # They are sorted as strings of bytes, since `lexsort` takes kilobytes for each column.
    order = np.argsort(combinations.astype(">u4", "C").view(f"S{4 * len(columns)}")[:, 0])
    return combinations[order], np.argsort(order).astype(np.int16)[numbers]


def _sides(packed: Packed, testing: HostArray, bins: HostArray) -> HostArray:
    """For each of these nodes and each bin in its row of `bins`, 1 if that goes right."""
    low, span = packed.nodes[testing, LOW, None], packed.nodes[testing, SPAN, None]
    right = (bins >= low) & (bins < low + span)
    by_set = span[:, 0] < 0
    right[by_set] = packed.trees.sets[low[by_set] + bins[by_set]]
    return np.asarray(right.view(np.uint8))
