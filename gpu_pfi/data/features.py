"""The `features` option, as names and sets of columns."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data import Table
from gpu_pfi.errors import nearest_names
from gpu_pfi.options import is_whole, require


class Columns:
    """Finds a table's columns by name, or by position where no name is a whole number."""

    def __init__(self, table: Table) -> None:
        self._names, self._named = table.names, table.named
        self._positions = {name: at for at, name in enumerate(table.names)} if table.named else {}
        self._by_position = not any(map(is_whole, self._positions))

    def is_name(self, value: object) -> bool:
        if isinstance(value, tuple):
            return all(isinstance(part, Hashable) for part in value) and value in self._positions
        return isinstance(value, Hashable) and value in self._positions

    def find(self, column: Any, argument: str) -> int:
        if isinstance(column, bool | np.bool_) or not isinstance(column, Hashable):
            raise TypeError(
                f"{argument} holds {column!r}, which is not the name or position of a column. "
                'For groups of columns, pass a dict: {"name": [columns]}.'
            )
        if column in self._positions:
            return self._positions[column]
        count = len(self._names)
        if self._by_position and is_whole(column, -count) and column < count:  # type: ignore[operator]
            return int(column) % count  # type: ignore[call-overload, no-any-return]
        hint = f"X has no names, and its positions run from 0 to {count - 1}."
        hint = nearest_names(column, self._names) if self._named else hint
        raise ValueError(f"{argument} names {column!r}, which is not a column of X. {hint}")

    def find_all(self, columns: Any, argument: str) -> list[int]:
        one = isinstance(columns, str) or not isinstance(columns, Iterable) or self.is_name(columns)
        found = [self.find(column, argument) for column in ([columns] if one else columns)]
        require(bool(found), argument, columns, "at least one column")
        return found


def resolve_features(features: Any, table: Table) -> tuple[list[Hashable], list[HostArray]]:
    if features is None:
        return list(table.names), list(np.arange(len(table.names))[:, None])
    columns = Columns(table)
    if isinstance(features, Mapping):
        require(bool(features), "features", features, "at least one group")
        groups = [columns.find_all(each, f"features[{name!r}]") for name, each in features.items()]
        return list(features), [np.unique(group) for group in groups]
    found = columns.find_all(features, "features")
    if len(set(found)) < len(found):
        twice = next(at for at in found if found.count(at) > 1)
        raise ValueError(f"features lists {table.names[twice]!r} twice. List each column once.")
    return [table.names[at] for at in found], list(np.array(found)[:, None])
