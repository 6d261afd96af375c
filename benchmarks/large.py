"""Data that does not fit the memory limit: a long memory map, and a wide table."""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case
from benchmarks.jobs import JOBS
from benchmarks.measure import MEMORY_NOTE, peak_bytes, timed
from benchmarks.report import Report, duration, goal, make_parser, size, times

LIMIT = 1 << 30
PARTS = "mse", "auc", "ratio", "wide"
RATIO_ROWS, RATIO_LIMIT = 2_000_000, 1 << 28


def lengthened(case: Case, n_rows: int, path: Path) -> Case:
    """The case's rows, drawn with replacement, in a read-only memory map."""
    rows = np.random.default_rng(0).integers(len(case.y), size=n_rows)
    with path.open("wb") as file:
        for part in np.array_split(rows, 100):
            case.X[part].tofile(file)
    X = np.memmap(path, case.X.dtype, "r", shape=(n_rows, case.X.shape[1]))
    return replace(case, X=X, y=case.y[rows])


def measure(report: Report, name: str, case: Case, **options: object) -> float:
    def call() -> object:
        return case.run(memory_limit=LIMIT, **options)

    peak = peak_bytes(call)  # this call also warms the kernels and the file's pages
    seconds, _ = timed(call)
    shape = f"{case.X.shape[0]:,} x {case.X.shape[1]:,}"
    report.row(name, shape, duration(seconds), size(peak), goal(size(LIMIT), peak <= LIMIT))
    return seconds


def auc_beside_mse(report: Report, n_rows: int, folder: str) -> float:
    """All features, under a limit that grows with the rows. Returns AUC's time over the MSE's."""
    limit, seconds = RATIO_LIMIT * n_rows // RATIO_ROWS, []
    for job in "boosted", "auc":
        case = lengthened(JOBS[job].prepare(), n_rows, Path(folder, f"ratio-{job}.bin"))
        call = partial(case.run, memory_limit=limit)
        call(n_samples=1000)  # Loading the kernels would otherwise count towards the peak.
        # Four features fill the memory as all do, and warm the file's pages.
        peak = peak_bytes(partial(call, features=range(4)) if job == "auc" else call)
        seconds.append(timed(call)[0])
        shape, kept = f"{n_rows:,} x {case.X.shape[1]:,}", goal(size(limit), peak <= limit)
        report.row(f"{job}, memory map", shape, duration(seconds[-1]), size(peak), kept)
    return seconds[1] / seconds[0]


def main() -> int:
    parser = make_parser(__doc__, PARTS)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the longer memory map")
    parser.add_argument("--ratio-rows", type=int, default=RATIO_ROWS, help="of the job ratio")
    options = parser.parse_args()
    report, chosen, seconds = Report(options.output), options.jobs or PARTS, []
    report.table("job", "shape", "time", "peak memory", "limit")
    with tempfile.TemporaryDirectory() as folder:
        for n_rows in (options.rows // 10, options.rows) if "mse" in chosen else ():
            case = lengthened(JOBS["boosted"].prepare(), n_rows, Path(folder, f"{n_rows}.bin"))
            seconds.append(measure(report, "boosted, memory map", case))
        if "auc" in chosen:
            case = lengthened(JOBS["auc"].prepare(), options.rows, Path(folder, "auc.bin"))
            measure(report, "auc, memory map, one feature", case, features=[0])
        ratio = auc_beside_mse(report, options.ratio_rows, folder) if "ratio" in chosen else None
    if "wide" in chosen:
        wide = JOBS["boosted"].scaled(rows=0.2, features=200, trees=0.1).prepare()
        measure(report, "boosted, 30 trees", wide)
    if seconds:
        growth = seconds[1] / seconds[0]
        limit = goal("12x", growth <= 12)
        report.write(f"\nTen times the rows take {times(growth)} the time. The limit is {limit}.")
    if ratio:
        limit = goal("10x", ratio <= 10)
        report.write(f"\nAUC takes {times(ratio)} the time of the MSE. The limit is {limit}.")
    report.write(MEMORY_NOTE)
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
