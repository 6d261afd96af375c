"""Makes one category column of a group of columns with few combinations, such as a one-hot set.

Only single columns have step functions, and those are several times faster than a walk.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest.binning import combine_bins
from gpu_pfi_kernels.forest.trees import COLUMN, LOW, SPAN, as_words

MAX_COMBINATIONS = 1024
"""Each node on the group gets a byte for each combination, so more would outweigh the gain."""

MOST_NUMBERS = 1 << 15
"""One pass over the rows takes as many columns as can make about so many combinations."""


class Merged(NamedTuple):
    packed: Packed

    bins: dict[int, Array]
    """The new bins of each merged group's first column. No node tests its other columns."""


def merge_groups(
    packed: Packed, bins: Array, features: Sequence[HostArray], most_jumps: Sequence[float],
    memory: int, device: Device,
) -> Merged | None:  # fmt: skip
    """Rewrite the forest so that groups of several columns are one category column each.

    Each combination of bins in the data becomes a category, and each node on the group a test for
    the combinations that it sends right. A group stays as it is if it overlaps another feature, or
    would have more than its `most_jumps`, or does not fit in `memory` bytes. It returns None if all
    stay. `bins` holds all rows, on the device.
    """
    uses = np.bincount(np.concatenate(features))
    groups = [
        (columns, most)
        for columns, most in zip(features, most_jumps, strict=True)
        if len(columns) > 1 and uses[columns].max() == 1
    ]
    memory -= 2 * packed.nbytes + 2 * len(bins) * (len(groups) + 8)
    if not groups or memory < 0:
        return None
    nodes, sets, n_sets = packed.nodes.copy(), [packed.trees.sets], len(packed.trees.sets)
    n_cuts, merged_bins = np.diff(packed.first_cut), {}
    for columns, most in groups:
        # A combination takes 24 bytes for each node while `_sides` works, and 16 for each column.
        # Positions in the sets must also fit an int32.
        each = 24 * int(packed.splits_on[columns].sum()) + 16 * len(columns)
        affordable = (min(memory, 2**31) - 2 * n_sets) // each
        limits = min(affordable - 2, MAX_COMBINATIONS), memory - 2 * n_sets
        found = _combinations(bins, columns, n_cuts + 2, *limits, device)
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
    bins: Array, columns: HostArray, n_bins: HostArray, most: int, memory: int, device: Device
) -> tuple[HostArray, Array] | None:
    """The distinct combinations and each row's number among them, or None if there are over `most`.

    A few columns at a time become further digits of the numbers, whose gaps are then closed. That
    leaves the combinations sorted, so that a node changes sides between few neighbours.
    """
    xp, put = device.xp, device.put
    numbers, rows, done = xp.zeros(len(bins), np.int32), np.zeros(1, np.int64), 0
    while done < len(columns):
        # Every column has three bins or more, so no more digits than these can fit.
        sizes = len(rows) * np.cumprod(n_bins[columns[done : done + 16]], dtype=float)
        count = max(int(np.searchsorted(sizes, min(MOST_NUMBERS, memory // 32))), 1)
        if 32 * sizes[count - 1] > min(memory, 2**31):
            return None
        some, examples = columns[done : done + count], xp.full(int(sizes[count - 1]), -1, np.int64)
        arguments = bins, put(some, np.int64), put(n_bins[some], np.int64), numbers, examples
        device.run_threads(combine_bins, len(bins), *arguments)
        is_taken = examples >= 0
        rows, done = to_host(examples[is_taken]), done + count
        if len(rows) > most:
            return None
        numbers = (xp.cumsum(is_taken, dtype=np.int32) - 1)[numbers]
    return to_host(bins[put(rows[:, None]), put(columns)]), numbers.astype(np.int16)


def _sides(packed: Packed, testing: HostArray, bins: HostArray) -> HostArray:
    """For each of these nodes and each bin in its row of `bins`, 1 if that goes right."""
    low, span = packed.nodes[testing, LOW, None], packed.nodes[testing, SPAN, None]
    right = (bins >= low) & (bins < low + span)
    by_set = span[:, 0] < 0
    right[by_set] = packed.trees.sets[low[by_set] + bins[by_set]]
    return np.asarray(right.view(np.uint8))
