"""The rows divided by a label, as `within` and `clusters` divide them."""

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device


class Partition:
    """The sets of rows that share a label, on a device."""

    def __init__(self, codes: HostArray, device: Device) -> None:
        """`codes` are whole numbers from 0, of which a sample of the rows may lack some."""
        sizes = np.bincount(codes)
        self.device = device
        self.labels: Array = device.put((np.cumsum(sizes > 0) - 1)[codes])
        """For each row, the number of its set."""
        self.sizes: Array = device.put(sizes[sizes > 0])

    def __len__(self) -> int:
        return len(self.sizes)

    def sums(self, values: Array) -> Array:
        """For each set, the sum of its rows' values."""
        return self.device.xp.bincount(self.labels, values, len(self))

    def means(self, values: Array) -> Array:
        """For each row, the mean over its set."""
        return (self.sums(values) / self.sizes)[self.labels]

    def without_own(self, totals: Array, own: Array) -> Array:
        """For each row, the mean over the other rows of its set, from the total over all of them
        and its own part in that. A row that is alone keeps its own."""
        others = self.sizes[self.labels] - 1
        xp = self.device.xp
        return xp.where(others > 0, (totals - own) / xp.maximum(others, 1), own)


def clusters_of(codes: HostArray | None, device: Device) -> Partition | None:
    """None where each row stands alone."""
    return None if codes is None or all_differ(codes) else Partition(codes, device)


def strata_of(codes: HostArray | None, device: Device) -> Partition | None:
    """None where any row may give to any other."""
    return None if codes is None or all_equal(codes) else Partition(codes, device)


def all_differ(codes: HostArray) -> bool:
    return bool(np.bincount(codes).max() == 1)


def all_equal(codes: HostArray) -> bool:
    return bool(codes.min() == codes.max())
