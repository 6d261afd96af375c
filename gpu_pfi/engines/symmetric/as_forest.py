"""Trees with counters that are not symmetric, on the forest engine.

CatBoost makes combinations only along the levels of a symmetric tree. So each counter here belongs
to one category, and is one more column of it.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.engines.base import Job
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.symmetric.located import LocatedEngine
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import Forest
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.readers.catboost.counters import CounterTrees
from gpu_pfi_kernels.symmetric import with_part


class _WithCounters:
    """An encoder of the model's features, and then of its counters."""

    def __init__(self, form: CounterTrees) -> None:
        if any(len(table.parts) > 1 for table in form.tables):
            raise Unsupported("its trees are not symmetric, yet it counts combinations of columns")
        self._encode, self._tables = form.encode, form.tables
        self._features = np.arange(len(form.encode.features))
        counted = [table.parts[0, 0] for table in form.tables for _ in table.bins]
        self._origins = np.array([*self._features, *counted])
        self._orders = [np.argsort(table.keys) for table in form.tables]

    def positions(self, rows: Any) -> HostArray:
        return np.asarray(self._encode.positions(rows)[self._origins])

    def __call__(self, rows: Any, columns: HostArray) -> HostArray:
        features = self._encode(rows, self._features).T
        made = list(features)
        for table, order in zip(self._tables, self._orders, strict=True):
            hashes = features[table.parts[0, 0]].astype(np.int64)
            keys = with_part(np.uint64(0), hashes.view(np.uint64))
            slots = order[np.searchsorted(table.keys, keys, sorter=order)]
            # An empty slot has the largest key.
            made.extend(table.bins[:, np.where(table.keys[slots] == keys, slots, order[-1])])
        return np.array([made[column] for column in columns], float).reshape(-1, len(rows)).T


class CounterForestEngine(ForestEngine, LocatedEngine):
    """In this order, the features' columns are located before the forest engine reads them."""

    def __init__(self, job: Job, parsed: ParsedModel) -> None:
        form, inner = parsed.form, copy(parsed)
        assert isinstance(form, CounterTrees) and isinstance(form.trees, Forest)
        job.budget.reserve(sum(2 * table.keys.nbytes + table.bins.nbytes for table in form.tables))
        inner.form = replace(form.trees, encode=_WithCounters(form))
        super().__init__(job, inner)
