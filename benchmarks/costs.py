"""What options and ten times each size cost, in time and memory, relative to job `boosted`."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import gpu_pfi
from benchmarks.jobs import JOBS, REPEATS, Case, Job, add_scale_options
from benchmarks.measure import MEMORY_NOTE, median_seconds, peak_bytes
from benchmarks.reference import error_against_loop
from benchmarks.report import Report, duration, goal, make_parser, size, times

LIMITS = {"exact": 2, "confidence=0.95": 1.5, "ten subgroups": 2}


def variants(job: Job, case: Case) -> Iterator[tuple[str, Case, Callable[[], object]]]:
    yield "exact", case, partial(case.run, n_repeats="exact")
    yield "confidence=0.95", case, partial(case.run, confidence=0.95)
    labels = np.random.default_rng(0).integers(10, size=len(case.y))
    arguments = (case.model, case.X, case.y, labels)
    yield "ten subgroups", case, partial(gpu_pfi.compare_subgroups, *arguments, **case.options)
    yield "ten times the repeats", case, partial(case.run, n_repeats=10 * REPEATS)
    for dimension in ("rows", "features", "trees"):
        larger = job.scaled(**{dimension: 10}).prepare()
        yield f"ten times the {dimension}", larger, larger.run


def main() -> int:
    parser = make_parser(__doc__)
    add_scale_options(parser)
    options = parser.parse_args()
    job = JOBS["boosted"].scaled(options.rows, options.features, options.trees)
    plain = job.prepare()

    report = Report(options.output)
    report.table("call", "time", "relative", "limit", "peak memory", "relative", "error")
    verdict = report.verdict(error_against_loop(plain, plain.run()))
    plain_seconds, plain_memory = median_seconds(plain.run), peak_bytes(plain.run)
    report.row("plain", duration(plain_seconds), "1x", "", size(plain_memory), "1x", verdict)
    for name, case, call in variants(job, plain):
        with report.attempt(name):
            result = call()
            seconds, memory = median_seconds(call), peak_bytes(call)
            cost, limit = seconds / plain_seconds, LIMITS.get(name)
            report.row(
                name,
                duration(seconds),
                times(cost),
                goal(times(limit), cost <= limit) if limit else "",
                size(memory),
                times(memory / plain_memory),
                report.verdict(error_against_loop(case, result))
                if isinstance(result, gpu_pfi.Result) and not result.exact
                else "not checked",
            )
    report.write(f"\nThe plain call: {plain.work}; {REPEATS} repeats.\n{MEMORY_NOTE}")
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
