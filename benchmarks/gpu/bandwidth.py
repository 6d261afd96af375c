"""The memory-bound steps, beside a plain copy on the same GPU."""

from collections.abc import Callable, Iterator
from functools import partial

import cupy

from benchmarks.gpu.measure import median_seconds
from benchmarks.gpu.workload import Workload
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.data import as_table
from gpu_pfi.data.targets import RowData, Targets
from gpu_pfi.metrics.catalogue import BY_NAME

VARIANTS = 1000
QUEUED = 10


def rates(work: Workload) -> Iterator[tuple[str, float]]:
    """Each step with the bytes that it must read and write in a second. The copy is first."""
    n_rows, device = len(work.y), Gpu(cupy.cuda.Device().id)
    rows = slice(0, n_rows)
    predictions = cupy.random.default_rng(0).random((VARIANTS, 1, n_rows), dtype=cupy.float32)

    def rate(n_bytes: int, call: Callable[[], object]) -> float:
        def queue() -> None:  # so that the GPU does not wait for Python
            for _ in range(QUEUED):
                call()

        call()
        return QUEUED * n_bytes / median_seconds(queue)

    size, copy = predictions.nbytes, cupy.empty_like(predictions)
    yield "copy", rate(2 * size, partial(copy.data.copy_from_device_async, predictions.data, size))
    yield "filling a stack", rate(2 * work.X.nbytes, partial(as_table(work.X).stack, rows))
    for weights in (None, cupy.ones(n_rows)):
        targets = Targets(RowData.checked(work.y, weights, n_rows), None, device)
        scorer = BY_NAME["mse"].build(BY_NAME["mse"], targets, "value")
        sums = partial(scorer.sums, predictions, rows)  # type: ignore[attr-defined]
        yield "mse" if weights is None else "mse, weighted", rate(predictions.nbytes, sums)
