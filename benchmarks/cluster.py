"""One and two Dask workers against no cluster, on one thread each, and the bytes that move."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask.array as da
from distributed import Client, LocalCluster, wait

from benchmarks.case import REPEATS, Case
from benchmarks.jobs import JOBS, add_scale_options
from benchmarks.measure import median_seconds
from benchmarks.reference import relative_error
from benchmarks.report import Report, duration, goal, make_parser, size, times
from gpu_pfi.integrations.dask import permutation_importance

MORE_ROWS = 20
PARTITIONS = 8
TARGETS = {1: 1 / 1.3, 2: 1.4}
"""The MSE's speed-up with so many workers."""

CALLS: dict[str, tuple[str, dict[str, Any]]] = {
    "mse": ("boosted", {}),
    "auc": ("auc", {}),
    "exact mse": ("boosted", {"n_repeats": "exact"}),
}


@contextmanager
def started(n_workers: int) -> Iterator[Client]:
    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def place(client: Client, values: Any) -> Any:
    """A Dask array whose partitions are dealt out to the workers in turn."""
    workers, step = list(client.nthreads()), math.ceil(len(values) / PARTITIONS)
    parts = []
    for number, start in enumerate(range(0, len(values), step)):
        part, worker = values[start : start + step], workers[number % len(workers)]
        sent = client.scatter(part, workers=[worker], hash=False)
        wait(sent)
        parts.append(da.from_delayed(sent, part.shape, part.dtype))
    return da.concatenate(parts)


def bytes_moved(client: Client, call: Callable[[], object]) -> int:
    """What the workers send during a call: to each other, and a little to the client."""

    def so_far() -> int:
        counts = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return int(sum(counts.values()))

    before = so_far()
    call()
    return so_far() - before


def bytes_calculated(case: Case, exact: bool, n_workers: int) -> float:
    """Each row goes to every other worker once, as a byte for each bin. For AUC each float32 score
    goes to the worker that ranks its variant."""
    n_rows, n_features = case.X.shape
    rows = 0 if exact else n_workers * n_rows * n_features
    scores = 4 * n_rows * (1 + n_features * REPEATS) if case.metric == "auc" else 0
    return float((rows + scores) * (n_workers - 1) / n_workers)


def main() -> int:
    parser = make_parser(__doc__)
    add_scale_options(parser)
    options = parser.parse_args()
    scale = MORE_ROWS * options.rows, options.features, options.trees
    cases = {job: JOBS[job].scaled(*scale).prepare() for job in ("boosted", "auc")}

    report = Report(options.output)
    report.table("call", "workers", "time", "speed-up", "moved", "calculated", "error")
    expected = {}
    local: dict[str, float] = {}
    for name, (job, changed) in CALLS.items():
        alone = partial(cases[job].run, n_jobs=1, **changed)
        expected[name] = alone()
        local[name] = median_seconds(alone, runs=3)
        report.row(name, "no cluster", duration(local[name]))
    for n_workers in (1, 2):
        with started(n_workers) as client:
            for name, (job, changed) in CALLS.items():
                with report.attempt(name):
                    case, right = cases[job], expected[name]
                    given = case.model, place(client, case.X), place(client, case.y)
                    call = partial(
                        permutation_importance, *given, client=client, **case.options | changed
                    )
                    error = relative_error(call().importances, right.importances, right.baseline)
                    seconds = median_seconds(call, runs=3)
                    speed_up = local[name] / seconds
                    report.row(
                        name,
                        str(n_workers),
                        duration(seconds),
                        goal(times(speed_up), name != "mse" or speed_up >= TARGETS[n_workers]),
                        size(bytes_moved(client, call)),
                        size(bytes_calculated(case, right.exact, n_workers)),
                        report.verdict(error),
                    )
    report.write(
        f"\nThe calls: {cases['boosted'].work}; {cases['auc'].work}; {REPEATS} repeats. X takes "
        f"{size(cases['boosted'].X.nbytes)} in {PARTITIONS} partitions, which are on the workers "
        "before the clock starts. Speed-ups and errors are against the call with no cluster, on "
        "one thread. The calculation leaves out y and the histograms."
    )
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
