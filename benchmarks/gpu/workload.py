"""Data and models for the GPU jobs: made on the device, once, and only if a job asks."""

from functools import cached_property
from typing import Any

import cupy

from benchmarks import data, models
from gpu_pfi.backend.arrays import Array, HostArray, to_host

FEATURES = 100
TREES = 300
MOST_FITTED_ROWS = 200_000


class Workload:
    def __init__(self, rows: int) -> None:
        random = cupy.random.default_rng(0)
        self.X = random.standard_normal((rows, FEATURES), dtype=cupy.float32)
        self.y = data.signal(self.X) + data.NOISE * random.standard_normal(rows, dtype=cupy.float32)
        self.labels = (self.y > 0).astype(cupy.int32)

    @cached_property
    def host_X(self) -> HostArray:
        return to_host(self.X)

    @cached_property
    def regressor(self) -> Any:
        return self._fit(models.xgboost(TREES, 6, device="cuda"), self.y)

    @cached_property
    def classifier(self) -> Any:
        return self._fit(models.xgboost(TREES, 6, classify=True, device="cuda"), self.labels)

    def _fit(self, model: Any, y: Array) -> Any:
        return model.fit(self.X[:MOST_FITTED_ROWS], y[:MOST_FITTED_ROWS])
