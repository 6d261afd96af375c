"""How often 95% intervals hold the truth when each customer has several rows.

Features and errors are partly the customer's own. A linear model and a booster are fitted once, and
the truth is their importance by a plain loop on very many customers.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpu_pfi
from benchmarks.coverage import loss
from benchmarks.populations import CLASSIFICATION, REGRESSION, Sample
from benchmarks.report import Report, make_parser
from gpu_pfi.backend.arrays import HostArray

FEATURES = "strong", "weak", "useless"
SHARED = np.array([0.5, 0.9, 0.9, 0.2])
"""The share of each feature's variance that lies between customers."""


class Design(NamedTuple):
    n_customers: int
    n_rows: int
    """For each customer. Where they are `uneven`, that is the mean."""

    uneven: bool = False
    clusters: bool = True
    within: str | int | None = None
    """"customer", "visit" for the number of the row among its customer's, or a count of rows that
    follow each other."""

    n_repeats: Any = 10

    def __str__(self) -> str:
        rows = f"1 to {2 * self.n_rows - 1}" if self.uneven else self.n_rows
        options = ["clusters" if self.clusters else "no clusters"]
        options += [f"within {self.within}" + " rows" * isinstance(self.within, int)] * bool(
            self.within
        )
        options += [f"n_repeats={self.n_repeats}"] * (self.n_repeats != 10)
        return ", ".join([f"{self.n_customers} x {rows} rows", *options])


DESIGNS = [
    Design(50, 12, clusters=False),
    Design(50, 12),
    Design(100, 12),
    Design(400, 12),
    Design(100, 12, uneven=True),
    Design(100, 12, n_repeats=2),
    Design(100, 12, within="customer"),
    Design(100, 12, within="visit"),
    Design(400, 2, within="customer"),
    Design(100, 12, within=24),
    *(Design(1200, 1, clusters=False, within=size) for size in (2, 3, 12, 300)),
]


def draw(
    design: Design, n_customers: int, classify: bool, random: np.random.Generator
) -> tuple[Sample, dict[Any, HostArray]]:
    """A sample, and each row's labels by the values of `Design.within`."""
    sizes = np.full(n_customers, design.n_rows)
    if design.uneven:
        sizes = random.integers(1, 2 * design.n_rows, n_customers)
    customer = np.repeat(np.arange(n_customers), sizes)
    visit = np.arange(len(customer)) - (sizes.cumsum() - sizes)[customer]
    X = SHARED**0.5 * random.standard_normal((n_customers, 4))[customer]
    X += (1 - SHARED) ** 0.5 * random.standard_normal(X.shape)
    y = X @ [1.2, 0.4, 0, 0.8] + 0.3 * X[:, 0] * X[:, 3]
    y += 0.8 * random.standard_normal(n_customers)[customer]
    if classify:
        y = (random.random(len(y)) < expit(y)).astype(int)
    else:
        y += 0.6 * random.standard_normal(len(y))
    labels: dict[Any, HostArray] = {"customer": customer, "visit": visit}
    if isinstance(design.within, int):
        labels[design.within] = np.arange(len(y)) // design.within
    return Sample(X, y), labels


def fitted(kind: str, classify: bool) -> Any:
    """Fitted on few customers, so that it also uses the useless feature."""
    if kind == "linear":
        model = LogisticRegression() if classify else LinearRegression()
    else:
        import lightgbm

        booster = lightgbm.LGBMClassifier if classify else lightgbm.LGBMRegressor
        model = booster(n_estimators=40, num_leaves=8, n_jobs=1, verbose=-1)
    (X, y, _), _ = draw(Design(100, 12), 100, classify, np.random.default_rng(1))
    return model.fit(X, y)


def truths(model: Any, design: Design, metrics: tuple[str, ...], n_rows: int) -> HostArray:
    """(metrics, features). Visits are alike, so within them any other customer's row may give."""
    classify, random = metrics[0] in CLASSIFICATION, np.random.default_rng(2)
    population, labels = draw(design, n_rows // design.n_rows, classify, random)
    X, donors = population.X, random.permutation(len(population.y))
    if design.within not in (None, "visit"):
        own = labels[design.within]  # They are sorted.
        first, sizes = np.searchsorted(own, own), np.bincount(own)[own]
        donors[:] = first + (np.arange(len(X)) - first + random.integers(1, sizes.clip(2))) % sizes

    def losses(X: HostArray) -> HostArray:
        margins = logit(model.predict_proba(X)[:, 1]) if classify else model.predict(X)
        return np.array([loss(metric, margins, population) for metric in metrics])

    before = losses(X)
    moved = (np.where(np.arange(4) == j, X[donors], X) for j in range(len(FEATURES)))
    return np.column_stack([losses(each) - before for each in moved])


def coverage(
    model: Any, design: Design, metrics: tuple[str, ...], trials: int, population: int
) -> HostArray:
    """(metrics, features): the share of the intervals given that hold the truth."""
    truth, random = truths(model, design, metrics, population), np.random.default_rng(0)
    found = []
    for trial in range(trials):
        (X, y, _), labels = draw(design, design.n_customers, metrics[0] in CLASSIFICATION, random)
        results = gpu_pfi.permutation_importance(
            model,
            X,
            y,
            metric=list(metrics),
            features=range(len(FEATURES)),
            clusters=labels["customer"] if design.clusters else None,
            within=labels.get(design.within),
            n_repeats=design.n_repeats,
            confidence=0.95,
            seed=trial,
            n_jobs=1,
        )
        found.append([result.interval for result in results.values()])
    lower, upper = np.moveaxis(np.array(found), -1, 0)
    hits, given = ((lower <= truth) & (truth <= upper)).sum(axis=0), np.isfinite(lower).sum(axis=0)
    return np.asarray(hits / np.maximum(given, 1))


def _cells(kind: str, design: Design, options: Any) -> Iterator[str]:
    for metrics in REGRESSION, CLASSIFICATION:
        model = fitted(kind, metrics is CLASSIFICATION)
        for shares in 100 * coverage(model, design, metrics, options.trials, options.population):
            yield " / ".join(f"{share:.1f}" for share in shares)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--population", type=int, default=2_000_000)
    parser.add_argument("--models", nargs="+", default=["linear", "booster"])
    parser.add_argument("--designs", nargs="+", type=int, default=range(len(DESIGNS)))
    options = parser.parse_args()
    report = Report(options.output)
    report.table("customers", "model", *REGRESSION, *CLASSIFICATION)
    for design in (DESIGNS[number] for number in options.designs):
        for kind in options.models:
            report.row(str(design), kind, *_cells(kind, design, options))
    report.write(
        f"\nEach cell has the percentage for the {' / '.join(FEATURES)} feature, in "
        f"{options.trials:,} samples."
    )


if __name__ == "__main__":
    main()
