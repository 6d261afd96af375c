"""The user's data, checked once and kept in the forms that each device and model needs."""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device, Gpu, device_of
from gpu_pfi.backend.threads import blocks, do_all
from gpu_pfi.data import Table, as_table
from gpu_pfi.data.features import Columns, resolve_features
from gpu_pfi.data.targets import RowData, Targets, Unscorable
from gpu_pfi.models import Model
from gpu_pfi.options import Options, count_samples
from gpu_pfi.shuffles.conditional import find_strata
from gpu_pfi.shuffles.donors import (
    Donors,
    GivenDonors,
    SharedDonors,
    Shuffles,
    WithinStrata,
    sample_rows,
)

Kept = TypeVar("Kept")

LARGEST_KEPT_SHUFFLES = 1 << 28
"""In bytes. Making a larger table's parts on demand is as quick as fetching them."""


def take_out_target(X: Any, y: Any) -> tuple[Table, Any]:
    """Where y names a column of X, the table without it, and its values."""
    table = as_table(X)
    columns = Columns(table) if isinstance(y, str | int | tuple) else None
    if columns is None or not (isinstance(y, str) or columns.is_name(y)):
        return table, y
    position = columns.find(y, "y")
    return table.drop(position), table.column(position)


def sampled_rows(n_rows: int, options: Options) -> HostArray | None:
    """The positions of the rows to score; None for all."""
    try:
        count = count_samples(options.n_samples, n_rows)
    except ValueError as too_few:  # in one subgroup, this must not lose the others
        raise Unscorable(str(too_few)) from None
    return sample_rows(n_rows, count, options.seed) if count < n_rows else None


def check_enough_rows(n_rows: int) -> None:
    if n_rows < 2:
        raise Unscorable(f"X has {n_rows} rows, and shuffling needs at least 2.")


def prepare(X: Any, y: Any, options: Options, given_donors: HostArray | None = None) -> "Dataset":
    given = as_table(X)
    with device_of(given.gpu_index).active():
        table, y = take_out_target(given, y)
        check_enough_rows(table.n_rows)
        row_data = RowData.checked(y, options.sample_weight, table.n_rows)
        names, groups = resolve_features(options.features, table)
        rows = sampled_rows(table.n_rows, options)
        if rows is not None:
            table, row_data = table.take(rows), row_data.take(rows)
    return Dataset(options, table, row_data, names, groups, table.n_rows, rows, given_donors)


@dataclass(eq=False, repr=False)
class Dataset:
    options: Options
    table: Table
    row_data: RowData
    names: list[Hashable]
    groups: list[HostArray]

    n_rows: int
    """The rows that are scored. On a cluster, the table holds only some of them."""

    rows: HostArray | None = None
    """The positions of the rows sampled; None if all are used."""

    given_donors: HostArray | None = None
    """(repeats, rows): another library's shuffles, in place of those of the seed."""

    def __post_init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is kept for devices, or the options that have been applied to the data."""
        options = replace(self.options, features=None, sample_weight=None)
        return type(self), (options, *(getattr(self, each.name) for each in fields(self)[1:]))

    def _keep(self, key: Hashable, device: Device, make: Callable[[], Kept]) -> Kept:
        with self._lock:
            if (key, device) not in self._kept:
                self._kept[key, device] = make()
                device.wait()  # other threads read it on other streams
            kept: Kept = self._kept[key, device]
            return kept

    def labels(self) -> HostArray:
        return self.row_data.labels()

    def targets(self, classes: HostArray | None, device: Device) -> Targets:
        key = "targets", None if classes is None else tuple(classes.tolist())
        return self._keep(key, device, lambda: Targets(self.row_data, classes, device))

    def table_on(self, device: Device, memory: int) -> Table:
        """The table where a device reads it best. Data too large for a GPU stays on the host."""
        table = self.table
        if not isinstance(device, Gpu):
            return self._keep("table", device, table.on_host)
        if table.gpu_index is None and table.n_rows * table.row_bytes > memory // 3:
            return self._kept.get(("table", device), table)  # type: ignore[no-any-return]
        return self._keep("table", device, table.on_gpu)

    def table_for(self, model: Model) -> Table:
        """The table as the user gave it, or on the host for a model that reads nothing else."""
        return self.table_on(Device(), 0) if model.gpu == "never" else self.table

    def shuffles(self, device: Device) -> SharedDonors:
        if self.given_donors is not None:
            return GivenDonors(self.given_donors, device)
        return Shuffles(self.table.n_rows, self.options.n_repeats, self.options.seed, device)

    def donors(self, device: Device, memory: int) -> tuple[Donors, int]:
        """With the bytes that they hold."""
        shuffles, held = self.shuffles(device), 0
        size = 8 * shuffles.n_rows * shuffles.n_repeats
        if size <= min(memory // 8, LARGEST_KEPT_SHUFFLES):
            table = self._keep("shuffles", device, partial(self._whole_table, shuffles, device))
            shuffles, held = GivenDonors(table, device), size
        if not self.options.conditional:
            return shuffles, held
        n_jobs = self.options.n_threads
        strata = self._keep(
            "strata", Device(), lambda: find_strata(self.table, self.groups, n_jobs)
        )
        held += sum(labels.nbytes for labels in strata if labels is not None)
        return WithinStrata(shuffles, strata, device), held + 2 * size

    def _whole_table(self, shuffles: SharedDonors, device: Device) -> Array:
        n_rows, repeats = shuffles.n_rows, np.arange(shuffles.n_repeats)
        if isinstance(device, Gpu) or n_rows * len(repeats) < 50_000:
            return shuffles.table(repeats, slice(0, n_rows))
        table, n_jobs = np.empty((len(repeats), n_rows), np.int64), self.options.n_threads

        def fill(rows: slice) -> None:
            table[:, rows] = shuffles.table(repeats, rows)

        size = min(max(math.ceil(n_rows / n_jobs), 2048), 1 << 16)
        do_all(fill, blocks(n_rows, size), device, n_jobs)
        return table
