"""CatBoost's binary format: a FlatBuffer of the trees, then one for each table of counts.

Its JSON export is far slower to write and parse, and fails on infinite borders.
A FlatBuffer's fields go by number, and a new release may only add some at the end.
"""

import struct
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import EngineFailure

BORDERS, BUCKETS, BINARIZED_MEAN, FLOAT_MEAN, COUNTER, FEATURE_FREQUENCY = range(6)
"""The kinds of table."""

_NAN_AS_TRUE = 2
_FLOAT_SPLIT, _ONE_HOT_SPLIT, _SLOT = map(np.dtype, ("<i4,<f4", "<i4,<i4", "<u8,<u4"))


class Feature(NamedTuple):
    number: int
    """Floats and categories are each numbered from 0. Dropping unused features leaves gaps."""

    position: int
    name: str
    is_used: bool

    borders: HostArray | None = None
    """None for a category."""

    nan_is_high: bool = False


class Combination(NamedTuple):
    """What a table counts the values of, by the numbers of the features. It names the table."""

    categories: tuple[int, ...]
    float_splits: tuple[tuple[int, float], ...]
    one_hot_splits: tuple[tuple[int, int], ...]
    kind: int
    target: int
    """Which of the model's ways to cut the target into classes it uses."""


class Counter(NamedTuple):
    """`((count + prior) / (total + prior_weight) + shift) * scale`, from a table's entry."""

    combination: Combination
    target_class: int
    prior: float
    prior_weight: float
    shift: float
    scale: float
    borders: HostArray


class Counts(NamedTuple):
    """A hash table with linear probing. An empty slot's key has all bits set."""

    keys: HostArray
    entries: HostArray
    words: HostArray
    """int32: the numbers of one entry after another."""

    denominator: int
    n_classes: int


class StoredModel(NamedTuple):
    floats: list[Feature]
    categories: list[Feature]
    one_hot: list[tuple[int, HostArray]]
    """A category's number, and the hashes that it is compared with."""

    counters: list[Counter]
    tables: dict[Combination, Counts]

    splits: HostArray
    """For each level of a symmetric tree, or each node of another: a position among the borders
    of the floats, then the one-hot values, then the borders of the counters."""

    sizes: HostArray
    """How many splits each tree has."""

    leaves: HostArray
    """float64 (leaves, outputs)."""

    steps: HostArray
    """(nodes, 2): how far on each child is, or 0 for the node's own leaf. Empty if symmetric."""

    leaf_of_node: HostArray


def parse(data: bytes) -> StoredModel:
    if data[:4] != b"CBM1":
        raise EngineFailure("the model is stored in an unknown format")
    core = _Record.pointed_to(data, 8)
    trees = core.record(1)
    n_outputs = trees.number(0, "<i")
    counters = list(map(_counter, trees.records(7)))
    return StoredModel(
        floats=list(map(_float_feature, trees.records(5))),
        categories=list(map(_category_feature, trees.records(4))),
        one_hot=[(each.number(0, "<i", -1), each.array(1, "<i4")) for each in trees.records(6)],
        counters=counters,
        tables=_tables(data, 8 + _word(data, 4)) if counters else {},
        splits=trees.array(1, "<i4"),
        sizes=trees.array(2, "<i4"),
        leaves=trees.array(8, "<f8").reshape(-1, n_outputs),
        steps=trees.array(10, "<u4").view("<u2").reshape(-1, 2),
        leaf_of_node=trees.array(11, "<u4") // n_outputs,
    )


def _word(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 4], "little")


class _Record:
    """What FlatBuffers calls a table. It leaves out a field that has its default value."""

    def __init__(self, data: bytes, at: int) -> None:
        layout = at - struct.unpack_from("<i", data, at)[0]
        n_fields = struct.unpack_from("<H", data, layout)[0] // 2 - 2
        offsets = struct.unpack_from(f"<{n_fields}H", data, layout + 4)
        self._data = data
        self._places = {field: at + offset for field, offset in enumerate(offsets) if offset}

    @classmethod
    def pointed_to(cls, data: bytes, at: int) -> Self:
        return cls(data, at + _word(data, at))

    def number(self, field: int, form: str, default: float = 0) -> Any:
        at = self._places.get(field)
        return default if at is None else struct.unpack_from(form, self._data, at)[0]

    def record(self, field: int) -> Self:
        return self.pointed_to(self._data, self._places[field])

    def records(self, field: int) -> list[Self]:
        start, count = self._vector(field)
        return [self.pointed_to(self._data, start + 4 * number) for number in range(count)]

    def array(self, field: int, dtype: Any) -> HostArray:
        start, count = self._vector(field)
        return np.frombuffer(self._data, dtype, count, start)

    def text(self, field: int) -> str:
        return self.array(field, np.uint8).tobytes().decode()

    def _vector(self, field: int) -> tuple[int, int]:
        if (at := self._places.get(field)) is None:
            return 0, 0
        at += _word(self._data, at)
        return at + 4, _word(self._data, at)


def _float_feature(record: _Record) -> Feature:
    number, position = record.number(1, "<i", -1), record.number(2, "<i", -1)
    borders = record.array(3, "<f4").copy()  # A view would keep the whole model's bytes alive.
    nan_is_high = bool(record.number(0, "?")) and record.number(5, "b") == _NAN_AS_TRUE
    return Feature(number, position, record.text(4), len(borders) > 0, borders, nan_is_high)


def _category_feature(record: _Record) -> Feature:
    number, position = record.number(0, "<i", -1), record.number(1, "<i", -1)
    return Feature(number, position, record.text(2), record.number(3, "?", True))


def _combination(record: _Record) -> Combination:
    parts = record.record(0)
    return Combination(
        tuple(parts.array(0, "<i4").tolist()),
        tuple(parts.array(1, _FLOAT_SPLIT).tolist()),
        tuple(parts.array(2, _ONE_HOT_SPLIT).tolist()),
        record.number(1, "b"),
        record.number(2, "<i"),
    )


def _counter(feature: _Record) -> Counter:
    record = feature.record(0)
    return Counter(
        _combination(record.record(0)),
        target_class=record.number(1, "<i"),
        prior=record.number(2, "<f"),
        prior_weight=record.number(3, "<f", 1),
        shift=record.number(4, "<f"),
        scale=record.number(5, "<f", 1),
        borders=feature.array(1, "<f4"),
    )


def _tables(data: bytes, at: int) -> dict[Combination, Counts]:
    """Their number comes first, and then each after its size."""
    tables, count, at = {}, _word(data, at), at + 4
    for _ in range(count):
        record = _Record.pointed_to(data, at + 4)
        slots, words = record.array(1, np.uint8).view(_SLOT), record.array(2, np.uint8).view("<i4")
        tables[_combination(record.record(0))] = Counts(
            slots["f0"], slots["f1"], words, record.number(3, "<i"), record.number(4, "<i")
        )
        at += 4 + _word(data, at)
    return tables
