"""`within`: each row's donor is another row with the same label.

A row is never its own donor, unless it is alone. A uniform shuffle would leave one row of each
label in place, and so make the importance depend on how many rows a label has in the sample.
"""

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.partition import Partition
from gpu_pfi.shuffles.donors import SharedDonors, Variants, cycles


def cycle_table(shuffles: SharedDonors, strata: Partition) -> Array:
    """(repeats, rows), in the smallest type: in each repeat, a stratum's rows form one cycle."""
    n_rows, xp = shuffles.n_rows, strata.device.xp
    table = xp.empty((shuffles.n_repeats, n_rows), table_type(n_rows))
    cycle = cycles(strata.labels.astype(np.min_scalar_type(len(strata))))
    for repeat in range(shuffles.n_repeats):
        cycle(shuffles.table(np.array([repeat]), slice(0, n_rows))[0], table[repeat])
    return table


def table_type(n_rows: int) -> np.dtype[np.signedinteger]:
    return np.dtype(np.int32 if n_rows < 2**31 else np.int64)


class EveryMate(SharedDonors):
    """The limit of infinitely many repeats, from whole shuffles of unequal shares.

    A stratum of m rows cuts the range from 0 to 1 into m - 1 equal parts, and turns its rows one
    step further in each. Every stretch between the cuts of all strata is one shuffle.
    """

    averaged = True

    def __init__(self, strata: Partition) -> None:
        labels, sizes, put = to_host(strata.labels), to_host(strata.sizes), strata.device.put
        # Equal fractions round to the same float, so strata share the cuts that they can.
        steps = [np.arange(size) / (size - 1) for size in np.unique(sizes[sizes > 1]).tolist()]
        cuts = np.unique(np.concatenate(steps))
        self._middles, self._shares = (cuts[1:] + cuts[:-1]) / 2, np.diff(cuts)
        self.n_rows, self.n_repeats, self._device = len(labels), len(self._shares), strata.device

        order = np.random.default_rng(0).permutation(len(labels))  # as in `EveryShift`
        order = order[np.argsort(labels[order], kind="stable")]
        starts = (np.cumsum(sizes) - sizes)[labels]
        self._order, self._starts, self._sizes = put(order), put(starts), put(sizes[labels])
        self._places = put(np.argsort(order) - starts)

    def variants(self, features: HostArray) -> Variants:
        plain = super().variants(features)
        return Variants(plain.feature, plain.draw, np.append(1.0, self._shares[plain.draw[1:]]))

    def table(self, repeats: HostArray, rows: slice) -> Array:
        device, sizes = self._device, self._sizes[rows]
        donors = device.xp.empty((len(repeats), len(sizes)), np.int64)
        for at, middle in enumerate(self._middles[repeats].tolist()):
            places = self._places[rows] + (middle * (sizes - 1)).astype(np.int64) + 1
            donors[at] = self._order[self._starts[rows] + places % sizes]
        return donors


def with_company(rows: HostArray, codes: HostArray, seed: int) -> HostArray:
    """The sample `rows`, mended so that it leaves no row alone with a label that others have.

    Such a row would have no donor. Half of them give way to a second row for each of the other
    half, which keeps the sample's size and every row's chance of being in it.
    """
    sizes, sampled = np.bincount(codes), codes[rows]
    alone = np.flatnonzero((np.bincount(sampled)[sampled] == 1) & (sizes[sampled] > 1))
    if len(alone) < 2:
        return rows
    random = np.random.default_rng([seed, 2])
    kept, dropped = random.permutation(alone)[: len(alone) // 2 * 2].reshape(2, -1)
    order, labels = np.argsort(codes, kind="stable"), sampled[kept]
    # Any row of the label but the last is drawn, and the last stands in for the row itself.
    last = np.cumsum(sizes)[labels] - 1
    drawn = order[last - random.integers(1, sizes[labels])]
    rows = rows.copy()
    rows[dropped] = np.where(drawn == rows[kept], order[last], drawn)
    return np.sort(rows)
