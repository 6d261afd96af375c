"""How often 95% intervals hold the truth under deviances, the pinball loss, NDCG and the C-index.

Each model is fixed, and has a strong feature, a weak one, and one that it uses although y does not
depend on it. The truth is the importance in one very large sample. The tests compare these metrics
with outside references.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.linear_model import LinearRegression, PoissonRegressor

import gpu_pfi
from benchmarks.report import Report, make_parser
from gpu_pfi.backend.arrays import HostArray

EFFECTS, SLOPES = np.array([0.7, 0.15, 0]), np.array([0.7, 0.15, 0.15])
QUERY_ROWS = 10

Respond: TypeAlias = Callable[[HostArray, np.random.Generator], HostArray]
"""From the rows' true margins to y."""


class Case(NamedTuple):
    name: str
    metric: str
    respond: Respond
    intercept: float = 0.0


def counts(margins: HostArray, random: np.random.Generator) -> HostArray:
    return np.asarray(random.poisson(np.exp(margins)))


def amounts(shape: float, margins: HostArray, random: np.random.Generator) -> HostArray:
    return np.asarray(random.gamma(shape, np.exp(margins) / shape))


def summed_claims(margins: HostArray, random: np.random.Generator) -> HostArray:
    return np.asarray(random.gamma(counts(margins, random)))


def times(censoring: float, margins: HostArray, random: np.random.Generator) -> HostArray:
    events = random.exponential(np.exp(margins))
    ends = random.exponential(1 / censoring, len(margins))
    return np.where(events < ends, events, -ends)


def relevance(margins: HostArray, random: np.random.Generator) -> HostArray:
    return np.asarray((margins + random.standard_normal(len(margins))).round().clip(0, 4))


def cases() -> Iterator[Case]:
    yield Case("counts", "poisson", counts)
    yield Case("claims in 1 row of 16", "poisson", counts, -3)
    yield Case("amounts", "gamma", partial(amounts, 2))
    yield Case("long-tailed amounts", "gamma", partial(amounts, 0.3))
    yield Case("summed claims", "tweedie@1.5", summed_claims)
    yield Case("summed claims in 1 row of 16", "tweedie@1.5", summed_claims, -3)
    yield Case("amounts", "pinball@0.5", partial(amounts, 2))
    yield Case("long-tailed amounts", "pinball@0.9", partial(amounts, 0.3))
    yield Case("a third censored", "c_index", partial(times, 0.5))
    yield Case("nine tenths censored", "c_index", partial(times, 11))
    yield Case(f"queries of {QUERY_ROWS}", "ndcg@5", relevance)


def run(case: Case, n_rows: int, seed: int, **options: Any) -> Any:
    random = np.random.default_rng(seed)
    X = random.standard_normal((n_rows, len(SLOPES)))
    y = case.respond(X @ EFFECTS + case.intercept, random)
    if case.metric.startswith("ndcg"):
        options["clusters"] = options["within"] = np.arange(n_rows) // QUERY_ROWS
    model = _model(case)
    return gpu_pfi.permutation_importance(
        model, X, y, metric=case.metric, seed=seed, n_jobs=1, **options
    )


def _model(case: Case) -> Any:
    ranks = case.metric.startswith(("c_index", "ndcg"))
    model = (LinearRegression() if ranks else PoissonRegressor()).fit(np.eye(2, 3), [1, 1])
    model.coef_, model.intercept_ = SLOPES, np.float64(case.intercept)
    return model


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--population", type=int, default=2_000_000)
    options = parser.parse_args()
    report = Report(options.output)
    report.table("metric", "y", "rows", "strong", "weak", "useless", "withheld")
    for case in cases():
        truth = run(case, options.population, options.trials, n_repeats=1).importances_mean
        for n_rows in options.rows:
            found = [run(case, n_rows, seed, confidence=0.95) for seed in range(options.trials)]
            lower, upper = np.transpose([each.interval for each in found], (2, 0, 1))
            given = np.isfinite(lower)
            covered = ((lower <= truth) & (truth <= upper)).sum(axis=0) / given.sum(axis=0)
            shares = (f"{share:.1%}" for share in (*covered, 1 - given.mean()))
            report.row(case.metric, case.name, f"{n_rows:,}", *shares)
    report.write(f"\nCoverage is of the intervals given, in {options.trials:,} samples.")


if __name__ == "__main__":
    main()
