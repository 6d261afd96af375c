"""What `clusters` and `within` change in the rows' influences on an importance.

The independent units are the clusters, or else the rows. A stratum is the rows that share a label
of `within`.
"""

import math

import numpy as np

from gpu_pfi.backend.arrays import Array, to_host
from gpu_pfi.data.partition import Partition, clusters_of, strata_of
from gpu_pfi.data.targets import Targets


class Dependence:
    BYTES_PER_ROW = 96
    """The labels, three factors, and the arrays of one feature's centring."""

    def __init__(self, targets: Targets) -> None:
        row_data, device = targets.row_data, targets.device
        self._clusters = clusters_of(row_data.clusters, device)
        self._strata = strata_of(row_data.within, device)
        if self._strata is not None:
            factors = _factors(self._strata, self._clusters)
            self._of_deviation, self._of_mean, self._crossing = map(device.put, factors)

    def by_unit(self, values: Array) -> Array:
        """Each unit's sum of the rows' values."""
        return values if self._clusters is None else self._clusters.sums(values)

    def twice_counted(self, receiving: Array, spread: float) -> float:
        """The sum of squares of one shuffle's pairs, as far as the influences count it twice.

        `spread` is the part of it that lies among each row's own repeats. A pair whose receiver and
        donor are of one unit is counted once, and no shuffle varies a stratum's mean.
        """
        if self._strata is None:
            return spread + float((receiving * receiving).sum())
        squares = (receiving - self._strata.means(receiving)) ** 2
        whole, crossing = float(squares.sum()), float((squares * self._crossing).sum())
        return crossing * (1 + spread / whole) if whole else 0.0

    def within_strata(self, receiving: Array, giving: Array) -> tuple[Array, Array]:
        """The two parts of each row's influence, where donors come from its own stratum.

        One more donor only takes the place of others in its stratum, so it is set against them.
        """
        if self._strata is None:
            return receiving, giving
        mean = self._strata.means(receiving)
        receiving = (receiving - mean) * self._of_deviation + mean * self._of_mean
        return receiving, (giving - self._strata.means(giving)) * self._of_deviation


def _factors(strata: Partition, clusters: Partition | None) -> tuple[Array, Array, Array]:
    """For each row: the factors of its deviation from its stratum's mean and of that mean, and the
    share of its pairs' noise that is counted twice."""
    labels, sizes = to_host(strata.labels), to_host(strata.sizes)
    size = sizes[labels]
    own, n_units = np.ones(len(labels), np.int64), size
    if clusters is not None:
        cells = labels * len(clusters) + to_host(clusters.labels)
        _, first, cell, counts = np.unique(cells, True, True, True)
        own, n_units = counts[cell], np.bincount(labels[first])[labels]
    # This is the jackknife's factor: a row's effect is measured on the others, and theirs on it.
    of_deviation = (size - 1) / np.maximum(size - 2, 1)
    # Two units share one joint effect, whose square their halves must add up to. Two rows show
    # nothing else, so each answers for all of it if its cluster may have the same effect elsewhere.
    of_mean = np.where(n_units == 2, math.sqrt(2), 1)
    if clusters is not None:
        of_mean[(n_units == 2) & (size == 2)] = 2
    return of_deviation, of_mean, np.maximum(1 - 2 * own / size, 0)
