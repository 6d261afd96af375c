"""How often 95% intervals hold the truth, over fresh samples from a known population.

The model is fixed, and the truth is its importance by a plain loop on a very large sample.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

import gpu_pfi
from benchmarks.report import Report, make_parser
from gpu_pfi.arrays import HostArray

FEATURES = "strong", "weak", "correlated"
"""The first three columns. The third has a correlation of 0.8 with a fourth."""

SLOPES = np.array([1.5, 0.3, 0.8, 0.6])
REGRESSION = "mse", "rmse", "r2", "mae"
CLASSIFICATION = "logloss", "brier", "accuracy", "auc"
REPEATS: tuple[Any, ...] = 10, 2, "exact"


class Sample(NamedTuple):
    X: HostArray
    y: HostArray
    weights: HostArray | None


def draw(n_rows: int, classify: bool, weighted: bool, random: np.random.Generator) -> Sample:
    X = random.standard_normal((n_rows, len(SLOPES)))
    X[:, 2] = 0.8 * X[:, 3] + 0.6 * X[:, 2]
    X = np.round(X * 8) / 8  # few distinct values keep "exact" quick
    # The model lacks the interaction, as fitted models lack something.
    signal = X @ SLOPES + 0.3 * X[:, 0] * X[:, 3]
    if classify:
        y = (random.random(n_rows) < expit(signal - 1)).astype(int)
    else:
        y = signal - 1 + random.standard_normal(n_rows)
    weights = random.uniform(0.2, 1.8, n_rows) * (1 + (X[:, 0] > 0))
    return Sample(X, y, weights if weighted else None)


def fixed_model(classify: bool) -> Any:
    model = LogisticRegression() if classify else LinearRegression()
    model.fit(np.eye(len(SLOPES)), [0, 1, 0, 1])
    model.coef_[...], model.intercept_ = SLOPES, np.array([-1.0]) if classify else -1.0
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


def truths(metrics: Sequence[str], population: Sample) -> dict[str, HostArray]:
    """Rows are independent, so each can take its value from the one before."""
    X = population.X
    margins = X @ SLOPES - 1
    moved = [margins + SLOPES[j] * (np.roll(X[:, j], 1) - X[:, j]) for j in range(len(FEATURES))]
    return {
        metric: np.array([loss(metric, each, population) for each in moved])
        - loss(metric, margins, population)
        for metric in metrics
    }


def coverage(
    metrics: Sequence[str],
    repeats: Sequence[Any],
    weighted: bool,
    n_rows: int,
    trials: int,
    population: int,
) -> Iterator[tuple[str, Any, HostArray]]:
    """For each metric of one task and each number of repeats, each feature's share of hits."""
    classify = metrics[0] in CLASSIFICATION
    random = np.random.default_rng([classify, weighted])
    model = fixed_model(classify)
    truth = truths(metrics, draw(population, classify, weighted, random))
    cases = [case for case in itertools.product(metrics, repeats) if case != ("auc", "exact")]
    hits = {case: np.zeros(len(FEATURES)) for case in cases}
    for trial in range(trials):
        X, y, weights = draw(n_rows, classify, weighted, random)
        for n_repeats in repeats:
            results = gpu_pfi.permutation_importance(
                model,
                X,
                y,
                metric=[metric for metric in metrics if (metric, n_repeats) in hits],
                n_repeats=n_repeats,
                features=range(len(FEATURES)),
                sample_weight=weights,
                confidence=0.95,
                seed=trial,
                n_jobs=1,
            )
            for metric, result in results.items():
                assert result.interval is not None
                lower, upper = result.interval.T
                hits[metric, n_repeats] += (lower <= truth[metric]) & (truth[metric] <= upper)
    return ((metric, n_repeats, count / trials) for (metric, n_repeats), count in hits.items())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--population", type=int, default=2_000_000)
    options = parser.parse_args()
    sizes = options.rows, options.trials, options.population
    report = Report(options.output)
    report.table("metric", "repeats", *FEATURES, *(f"{name}, weighted" for name in FEATURES))
    shares: list[float] = []
    for metrics in REGRESSION, CLASSIFICATION:
        plain, weighted = (coverage(metrics, REPEATS, each, *sizes) for each in (False, True))
        for (metric, n_repeats, first), (_, _, second) in zip(plain, weighted, strict=True):
            report.row(metric, str(n_repeats), *(f"{share:.1%}" for share in (*first, *second)))
            shares += [*first, *second]
    within = sum(0.93 <= share <= 0.97 for share in shares)
    report.write(
        f"\n{within} of {len(shares)} lie within 93 to 97%. Each is from {options.trials:,} "
        f"samples of {options.rows:,} rows, which leaves it a standard error of "
        f"{(0.95 * 0.05 / options.trials) ** 0.5:.1%}."
    )


if __name__ == "__main__":
    main()
