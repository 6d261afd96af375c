"""Time the CPU jobs beside scikit-learn, and check their answers."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import jobs, reference
from benchmarks.jobs import JOBS, REPEATS, SEED, Case
from benchmarks.measure import MEMORY_NOTE, median_seconds, peak_bytes
from benchmarks.report import Report, duration, goal, make_parser, size, times

NOTES = f"""
Whole warm calls with {REPEATS} repeats: the median of 7 or of 3 s of them, whichever is more,
but of no more than 10 s.
scikit-learn's time is the faster of `n_jobs=1` and `-1`. "Scaled" means that its scoring was
timed on {reference.TRIAL_REPEATS} repeats and multiplied up;
its copying and shuffling were timed in full.
The error is the largest gap from {{reference}}, as a share of the scores.
{MEMORY_NOTE}"""


def drop_in(case: Case) -> Callable[[], Any]:
    from gpu_pfi.integrations.sklearn import permutation_importance

    options: dict[str, Any] = {"n_repeats": REPEATS, "random_state": SEED, "n_jobs": -1}
    return partial(
        permutation_importance, case.model, case.X, case.y, scoring=case.scorer, **options
    )


def measure(report: Report, name: str, case: Case, target: float | None, as_drop_in: bool) -> None:
    result = case.run()
    call = drop_in(case) if as_drop_in else case.run
    answer = call()
    seconds = median_seconds(call)
    memory = peak_bytes(call)
    sklearn = reference.time_sklearn(case)
    if as_drop_in:
        first = answer.importances[:, : reference.TRIAL_REPEATS]
        error = reference.relative_error(first, sklearn.importances, result.baseline)
    else:
        error = reference.error_against_loop(case, result)
    ratio = sklearn.seconds / seconds
    report.row(
        name,
        case.work,
        duration(seconds),
        f"{duration(sklearn.seconds)} (n_jobs={sklearn.n_jobs}{', scaled' * sklearn.scaled})",
        times(ratio),
        goal(times(target), ratio >= target) if target else "",
        result.engine,
        size(memory),
        report.verdict(error),
    )


def main() -> int:
    parser = make_parser(__doc__, list(JOBS))
    parser.add_argument("--drop-in", action="store_true", help="call scikit-learn's replacement")
    parser.add_argument("--frames", action="store_true", help="pass arrays as pandas frames")
    jobs.add_scale_options(parser)
    parser.add_argument("--csv", type=Path, metavar="PATH", help="time LightGBM on this file")
    parser.add_argument("--target", metavar="NAME", help="the file's column to predict")
    parser.add_argument("--drop", nargs="+", default=[], metavar="NAME", help="columns to omit")
    options = parser.parse_args()
    if bool(options.csv) != bool(options.target):
        parser.error("--csv and --target go together")
    scale = (options.rows, options.features, options.trees)

    report = Report(options.output)
    report.table(
        "job",
        "work",
        "gpu_pfi",
        "scikit-learn",
        "ratio",
        "target",
        "engine",
        "peak memory",
        "error",
    )
    for name in options.jobs or ([] if options.csv else JOBS):
        with report.attempt(name):
            case = JOBS[name].scaled(*scale).prepare(frames=options.frames)
            target = JOBS[name].target if scale == (1, 1, 1) else None
            measure(report, name, case, target, options.drop_in)
    if options.csv:
        with report.attempt(options.csv.name):
            case = jobs.from_csv(options.csv, options.target, options.drop, options.trees)
            measure(report, options.csv.name, case, None, options.drop_in)
    checked = "scikit-learn's own numbers" if options.drop_in else "a plain loop on three features"
    report.write(NOTES.format(reference=checked))
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
