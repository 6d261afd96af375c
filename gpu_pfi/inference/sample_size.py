"""How many independent rows a sample is worth, and whether that bears an interval."""

from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.metrics.base import RowLosses, Scorer

FEWEST_ROWS = 8
"""On normal data, 95% intervals cover 90% from ten rows and 80% from five."""


class SampleSize(NamedTuple):
    """Effective numbers of rows (Kish's): as many of equal weight would give as good a mean."""

    n_rows: int
    """The number of rows, whatever their weights."""

    rows: float
    """The effective number under the weights."""

    heavy_rows: float
    """The effective number under the squared weights, which are the rows' parts in a variance."""

    rare_rows: float
    """The effective number in the positive class or in the rest, whichever is smaller. With no
    positive class it is that of all classes but the commonest, and with no classes it is `rows`."""


def sample_size(scorer: Scorer) -> SampleSize:
    targets, xp = scorer.targets, scorer.device.xp
    weights = squares = None
    rows = heavy_rows = float(targets.n_rows)
    if len(targets.weights):
        weights = targets.weights / targets.weights.max()
        squares = weights * weights
        sums = np.array([float(each.sum()) for each in (weights, squares, squares * squares)])
        rows, heavy_rows = _effective(sums[:-1], sums[1:]).tolist()
    if not targets.classes or targets.n_targets > 1:
        return SampleSize(targets.n_rows, rows, heavy_rows, rows)

    n_classes = len(targets.class_weights)
    by_class = np.array(
        [to_host(xp.bincount(targets.truth[0], each, n_classes)) for each in (weights, squares)],
        dtype=float,
    )
    counts = _effective(*by_class)
    chosen = int(counts.argmax()) if scorer.positive is None else scorer.positive
    rest = float(_effective(*np.delete(by_class, chosen, axis=1).sum(axis=1)))
    rare_rows = rest if scorer.positive is None else min(rest, float(counts[chosen]))
    return SampleSize(targets.n_rows, rows, heavy_rows, rare_rows)


def _effective(sums: HostArray, sums_of_squares: HostArray) -> HostArray:
    return np.asarray(sums * sums / np.where(sums_of_squares > 0, sums_of_squares, 1))


def too_few_rows(losses: RowLosses, size: SampleSize) -> str | None:
    """Return the reason why this sample bears no interval for any feature, or None."""
    if size.n_rows < FEWEST_ROWS:
        return f"An interval needs {FEWEST_ROWS} rows or more. Pass more rows."
    if round(size.rows) < FEWEST_ROWS:
        return (
            f"Under sample_weight the rows count as {size.rows:.2g} of equal weight, and an "
            f"interval needs {FEWEST_ROWS}. Pass more rows of great weight."
        )
    if losses.pairwise and round(size.rare_rows) < 2:
        return (
            "The rarer class counts as one row, and an interval for AUC needs two or more. Pass "
            "more rows of that class."
        )
    if not size.rare_rows and not losses.zero_one:
        return (
            "A class has no rows, so the sample does not show what a shuffle does to them. Pass "
            "rows of that class."
        )
    return None
