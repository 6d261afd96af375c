"""From which size the GPU beats the CPU on host arrays: the evidence for `device="auto"`."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from sklearn.linear_model import Ridge

import gpu_pfi
from benchmarks import models
from benchmarks.gpu.jobs import OPTIONS
from benchmarks.gpu.measure import median_seconds
from benchmarks.gpu.workload import FEATURES, TREES, Workload
from benchmarks.reference import relative_error
from gpu_pfi.backend.arrays import HostArray, to_host

FITTED_ROWS = 10_000
SIZES = (300, 1_000, 3_000, 10_000, 30_000, 100_000)


class Point(NamedTuple):
    model_text: str
    model: Any
    engine: str
    X: HostArray
    y: HostArray

    def measure(self) -> tuple[float, float, float]:
        """Seconds on the CPU, seconds on the GPU, and the gap between their answers."""
        run = partial(gpu_pfi.permutation_importance, self.model, self.X, self.y, **OPTIONS)
        on_cpu, on_gpu = (
            partial(run, metric="mse", engine=self.engine, device=device)
            for device in ("cpu", "cuda")
        )
        expected = on_cpu()
        error = relative_error(on_gpu().importances, expected.importances, expected.baseline)
        return median_seconds(on_cpu), median_seconds(on_gpu), error


def points(work: Workload) -> Iterator[Point]:
    X, y = work.host_X[: max(SIZES)], to_host(work.y[: max(SIZES)])
    narrow = X[:, :6].copy()
    large = copy.deepcopy(work.regressor).set_params(device="cpu")
    small = models.xgboost(100, 3).fit(narrow[:FITTED_ROWS], y[:FITTED_ROWS])
    ridge = Ridge().fit(X[:FITTED_ROWS], y[:FITTED_ROWS])
    small_text = "XGBoost, 100 trees of depth 3, 6 features"
    for text, model, engine, columns, sizes in [
        (f"XGBoost, {TREES} trees of depth 6, {FEATURES} features", large, "forest", X, SIZES),
        (small_text, small, "forest", narrow, SIZES[1::2]),
        (f"Ridge, {FEATURES} features", ridge, "linear", X, SIZES[1::2]),
        (small_text, small, "stacked", narrow, SIZES[:4]),
    ]:
        for rows in sizes:
            if rows <= len(y):
                yield Point(text, model, engine, columns[:rows], y[:rows])
