"""Which row each row takes a feature's value from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace
from gpu_pfi.backend.devices import Device
from gpu_pfi_kernels.permutations import LARGEST_SHUFFLED, permute, shuffle

BASELINE = -1


@dataclass(frozen=True)
class Variants:
    """Versions of the data: in each, one feature takes its values from donors."""

    feature: HostArray
    """int32, ascending. `BASELINE` is the data as it is."""

    draw: HostArray
    """int64: the repeat; or, where all rows have one donor, that donor."""

    share: HostArray
    """float64: its part in the feature's mean."""

    def __len__(self) -> int:
        return len(self.feature)

    def __getitem__(self, which: slice | HostArray) -> "Variants":
        return Variants(self.feature[which], self.draw[which], self.share[which])

    def runs(self) -> list[tuple[int, slice]]:
        """Each feature, with where its variants are."""
        if len(self) == 1:  # A model that takes one shuffle a call asks this for each.
            return [(int(self.feature[0]), slice(0, 1))]
        edges = [0, *(np.flatnonzero(np.diff(self.feature)) + 1).tolist(), len(self)]
        features = self.feature[edges[:-1]].tolist() if len(self) else []
        return list(zip(features, map(slice, edges, edges[1:]), strict=False))


class Draw(NamedTuple):
    """The donors of some variants. Variants that share their donors share a source."""

    sources: HostArray
    """int32 (variants,)."""

    donors: Callable[[slice], Array]
    """For some rows, int64 (sources, rows); or (sources, 1) where all have the same donor."""


class Donors(ABC):
    n_rows: int
    """The rows that receive. A table may have more rows, which only give."""

    n_repeats: int

    exact = False
    """Whether engines are to expect the donors of "exact", which may be one row for all."""

    averaged = False
    """Whether a feature's variants, by their shares, make one expected value."""

    bytes_per_variant = 0
    """What a `Draw` holds for each of its variants."""

    bytes_per_source = 0
    """What it takes to make a source's donors, however few the rows."""

    def variants(self, features: HostArray) -> Variants:
        """The baseline, then all variants of these features."""
        feature = np.concatenate([[BASELINE], np.repeat(features, self.n_repeats)])
        draw = np.concatenate([[0], np.tile(np.arange(self.n_repeats), len(features))])
        return Variants(feature.astype(np.int32), draw, np.full(len(draw), 1 / self.n_repeats))

    def count(self, features: HostArray) -> int:
        """How many `variants` there are."""
        return 1 + len(features) * self.n_repeats

    def n_sources(self, n_variants: int) -> int:
        """The most rows of donors, each as long as the rows, that so many variants need."""
        return min(n_variants, self.n_repeats)

    @abstractmethod
    def draw(self, variants: Variants) -> Draw: ...


class SharedDonors(Donors):
    """Donors that depend on the repeat alone."""

    @abstractmethod
    def table(self, repeats: HostArray, rows: slice) -> Array:
        """int64 (repeats, rows), on the device."""

    def draw(self, variants: Variants) -> Draw:
        repeats, sources = np.unique(variants.draw, return_inverse=True)
        return Draw(sources.astype(np.int32), lambda rows: self.table(repeats, rows))


class GivenDonors(SharedDonors):
    """Donors from a table of shape (repeats, rows)."""

    def __init__(self, table: Array, device: Device) -> None:
        self.n_repeats, self.n_rows = table.shape
        self._table, self._device = table, device

    def table(self, repeats: HostArray, rows: slice) -> Array:
        part = self._table[:, rows]
        if len(repeats) < self.n_repeats:
            part = self._device.xp.stack([self._device.put(part[r]) for r in repeats.tolist()])
        return self._device.put(part, np.int64)


class Shuffles(SharedDonors):
    """One uniform permutation for each repeat, any part of which can be made without the rest."""

    def __init__(self, n_rows: int, n_repeats: int, seed: int, device: Device, stream: int = 0):
        self.n_rows, self.n_repeats = n_rows, n_repeats
        self.bytes_per_source = 8 * n_rows * (n_rows <= LARGEST_SHUFFLED)
        self._keys = np.random.SeedSequence(seed, spawn_key=[stream]).generate_state(
            n_repeats, np.uint64
        )
        self._device = device

    def table(self, repeats: HostArray, rows: slice) -> Array:
        device, whole = self._device, self.n_rows <= LARGEST_SHUFFLED
        start, stop = (0, self.n_rows) if whole else (rows.start, rows.stop)
        donors = device.xp.empty((len(repeats), stop - start), np.int64)
        keys = device.put(self._keys[repeats])
        if whole:
            device.run_threads(shuffle, len(repeats), keys, donors)
            return device.put(donors[:, rows])
        device.run_threads(permute, stop - start, keys, self.n_rows, start, donors)
        return donors


class WithinStrata(Donors):
    """Shuffles that keep each row's donor within its stratum, which differs by feature.

    A stratum's rows form one random cycle. A uniform shuffle would leave one row of each in place,
    and so shrink the importance by a quarter in strata of four.
    """

    def __init__(self, shuffles: SharedDonors, strata: Sequence[HostArray | None], device: Device):
        self.n_rows, self.n_repeats = shuffles.n_rows, shuffles.n_repeats
        self.bytes_per_variant = 8 * self.n_rows
        self._shuffles, self._strata, self._device = shuffles, strata, device

    def n_sources(self, n_variants: int) -> int:
        return n_variants

    def draw(self, variants: Variants) -> Draw:
        device, xp = self._device, self._device.xp
        plain = self._shuffles.draw(variants)
        shuffles, sources = plain.donors(slice(0, self.n_rows)), plain.sources.copy()
        strata = [
            (labels, at)
            for feature, at in variants.runs()
            if feature != BASELINE and (labels := self._strata[feature]) is not None
        ]
        used = len(shuffles)
        table = xp.empty((used + sum(at.stop - at.start for _, at in strata), self.n_rows), "i8")
        table[:used] = shuffles
        for labels, at in strata:
            cycle = cycles(device.put(labels))
            for variant in range(at.start, at.stop):
                cycle(shuffles[int(sources[variant])], table[used])
                sources[variant], used = used, used + 1
        return Draw(sources, lambda rows: device.put(table[:, rows]))


def cycles(labels: Array) -> Callable[[Array, Array], None]:
    """A function of a shuffle and an array, which it fills with donors that make one random cycle
    of each label's rows. The labels run from 0 with no gaps."""
    xp = namespace(labels)
    sizes = xp.bincount(labels)
    ends, following = xp.cumsum(sizes), xp.arange(1, len(labels) + 1)
    following[ends - 1] = ends - sizes

    def cycle(shuffle: Array, donors: Array) -> None:
        # A uniform order of all rows holds a uniform order of each stratum.
        order = shuffle[xp.argsort(labels[shuffle], kind="stable")]
        donors[order] = order[following]

    return cycle


class Distinct(NamedTuple):
    """The values of a feature that a model can tell apart."""

    rows: HostArray
    """One row that holds each."""

    counts: HostArray

    positions: Callable[[], Array]
    """For each row of the table, its value's position in `rows`."""


class EveryValue(Donors):
    """The limit of infinitely many repeats: each distinct value in turn is given to all rows."""

    n_repeats = 1
    exact = averaged = True

    def __init__(self, n_rows: int, distinct: dict[int, Distinct], device: Device) -> None:
        self.n_rows, self.distinct, self._device = n_rows, distinct, device

    def variants(self, features: HostArray) -> Variants:
        each = [self.distinct[feature] for feature in features.tolist()]
        sizes = [1, *(len(values.rows) for values in each)]
        return Variants(
            np.repeat([BASELINE, *features], sizes).astype(np.int32),
            np.concatenate([[0], *(values.rows for values in each)]),
            np.concatenate([[1.0], *(values.counts / values.counts.sum() for values in each)]),
        )

    def count(self, features: HostArray) -> int:
        return 1 + sum(len(self.distinct[feature].rows) for feature in features.tolist())

    def n_sources(self, n_variants: int) -> int:
        return 0

    def draw(self, variants: Variants) -> Draw:
        donors = self._device.put(variants.draw[:, None], np.int64)
        return Draw(np.arange(len(variants), dtype=np.int32), lambda rows: donors)


class EveryShift(Donors):
    """The same limit from n whole shuffles, in which each row meets each donor once.

    They are the shifts of a random order. Shifts of the rows' own would keep neighbours together.
    """

    n_repeats = 1
    exact = averaged = True

    def __init__(self, n_rows: int, device: Device) -> None:
        self.n_rows, self._device = n_rows, device
        self._order = np.random.default_rng(0).permutation(n_rows)
        self._place = np.argsort(self._order)
        self.bytes_per_variant = 16 * n_rows

    def variants(self, features: HostArray) -> Variants:
        feature = np.append(BASELINE, np.repeat(features, self.n_rows)).astype(np.int32)
        draw = np.append(0, np.tile(np.arange(self.n_rows), len(features)))
        return Variants(feature, draw, np.where(feature == BASELINE, 1, 1 / self.n_rows))

    def count(self, features: HostArray) -> int:
        return 1 + len(features) * self.n_rows

    def n_sources(self, n_variants: int) -> int:
        return n_variants

    def draw(self, variants: Variants) -> Draw:
        def donors(rows: slice) -> Array:
            shifted = (self._place[rows] + variants.draw[:, None]) % self.n_rows
            return self._device.put(self._order[shifted], np.int64)

        return Draw(np.arange(len(variants), dtype=np.int32), donors)


class EveryRow(Donors):
    """The same limit for an engine with a closed form, which needs no table of donors.

    `contributions` stands for donors that are on other machines: see `ClosedForm.contributions`.
    """

    n_repeats = 1
    exact = averaged = True

    def __init__(self, n_rows: int, contributions: HostArray | None = None) -> None:
        self.n_rows, self.contributions = n_rows, contributions

    def draw(self, variants: Variants) -> Draw:
        raise NotImplementedError("A closed form draws no donors.")
