"""Populations with fixed linear models, on which `coverage` tries the intervals.

The first three features of each are scored: a strong one, a weak one, and a third. In the hard
cases the third is useless: the model uses it, although y does not depend on it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from gpu_pfi.backend.arrays import HostArray

REGRESSION = "mse", "rmse", "r2", "mae"
CLASSIFICATION = "logloss", "brier", "accuracy", "auc"


class Sample(NamedTuple):
    X: HostArray
    y: HostArray
    weights: HostArray | None = None


class Case(NamedTuple):
    name: str
    draw: Callable[[int, np.random.Generator], Sample]
    n_rows: int
    slopes: HostArray
    intercept: float
    metrics: tuple[str, ...]
    repeats: tuple[Any, ...] = (10,)

    truths: dict[str, HostArray] | None = None
    """Those known in closed form, where even millions of rows would miss the tail."""


def normal(n_rows: int, classify: bool, weighted: bool) -> Case:
    """The third feature has a correlation of 0.8 with a fourth."""
    slopes = np.array([1.5, 0.3, 0.8, 0.6])

    def draw(n_rows: int, random: np.random.Generator) -> Sample:
        X = random.standard_normal((n_rows, len(slopes)))
        X[:, 2] = 0.8 * X[:, 3] + 0.6 * X[:, 2]
        X = np.round(X * 8) / 8  # few distinct values keep "exact" quick
        # The model lacks the interaction, as fitted models lack something.
        y = _respond(X @ slopes + 0.3 * X[:, 0] * X[:, 3] - 1, classify, random)
        weights = random.uniform(0.2, 1.8, n_rows) * (1 + (X[:, 0] > 0))
        return Sample(X, y, weights if weighted else None)

    return Case("normal", draw, n_rows, slopes, -1, _metrics(classify), (10, 2, "exact"))


def lognormal(sigma: float, n_rows: int) -> Case:
    effects, slopes = np.array([1, 0.2, 0]), np.array([1, 0.2, 0.2])

    def draw(n_rows: int, random: np.random.Generator) -> Sample:
        X = random.lognormal(0, sigma, (n_rows, 3))
        return Sample(X, X @ effects + random.standard_normal(n_rows))

    mean = np.exp(sigma**2 / 2)
    variance = mean**2 * (mean**2 - 1)
    baseline, rise = 1 + 0.2**2 * variance, 2 * effects * slopes * variance
    truths = {
        "mse": rise,
        "rmse": np.sqrt(baseline + rise) - np.sqrt(baseline),
        "r2": rise / (1 + variance * (effects @ effects)),
    }
    name = f"lognormal({sigma:g}), {n_rows:,} rows"
    return Case(name, draw, n_rows, slopes, -0.2 * mean, REGRESSION, (10, "exact"), truths)


def rare_events(n_positive: int, n_rows: int, strength: float = 1.5) -> Case:
    """`n_positive` is the expected number, so some samples have none."""
    shifts, share = np.array([strength, 0.5, 0]), n_positive / n_rows

    def draw(n_rows: int, random: np.random.Generator) -> Sample:
        y = (random.random(n_rows) < share).astype(int)
        return Sample(random.standard_normal((n_rows, 3)) + np.outer(y, shifts), y)

    intercept = np.log(share / (1 - share)) - shifts @ shifts / 2
    name = f"{n_positive} positives in {n_rows:,}" + ", AUC near 1" * (strength > 2)
    return Case(name, draw, n_rows, np.array([strength, 0.5, 0.5]), intercept, CLASSIFICATION)


def rare_flags(n_set: int, n_rows: int, classify: bool) -> Case:
    share = n_set / n_rows

    def draw(n_rows: int, random: np.random.Generator) -> Sample:
        X = np.column_stack([random.random((n_rows, 3)) < share, random.standard_normal(n_rows)])
        return Sample(X, _respond(X @ [3, 1, 0, 1] - 1, classify, random))

    name, metrics = f"flags set in {n_set} of {n_rows:,}", _metrics(classify)
    return Case(name, draw, n_rows, np.array([3.0, 1, 1, 1]), -1, metrics)


def few_rows(n_rows: int, classify: bool, n_heavy: int = 0) -> Case:
    """About `n_heavy` rows have a hundred times the weight of the others."""
    share = n_heavy / n_rows

    def draw(n_rows: int, random: np.random.Generator) -> Sample:
        X = random.standard_normal((n_rows, 3))
        weights = np.where(random.random(n_rows) < share, 100.0, 1.0) if n_heavy else None
        return Sample(X, _respond(X @ [1.5, 0.3, 0] - 1, classify, random), weights)

    name = f"{n_heavy} of {n_rows} with weight 100" if n_heavy else f"{n_rows} rows"
    return Case(name, draw, n_rows, np.array([1.5, 0.3, 0.5]), -1, _metrics(classify))


def hard_cases() -> Iterator[Case]:
    """Long tails, rare events and few rows, on which a normal interval fails."""
    for sigma in 1, 1.5:
        yield from (lognormal(sigma, n_rows) for n_rows in (200, 2000))
    for n_rows in 200, 5000:
        yield from (rare_events(n_positive, n_rows) for n_positive in (2, 5, 10, 20))
    yield from (rare_events(n_positive, 400, strength=3) for n_positive in (5, 20))
    for classify in False, True:
        yield from (rare_flags(n_set, 500, classify) for n_set in (2, 5, 20))
        yield from (few_rows(200, classify, n_heavy) for n_heavy in (3, 10))
        yield from (few_rows(n_rows, classify) for n_rows in (10, 30))


def _metrics(classify: bool) -> tuple[str, ...]:
    return CLASSIFICATION if classify else REGRESSION


def _respond(signal: HostArray, classify: bool, random: np.random.Generator) -> HostArray:
    if classify:
        return np.asarray(random.random(len(signal)) < expit(signal), int)
    return np.asarray(signal + random.standard_normal(len(signal)))
