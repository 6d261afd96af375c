"""Time the CPU jobs beside scikit-learn, and check their answers."""

import sys
from functools import partial
from pathlib import Path

from benchmarks import jobs, reference
from benchmarks.case import REPEATS, Case
from benchmarks.jobs import JOBS, SUITES
from benchmarks.measure import MEMORY_NOTE, median_seconds, peak_bytes
from benchmarks.report import Report, duration, goal, make_parser, size, times

NOTES = f"""
Whole warm calls with {REPEATS} repeats: the median of 7 or of 3 s of them, whichever is more,
but of no more than 10 s.
scikit-learn's time is the faster of `n_jobs=1` and `-1`. "Scaled" means that its scoring was
timed on {reference.TRIAL_REPEATS} repeat and multiplied up;
its copying and shuffling were timed in full.
The loop only predicts and scores; one repeat of up to nine features is timed and multiplied up.
"Predictions" is our time over that of one plain prediction of the rows.
The error is the largest gap from {{reference}}, as a share of the scores.
{MEMORY_NOTE}"""


def measure(
    report: Report, name: str, case: Case, rival: str, target: float | None, as_drop_in: bool
) -> None:
    result = case.run()
    call = case.drop_in if as_drop_in else case.run
    answer = call()
    seconds = median_seconds(call)
    memory = peak_bytes(call)
    if rival == "loop" and not as_drop_in:
        rival_seconds, how = reference.time_loop(case), "loop"
    else:
        sklearn = reference.time_sklearn(case)
        rival_seconds, how = (
            sklearn.seconds,
            f"n_jobs={sklearn.n_jobs}{', scaled' * sklearn.scaled}",
        )
    if as_drop_in:
        first = answer.importances[:, : reference.TRIAL_REPEATS]
        error = reference.relative_error(first, sklearn.importances, result.baseline)
    else:
        error = reference.error_against_loop(case, result)
    ratio, predict = rival_seconds / seconds, partial(reference.predicting(case), case.X)
    report.row(
        name,
        case.work,
        duration(seconds),
        f"{duration(rival_seconds)} ({how})",
        times(ratio),
        goal(times(target), ratio >= target) if target else "",
        times(seconds / median_seconds(predict, runs=3, least=0.2, patience=1)),
        result.engine,
        size(memory),
        report.verdict(error),
    )


def main() -> int:
    parser = make_parser(__doc__, [*SUITES, *JOBS])
    parser.add_argument("--drop-in", action="store_true", help="call scikit-learn's replacement")
    parser.add_argument("--frames", action="store_true", help="pass arrays as pandas frames")
    jobs.add_scale_options(parser)
    parser.add_argument("--csv", type=Path, metavar="PATH", help="time a model on this file")
    parser.add_argument("--model", choices=jobs.CSV_MODELS, default="LightGBM", help="for the file")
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
        "rival",
        "ratio",
        "target",
        "predictions",
        "engine",
        "peak memory",
        "error",
    )
    names = options.jobs or ([] if options.csv else SUITES)
    for job in (job for name in names for job in SUITES.get(name) or [JOBS[name]]):
        with report.attempt(job.name):
            case = job.scaled(*scale).prepare(frames=options.frames)
            target = job.target if scale == (1, 1, 1) else None
            measure(report, job.name, case, job.rival, target, options.drop_in)
    if options.csv:
        with report.attempt(options.csv.name):
            case = jobs.from_csv(
                options.csv, options.target, options.drop, options.model, options.trees
            )
            measure(report, options.csv.name, case, "scikit-learn", None, options.drop_in)
    checked = "scikit-learn's own numbers" if options.drop_in else "a plain loop on three features"
    report.write(NOTES.format(reference=checked))
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
