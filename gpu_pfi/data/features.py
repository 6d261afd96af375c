"""The `features` and `feature_names` options, as names and sets of columns."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data import Table
from gpu_pfi.data.regions import Region, checked_region, is_region
from gpu_pfi.errors import nearest_names
from gpu_pfi.options import is_whole, require


class Columns:
    """Finds a table's columns by name, or by position where no name or key is a whole number.

    `feature_names` are known only here, since the model still gets an array with no names.
    """

    def __init__(self, table: Table, feature_names: Sequence[Hashable] | None = None) -> None:
        self._table, self._named = table, table.named or feature_names is not None
        self.names = table.names if feature_names is None else _checked(feature_names, table)
        self._positions = {name: at for at, name in enumerate(self.names)} if self._named else {}
        self._parts = {key: columns for key, (columns, _) in table.parts.items()}
        self._by_position = not any(map(is_whole, [*self._positions, *self._parts]))

    def is_name(self, value: object) -> bool:
        return _is_in(value, self._positions)

    def is_part(self, value: object) -> bool:
        return _is_in(value, self._parts) and not self.is_name(value)

    def find(self, column: Any, argument: str) -> int:
        if isinstance(column, bool | np.bool_) or not _is_plain(column):
            raise TypeError(
                f"{argument} holds {column!r}, which is not the name or position of a column. "
                'For groups of columns and for regions, pass a dict: {"name": [columns]}.'
            )
        if column in self._positions:
            return self._positions[column]
        if len(part := self._parts.get(column, range(0))) == 1:
            return part[0]
        if part:
            raise ValueError(
                f"{argument} names {column!r}, which is a part of X with {len(part)} columns. Name "
                f"one of them, such as {self.names[part[0]]!r}, or pass the values themselves."
            )
        count = len(self.names)
        if self._by_position and is_whole(column, -count) and column < count:
            return int(column) % count
        hint = f"X has no names, and its positions run from 0 to {count - 1}."
        hint = nearest_names(column, [*(self._parts | self._positions)]) if self._named else hint
        raise ValueError(f"{argument} names {column!r}, which is not a column of X. {hint}")

    def entries(self, given: Any, argument: str) -> list[Any]:
        """What a list holds, or else the one thing that was given."""
        one = isinstance(given, str) or not isinstance(given, Iterable)
        entries = [given] if one or self.is_name(given) or self.is_part(given) else list(given)
        require(bool(entries), argument, given, "at least one column")
        return entries

    def find_group(self, group: Any, argument: str, regions: list[Region] | None) -> list[int]:
        """A region that is no set of columns joins `regions`, which count as further columns."""
        shape = self._table.row_shape
        cell = isinstance(group, tuple) and all(map(is_whole, group)) and not self._parts
        if cell and 1 < len(group) <= len(shape):
            listed = ", ".join(map(str, group))
            raise ValueError(
                f"{argument}={group} could be several columns or an index into a row. Pass "
                f"[{listed}] for the columns, or numpy.s_[{listed}, ...] for the index."
            )
        found: list[int] = []
        for entry in [group] if self._is_region(group) else self.entries(group, argument):
            if self._is_region(entry):
                found += self._find_region(entry, argument, regions)
            else:
                found += self._parts[entry] if self.is_part(entry) else [self.find(entry, argument)]
        return found

    def _is_region(self, value: Any) -> bool:
        if isinstance(value, tuple) and self._named and any(map(self.is_name, [value, *value])):
            return False
        return is_region(value, self._table.row_shape)

    def _find_region(self, index: Any, argument: str, regions: list[Region] | None) -> list[int]:
        if self._parts:
            raise ValueError(
                f"{argument} is a region, which needs X to be one array. Name parts or their "
                "columns, with axis= if those lie along another axis."
            )
        region = checked_region(index, self._table.row_shape or (1,), argument)
        if len(self._table.row_shape) < 2:
            return list(np.arange(len(self.names))[region].ravel())
        if regions is None:
            raise ValueError(
                f"{argument} is a region, which a cluster does not serve. Use "
                "gpu_pfi.permutation_importance on a sample that fits on one machine."
            )
        regions.append(region)
        return [len(self.names) + len(regions) - 1]


def _is_plain(value: object) -> bool:
    """Whether it can be a name. Slices and tensors have hashes, and yet are none."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, Hashable) and not isinstance(value, slice) and not np.ndim(value)  # type: ignore[arg-type]


def _is_in(value: object, names: Mapping[Hashable, Any]) -> bool:
    return bool(names) and not isinstance(value, bool) and _is_plain(value) and value in names


def _checked(names: Sequence[Hashable], table: Table) -> Sequence[Hashable]:
    if table.named and not table.parts and list(names) != list(table.names):
        raise ValueError(
            "feature_names is for arrays, and X has other names of its own. Leave it out, or "
            'report columns under new names with features={"new name": "column"}.'
        )
    if len(names) != len(table.names):
        where = "in all its parts" if table.parts else "along its last axis, or the one in axis="
        raise ValueError(
            f"feature_names has {len(names):,} names, but X has {len(table.names):,} columns "
            f"{where}. Pass one for each."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"feature_names repeats {repeated}. Give each column its own name.")
    return names


def resolve_features(
    features: Any,
    table: Table,
    feature_names: Sequence[Hashable] | None = None,
    regions: list[Region] | None = None,
) -> tuple[list[Hashable], list[HostArray]]:
    """Each feature's name and columns. Without a list to gather them in, regions are refused."""
    if features is None and feature_names is None:
        return list(table.names), list(np.arange(len(table.names))[:, None])
    columns = Columns(table, feature_names)
    if features is None:
        return list(columns.names), list(np.arange(len(table.names))[:, None])
    if isinstance(features, Mapping):
        require(bool(features), "features", features, "at least one group")
        return list(features), [
            np.unique(columns.find_group(group, f"features[{name!r}]", regions))
            for name, group in features.items()
        ]
    found: dict[Hashable, HostArray] = {}
    for entry in columns.entries(features, "features"):
        if columns.is_part(entry) and table.parts[entry][1].row_shape:
            name, group = entry, np.array(table.parts[entry][0])
        else:
            position = columns.find(entry, "features")
            name, group = columns.names[position], np.array([position])
        if name in found:
            raise ValueError(f"features lists {name!r} twice. List each column once.")
        found[name] = group
    return list(found), list(found.values())
