"""The user's data, checked once and kept in the forms that each device needs."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gpu_pfi.backend.allocators import unpooled
from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device, Gpu, device_of
from gpu_pfi.backend.memory import Budget
from gpu_pfi.data import Table, as_table
from gpu_pfi.data.features import Columns, resolve_features
from gpu_pfi.data.partition import all_differ, all_equal
from gpu_pfi.data.regions import Region, with_regions
from gpu_pfi.data.targets import RowData, Targets, Unscorable
from gpu_pfi.options import Options

Kept = TypeVar("Kept")


@dataclass(eq=False, repr=False)
class Dataset:
    """X, the values that go with each row, and the features to shuffle. Threads may share it."""

    options: Options
    table: Table
    row_data: RowData
    names: list[Hashable]
    groups: list[HostArray]
    """Each feature's name, and its columns in the table."""

    n_rows: int
    """The rows that are scored. On a cluster, the table holds only some of them."""

    rows: HostArray | None = None
    """The positions of the rows sampled; None if all are used."""

    given_donors: HostArray | None = None
    """(repeats, rows): another library's shuffles, in place of those of the seed."""

    def __post_init__(self) -> None:
        check_enough_rows(self.n_rows)
        self._kept: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    @staticmethod
    def checked(X: Any, y: Any, options: Options) -> "Dataset":
        """All of the user's rows, paired by position."""
        table = as_table(X, y, options.axis)
        with device_of(table.gpu_index).active():
            if (position := target_column(y, table, options.feature_names)) is not None:
                table, y = table.drop(position), table.column(position)
                if (given := options.feature_names) is not None:
                    kept = [*given[:position], *given[position + 1 :]]
                    options = replace(options, feature_names=kept)
            check_enough_rows(table.n_rows)
            row_data = RowData.checked(y, options.sample_weight, table.n_rows).with_some_weight()
            row_data = row_data.with_options(options)
        _check_donors(row_data)
        if row_data.clusters is not None and all_equal(row_data.clusters):
            raise ValueError(
                "clusters has the same label in every row, and one cluster shows nothing of how "
                "clusters differ. Pass each row's own customer, query or the like, or leave it out."
            )
        regions: list[Region] = []
        names, groups = resolve_features(options.features, table, options.feature_names, regions)
        return Dataset(options, with_regions(table, regions), row_data, names, groups, table.n_rows)

    def take(self, rows: HostArray) -> "Dataset":
        with device_of(self.table.gpu_index).active():
            table, row_data = self.table.take(rows), self.row_data.take(rows)
            if row_data.weights is not None and not row_data.weights.any():
                raise Unscorable("sample_weight is 0 in all the rows chosen. Choose more rows.")
        taken = replace(self, table=table, row_data=row_data, n_rows=len(rows))
        _check_donors(row_data)
        return taken

    def keep(self, key: Hashable, device: Device, make: Callable[[], Kept]) -> Kept:
        """What `make` returns, which is made once for each key and device."""
        with self._lock:
            if (key, device) not in self._kept:
                self._kept[key, device] = make()
                device.wait()  # Other threads read it on other streams.
            kept: Kept = self._kept[key, device]
            return kept

    def labels(self) -> HostArray:
        return self.row_data.labels()

    def targets(self, classes: HostArray | None, device: Device) -> Targets:
        key = "targets", None if classes is None else tuple(classes.tolist())
        return self.keep(key, device, lambda: Targets(self.row_data, classes, device))

    def table_on_host(self) -> Table:
        return self.keep("table", Device(), self.table.on_host)

    def table_on(self, device: Device, budget: Budget) -> Table:
        """The table where a device reads it best. If a copy is too large, it stays as it is."""
        table = self.table
        if not isinstance(device, Gpu):
            return self.table_on_host()
        size, can_stay = table.bytes_on(device.index), table.gpu_index in (None, device.index)
        if can_stay and size > budget.spare and ("table", device) not in self._kept:
            return table
        with unpooled(device.xp):
            moved = self.keep("table", device, table.on_gpu)
        if moved is not table and not budget.try_reserve(size):
            budget.reserve(size)
        return moved


def take_out_target(X: Any, y: Any) -> tuple[Table, Any]:
    """Where y names a column of X, return the table without it, and its values."""
    table = as_table(X)
    position = target_column(y, table)
    return (table, y) if position is None else (table.drop(position), table.column(position))


def target_column(
    y: Any, table: Table, feature_names: Sequence[Hashable] | None = None
) -> int | None:
    """The position of the column that y names; None if y is the targets themselves."""
    if not isinstance(y, str | int | tuple):
        return None
    columns = Columns(table, feature_names)
    return columns.find(y, "y") if isinstance(y, str) or columns.is_name(y) else None


def _check_donors(row_data: RowData) -> None:
    if row_data.within is not None and all_differ(row_data.within):
        raise Unscorable(
            f"within has another label in each of the {len(row_data.within):,} rows, so nothing "
            "can be shuffled. Pass labels that rows share, such as days in place of times."
        )


def check_enough_rows(n_rows: int) -> None:
    if n_rows < 2:
        raise Unscorable(f"X has {n_rows} rows, and shuffling needs at least 2.")
