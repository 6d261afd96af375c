"""`tolerance`: the predictions that it saves, and how often its intervals hold the truth."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gpu_pfi
from benchmarks.case import REPEATS, SEED
from benchmarks.coverage import N_SCORED, fixed_model, truths
from benchmarks.populations import Case, Sample, normal
from benchmarks.report import Report, goal, make_parser
from gpu_pfi.backend.arrays import HostArray

TOLERANCE = 0.02


class Savings(NamedTuple):
    share: float
    """Of the predictions that `REPEATS` repeats of all rows take."""

    widest: float
    """The largest half-width of an interval, as a share of the largest importance."""


def savings(n_rows: int, n_features: int) -> Savings:
    """For a function whose j-th feature has an importance of 2 / j²."""
    random, slopes = np.random.default_rng(SEED), 1 / np.arange(1, n_features + 1)
    X = random.standard_normal((n_rows, n_features), dtype=np.float32)
    y, predicted = X @ slopes + random.standard_normal(n_rows), []

    def model(rows: HostArray) -> HostArray:
        predicted.append(len(rows))
        return rows @ slopes

    result = gpu_pfi.permutation_importance(
        model, X, y, metric="mse", tolerance=TOLERANCE, seed=SEED, device="cpu", progress=False
    )
    assert result.interval is not None
    widest = np.diff(result.interval).max() / 2 / result.importances_mean.max()
    return Savings(sum(predicted) / (n_rows * (1 + n_features * REPEATS)), float(widest))


def with_second_column(
    name: str, n_rows: int, slope: float, draw: Callable[[np.random.Generator, int], HostArray]
) -> Case:
    """A strong normal feature, this one, and a weak normal one."""
    slopes = np.array([1, slope, 0.1])

    def sample(n_rows: int, random: np.random.Generator) -> Sample:
        X = random.standard_normal((n_rows, 3))
        X[:, 1] = draw(random, n_rows)
        return Sample(X, X @ slopes + random.standard_normal(n_rows), None)

    return normal(n_rows, False, False)._replace(
        name=name, slopes=slopes, intercept=0, draw=sample, metrics=("mse",), truths=None
    )


def cases(n_rows: int) -> list[Case]:
    return [
        normal(n_rows, False, False),
        normal(n_rows, False, True)._replace(name="normal, weighted"),
        normal(n_rows, True, False),
        with_second_column("flag in 1 of 1,000", n_rows, 10, lambda r, n: r.random(n) < 1e-3),
        with_second_column("weak such flag", n_rows, 3, lambda r, n: r.random(n) < 1e-3),
        with_second_column("lognormal", n_rows, 0.1, lambda r, n: r.lognormal(size=n)),
    ]


def coverage(case: Case, trials: int, population: int, tolerance: float) -> dict[str, HostArray]:
    """For each metric, each feature's share of intervals that hold the truth. A withheld one
    counts as a miss."""
    random, model = np.random.default_rng(SEED), fixed_model(case)
    truth = truths(case, case.draw(population, random), "difference")
    hits = {metric: np.zeros(N_SCORED) for metric in case.metrics}
    for trial in range(trials):
        X, y, weights = case.draw(case.n_rows, random)
        for metric, count in hits.items():
            result = gpu_pfi.permutation_importance(
                model, X, y, metric=metric, features=range(N_SCORED), sample_weight=weights,
                tolerance=tolerance, seed=trial, n_jobs=1,
            )  # fmt: skip
            lower, upper = np.asarray(result.interval).T
            count += (lower <= truth[metric]) & (truth[metric] <= upper)
    return {metric: count / trials for metric, count in hits.items()}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--trials", type=int, default=400, help="0 skips the coverage")
    parser.add_argument("--population", type=int, default=10_000_000)
    options = parser.parse_args()
    report = Report(options.output)
    share, widest = savings(200_000, 100)
    report.write(
        f"A function on 200,000 x 100, with tolerance={TOLERANCE}, made 1/{1 / share:.0f} of the "
        f"predictions of {REPEATS} repeats. Target: {goal('1/300', share <= 1 / 300)}. The widest "
        f"interval reaches {widest:.3f} of the largest importance.\n"
    )
    if options.trials:
        report.table("case", "metric", "first feature", "second", "third")
        for case in cases(40_000):
            for metric, shares in coverage(case, options.trials, options.population, 0.04).items():
                report.row(case.name, metric, *(f"{each:.1%}" for each in shares))
        report.write(f"\nCoverage with tolerance=0.04, in {options.trials} samples of 40,000 rows.")


if __name__ == "__main__":
    main()
