"""How often 95% intervals hold the truth, over fresh samples from a known population.

The model is fixed, and the truth is its importance by a plain loop on a very large sample.
"""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

import gpu_pfi
from benchmarks.populations import CLASSIFICATION, Case, Sample, hard_cases, normal
from benchmarks.report import Report, make_parser
from gpu_pfi.backend.arrays import HostArray

N_SCORED = 3


class Coverage(NamedTuple):
    """For each scored feature."""

    covered: HostArray
    """The share of the intervals given that hold the truth."""

    withheld: HostArray


def fixed_model(case: Case) -> Any:
    classify, n_columns = case.metrics[0] in CLASSIFICATION, len(case.slopes)
    model = LogisticRegression() if classify else LinearRegression()
    model.fit(np.eye(2, n_columns), [0, 1])
    model.coef_[...] = case.slopes
    model.intercept_ = np.full(np.shape(model.intercept_), float(case.intercept))[()]
    return model


def loss(metric: str, margins: HostArray, sample: Sample) -> float:
    """The metric, turned so that larger is worse."""
    _, y, weights = sample

    def mean(values: HostArray) -> float:
        return float(np.average(values, weights=weights))

    match metric:
        case "mse":
            return mean((y - margins) ** 2)
        case "rmse":
            return float(mean((y - margins) ** 2) ** 0.5)
        case "r2":
            return mean((y - margins) ** 2) / mean((y - mean(y)) ** 2)
        case "mae":
            return mean(abs(y - margins))
        case "logloss":
            return mean(np.logaddexp(0, margins) - y * margins)
        case "brier":
            return mean((y - expit(margins)) ** 2)
        case "accuracy":
            return mean((margins > 0) != y)
    return 1 - float(roc_auc_score(y, margins, sample_weight=weights))


def truths(case: Case, population: Sample, kind: str) -> dict[str, HostArray]:
    """Rows are independent, so each can take its value from the one before."""
    X = population.X
    margins = X @ case.slopes + case.intercept
    moved = [margins + case.slopes[j] * (np.roll(X[:, j], 1) - X[:, j]) for j in range(N_SCORED)]
    found = {}
    for metric in case.metrics:
        before = loss(metric, margins, population)
        rises = np.array([loss(metric, each, population) for each in moved]) - before
        rises = (case.truths or {}).get(metric, rises)
        found[metric] = 1 + rises / before if kind == "ratio" else rises
    return found


def coverage(
    case: Case,
    trials: int,
    population: int,
    kind: Literal["difference", "ratio"] = "difference",
) -> dict[tuple[str, Any], Coverage]:
    """For each metric and each number of repeats."""
    random, model = np.random.default_rng(0), fixed_model(case)
    truth = truths(case, case.draw(population, random), kind)
    intervals = defaultdict(list)
    for trial in range(trials):
        X, y, weights = case.draw(case.n_rows, random)
        for n_repeats in case.repeats:
            ranked = n_repeats != "exact" and y.min() < y.max()
            results = gpu_pfi.permutation_importance(
                model,
                X,
                y,
                metric=[metric for metric in case.metrics if ranked or metric != "auc"],
                n_repeats=n_repeats,
                features=range(N_SCORED),
                sample_weight=weights,
                confidence=0.95,
                seed=trial,
                n_jobs=1,
            )
            for metric, result in results.items():
                found = result.ratio_interval if kind == "ratio" else result.interval
                if found is not None:
                    intervals[metric, n_repeats].append(found)
    shares = {}
    for (metric, n_repeats), each in intervals.items():
        lower, upper = np.transpose(each, (2, 0, 1))
        hits = ((lower <= truth[metric]) & (truth[metric] <= upper)).sum(axis=0)
        given = np.isfinite(lower).sum(axis=0)
        shares[metric, n_repeats] = Coverage(hits / np.maximum(given, 1), 1 - given / trials)
    return shares


def report_normal(report: Report, options: Any) -> None:
    names = "strong", "weak", "correlated"
    report.table("metric", "repeats", *names, *(f"{name}, weighted" for name in names))
    shares: list[float] = []
    for classify in False, True:
        cases = (normal(options.rows, classify, weighted) for weighted in (False, True))
        plain, weighted = (
            coverage(case, options.trials, options.population, options.kind) for case in cases
        )
        for metric, n_repeats in sorted(plain, key=lambda cell: cell[0]):
            row = [*plain[metric, n_repeats].covered, *weighted[metric, n_repeats].covered]
            report.row(metric, str(n_repeats), *(f"{share:.1%}" for share in row))
            shares += row
    within = sum(0.93 <= share <= 0.97 for share in shares)
    report.write(
        f"\n{within} of {len(shares)} lie within 93 to 97%. Each is from {options.trials:,} "
        f"samples of {options.rows:,} rows, {_precision(options.trials)}."
    )


def report_hard(report: Report, options: Any) -> None:
    report.table("case", "metric", "repeats", "strong", "weak", "useless", "withheld")
    for case in hard_cases():
        found = coverage(case, options.hard_trials, options.population, options.kind)
        for (metric, n_repeats), (covered, withheld) in found.items():
            shares = (f"{share:.1%}" for share in (*covered, withheld.mean()))
            report.row(case.name, metric, str(n_repeats), *shares)
    report.write(
        f"\nCoverage is of the intervals given, in {options.hard_trials:,} samples, "
        f"{_precision(options.hard_trials)}. AUC on a sample of one class counts as withheld."
    )


def _precision(trials: int) -> str:
    return f"which leaves it a standard error of {(0.95 * 0.05 / trials) ** 0.5:.1%}"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1000, help="of the normal cases")
    parser.add_argument("--trials", type=int, default=2000, help="of the normal cases; 0 skips")
    parser.add_argument("--hard-trials", type=int, default=500, help="0 skips the hard cases")
    parser.add_argument("--population", type=int, default=2_000_000)
    parser.add_argument("--kind", choices=["difference", "ratio"], default="difference")
    options = parser.parse_args()
    report = Report(options.output)
    if options.trials:
        report_normal(report, options)
    if options.hard_trials:
        report_hard(report, options)


if __name__ == "__main__":
    main()
