"""The flat form of a CatBoost model with categories.

A counter is a statistic of the training rows that share a row's value of a category, or of a
combination of categories and splits. The trees test whole numbers, in these columns: the bins of
the numeric features, the hashes of the categories, and then the bins of each table's counters.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import Forest, Head
from gpu_pfi.models.readers.catboost import binary
from gpu_pfi.models.readers.catboost.binary import Counter, Counts, Feature, StoredModel
from gpu_pfi.models.readers.catboost.encoding import BinsAndHashes

_HIGHEST = 2**31 - 1


class CounterTable(NamedTuple):
    parts: HostArray
    """int32 (parts, 3): the tests whose answers are hashed into a key. A part with an empty range
    stands for the column's own value."""

    keys: HostArray
    """uint64 (slots,): a power of two of them, probed linearly. An empty one has all bits set."""

    bins: HostArray
    """uint16 (counters, slots). An empty slot has those of a value that training never saw."""


class SymmetricTrees(NamedTuple):
    tests: HostArray
    """int32 (levels, 3): a column, and the lowest and the highest value that pass. A tree's level
    d gives bit d of the number of its leaf."""

    depths: HostArray

    leaves: HostArray
    """float64 (leaves, outputs)."""


@dataclass(frozen=True)
class CounterTrees:
    trees: SymmetricTrees | Forest
    tables: list[CounterTable]
    base: HostArray
    head: Head
    encode: BinsAndHashes


def tests_and_tables(
    stored: StoredModel, features: list[Feature]
) -> tuple[HostArray, list[CounterTable]]:
    """The test of each split that `stored.splits` may name, and the tables. `features` are the
    encoded columns."""
    floats, categories = {}, {}
    for column, feature in enumerate(features):
        if feature.borders is None:
            categories[feature.number] = column
        else:
            floats[feature.number] = column, feature.borders.tolist()
    sharing = defaultdict(list)
    for number, counter in enumerate(stored.counters):
        sharing[counter.combination].append(number)

    tables, column_of = [], dict[int, int]()
    for combination, numbers in sharing.items():
        column_of |= {n: len(features) + len(column_of) + at for at, n in enumerate(numbers)}
        parts = [(categories[number], 1, 0) for number in combination.categories]
        for number, border in combination.float_splits:
            column, borders = floats[number]
            parts.append((column, borders.index(border) + 1, _HIGHEST))
        parts += [(categories[number], code, code) for number, code in combination.one_hot_splits]
        counts = stored.tables[combination]
        bins = np.stack([_bins(stored.counters[number], counts) for number in numbers])
        tables.append(CounterTable(np.array(parts, np.int32), counts.keys.copy(), bins))

    def above(column: int, n_borders: int) -> list[tuple[int, int, int]]:
        return [(column, low, _HIGHEST) for low in range(1, n_borders + 1)]

    tests = [test for column, borders in floats.values() for test in above(column, len(borders))]
    for number, codes in stored.one_hot:
        tests += [(categories[number], code, code) for code in codes.tolist()]
    for number, counter in enumerate(stored.counters):
        tests += above(column_of[number], len(counter.borders))
    return np.array(tests, np.int32).reshape(-1, 3), tables


def _bins(counter: Counter, counts: Counts) -> HostArray:
    """The counter's bin in each slot. Every step rounds to float32, as CatBoost's do."""
    kind, target = counter.combination.kind, counter.target_class
    width = {binary.BORDERS: counts.n_classes, binary.BUCKETS: counts.n_classes}.get(kind, 1)
    width += kind in (binary.BINARIZED_MEAN, binary.FLOAT_MEAN)
    # A last entry of zeros serves the empty slots.
    words = np.concatenate([counts.words, np.zeros(width, np.int32)]).reshape(-1, width).T
    if kind in (binary.BINARIZED_MEAN, binary.FLOAT_MEAN):
        count, total = words[0].view(np.float32), words[1]
    elif kind in (binary.COUNTER, binary.FEATURE_FREQUENCY):
        count, total = words[0], counts.denominator
    elif kind == binary.BUCKETS:
        count, total = words[target], sum(words)
    elif kind == binary.BORDERS:
        count, total = words[1] if width == 2 else sum(words[target + 1 :]), sum(words)
    else:
        raise Unsupported("the model has an unknown kind of counter")
    with np.errstate(all="ignore"):
        ratio = (np.float32(count) + np.float32(counter.prior)) / (
            np.float32(total) + np.float32(counter.prior_weight)
        )
        values = (ratio + np.float32(counter.shift)) * np.float32(counter.scale)
    bins = (np.searchsorted(counter.borders, values) * (values == values)).astype(np.uint16)
    is_empty = counts.keys == np.iinfo(np.uint64).max
    return np.asarray(bins[np.where(is_empty, len(bins) - 1, counts.entries)])
