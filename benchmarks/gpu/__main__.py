"""Time the GPU jobs beside tuned CuPy and torch loops, and check their answers."""

import sys
import time

import cupy

from benchmarks.case import REPEATS
from benchmarks.gpu import bandwidth, sweep
from benchmarks.gpu.jobs import ALL_PAIRS_ROWS, JOBS, Row
from benchmarks.gpu.workload import Workload
from benchmarks.report import Report, duration, goal, make_parser, size, times

NOTES = f"""
Whole warm calls with {REPEATS} repeats, synchronised: the median of 5, or of fewer after 1 s.
The ratio is the rival's time over ours, both with the data on the device. Peak memory is what CuPy
and torch allocate during a separate, untimed call; it leaves out the data and XGBoost's buffers.
The error is the largest gap from the loop, as a share of the scores; for exact values, from all
pairs of {ALL_PAIRS_ROWS} rows; in the sweep, between the devices."""
LATE = "not run: out of time"


def describe_gpu() -> str:
    runtime = cupy.cuda.runtime
    card = runtime.getDeviceProperties(runtime.getDevice())
    major, minor = divmod(runtime.runtimeGetVersion() // 10, 100)
    memory = card["totalGlobalMem"] / 2**30
    return f"{card['name'].decode()}, {memory:.0f} GiB, CUDA {major}.{minor}."


def write_row(report: Report, name: str, row: Row) -> None:
    report.row(
        name,
        row.work,
        duration(row.ours.seconds),
        duration(row.ours.host_seconds),
        f"{duration(row.rival.seconds)} ({row.rival.name})",
        times(row.rival.seconds / row.ours.seconds),
        row.target,
        row.ours.result.engine,
        size(row.ours.peak_bytes),
        report.verdict(row.error),
    )


def write_bandwidth(report: Report, work: Workload) -> None:
    report.table("step", "TB/s", "share of the copy's", "target")
    rates = dict(bandwidth.rates(work))
    for step, rate in rates.items():
        share = rate / rates["copy"]
        target = "" if step == "copy" else goal("70%", share >= 0.7)
        report.row(step, f"{rate / 1e12:.2f}", f"{share:.0%}", target)


def write_sweep(report: Report, work: Workload, deadline: float) -> None:
    report.table("model", "engine", "rows", "cpu", "cuda", "ratio", "error")
    for point in sweep.points(work):
        if time.monotonic() > deadline:
            report.row("the rest", LATE)
            return
        with report.attempt(point.model_text):
            cpu, cuda, error = point.measure()
            figures = (duration(cpu), duration(cuda), times(cpu / cuda), report.verdict(error))
            report.row(point.model_text, point.engine, f"{len(point.y):,}", *figures)


def main() -> int:
    parser = make_parser(__doc__, [*JOBS, "bandwidth", "sweep"])
    parser.add_argument("--rows", type=float, default=1, metavar="FACTOR", help="multiply the rows")
    parser.add_argument("--seconds", type=float, default=80, help="start nothing after this long")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    chosen = options.jobs or [*JOBS, "bandwidth", "sweep"]

    report = Report(options.output)
    report.write(describe_gpu())
    work = Workload(round(1_000_000 * options.rows))
    if names := [name for name in chosen if name in JOBS]:
        timings = ("from the device", "from the host", "rival", "ratio", "target")
        report.table("job", "work", *timings, "engine", "peak GPU memory", "error")
    for name in names:
        if time.monotonic() > deadline:
            report.row(name, LATE)
            continue
        with report.attempt(name):
            write_row(report, name, JOBS[name](work))
    if "bandwidth" in chosen:
        with report.attempt("bandwidth"):
            write_bandwidth(report, work)
    if "sweep" in chosen:
        with report.attempt("sweep"):
            write_sweep(report, work, deadline)
    report.write(NOTES)
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
