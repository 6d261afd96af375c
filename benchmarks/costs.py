"""What options and ten times each size cost, in time and memory, relative to job `boosted`."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import gpu_pfi
from benchmarks.case import REPEATS, Case, Job, describe
from benchmarks.jobs import JOBS, add_scale_options
from benchmarks.measure import MEMORY_NOTE, in_turns, median_seconds, peak_bytes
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


def report_parts(report: Report) -> None:
    """What a group adds to single columns, and a wrapper to the calls on its parts."""
    report.table("call", "time", "compared with", "time", "relative", "limit")

    def compare(
        name: str, call: Callable[[], object], other: str, parts: list[Case], limit: float
    ) -> None:
        seconds, *of_parts = in_turns(call, *(part.run for part in parts))
        apart = sum(of_parts)
        cost = seconds / apart
        verdict = goal(times(limit), cost <= limit)
        report.row(name, duration(seconds), other, duration(apart), times(cost), verdict)

    singles = JOBS["boosted"].scaled(features=0.5).prepare()
    features = {"pair": [0, 1]} | {str(column): [column] for column in range(2, 50)}
    paired = partial(singles.run, features=features)
    compare("48 columns and a pair", paired, "50 columns", [singles], 2)
    for name in "calibrated", "isotonic", "voting", "stacking":
        case = JOBS[name].prepare()
        folds = getattr(case.model, "calibrated_classifiers_", ())
        inner = [fold.estimator for fold in folds] or case.model.estimators_
        compare(name, case.run, "its bare parts", [replace(case, model=m) for m in inner], 1.5)


def report_out_of_bag(report: Report) -> None:
    """`oob_importance`, with its check of the rows, against a plain call on the same rows."""
    report.table("out of bag", "time", "plain call", "relative", "limit", "baseline")
    job = JOBS["deep"]
    X, y = job.make_data(*job.shape)
    for depth in None, 6:
        forest = job.make_model(job.trees).set_params(max_depth=depth, oob_score=True).fit(X, y)
        name = f"RandomForest, {job.trees} " + (f"trees of depth {depth}" if depth else "trees")
        plain = Case(describe(name, X, "r2"), forest, X, y, "r2")
        call = partial(gpu_pfi.oob_importance, forest, X, y, **plain.options)
        error = abs(call().baseline - forest.oob_score_)
        seconds, plain_seconds = in_turns(call, plain.run)
        cost = seconds / plain_seconds
        verdicts = goal(times(1), cost <= 1), report.verdict(error)
        report.row(plain.work, duration(seconds), duration(plain_seconds), times(cost), *verdicts)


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
            (seconds, plain_seconds), memory = in_turns(call, plain.run), peak_bytes(call)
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
    if (options.rows, options.features, options.trees) == (1, 1, 1):
        report_parts(report)
        report_out_of_bag(report)
    report.write(f"\nThe plain call: {plain.work}; {REPEATS} repeats.\n{MEMORY_NOTE}")
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
