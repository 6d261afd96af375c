"""How many independent rows a sample is worth, and whether that bears an interval."""

from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, to_host
from gpu_pfi.data.partition import clusters_of
from gpu_pfi.metrics.base import RowLosses, Scorer

FEWEST_ROWS = 8
"""On normal data, 95% intervals cover 90% from ten rows and 80% from five."""


class SampleSize(NamedTuple):
    """Effective numbers of rows (Kish's): as many of equal weight would give as good a mean.

    Under `clusters`, each cluster is one row here, with the summed weight of its own.
    """

    n_rows: int
    """The number of rows, whatever their weights."""

    rows: float
    """The effective number under the weights."""

    heavy_rows: float
    """The effective number under the squared weights, which are the rows' parts in a variance."""

    rare_rows: float
    """The effective number in the positive class or in the rest, whichever is smaller. With no
    positive class it is that of all classes but the commonest, and with no classes it is `rows`,
    or that of the events under a C-index."""

    cluster_size: float = 1.0
    """How many effective rows there are for each effective cluster."""


def sample_size(scorer: Scorer) -> SampleSize:
    targets, xp = scorer.targets, scorer.device.xp
    clusters = clusters_of(targets.row_data.clusters, scorer.device)
    weights = targets.weights
    weights = weights / weights.max() if len(weights) else xp.ones(targets.n_rows)

    def by_unit(values: Array) -> Array:
        return values if clusters is None else clusters.sums(values)

    units = by_unit(weights)
    rows = rare_rows = _effective(units)
    if targets.classes and targets.n_targets == 1:
        chosen, truth = scorer.positive, targets.truth[0]
        if chosen is None:
            sums, squares = (to_host(xp.bincount(truth, weights**power)) for power in (1, 2))
            chosen = int((sums * sums / np.where(squares > 0, squares, 1)).argmax())
        rare_rows = _effective(by_unit(weights * (truth != chosen)))
        if scorer.positive is not None:
            rare_rows = min(rare_rows, _effective(by_unit(weights * (truth == chosen))))
    elif isinstance(scorer, RowLosses) and scorer.rare is not None:
        rare_rows = _effective(by_unit(weights * scorer.rare))
    cluster_size = 1.0 if clusters is None else _effective(weights) / rows
    return SampleSize(len(units), rows, _effective(units * units), rare_rows, cluster_size)


def _effective(weights: Array) -> float:
    total, squares = float(weights.sum()), float((weights * weights).sum())
    return total * total / squares if squares else 0.0


def too_few_rows(losses: RowLosses, size: SampleSize) -> str | None:
    """Return the reason why this sample bears no interval for any feature, or None."""
    assert isinstance(losses, Scorer)
    clustered = losses.targets.row_data.clusters is not None
    unit = "cluster" if clustered else "row"
    if size.n_rows < FEWEST_ROWS:
        return f"An interval needs {FEWEST_ROWS} {unit}s or more. Pass more {unit}s."
    if round(size.rows) < FEWEST_ROWS:
        cause = "By their sizes and weights" if clustered else "Under sample_weight"
        return (
            f"{cause} the {unit}s count as {size.rows:.2g} of equal weight, and an "
            f"interval needs {FEWEST_ROWS}. Pass more {unit}s of great weight."
        )
    if losses.rare is not None and round(size.rare_rows) < 2:
        return f"The events count as one {unit}, and an interval needs two or more. Pass more."
    if losses.pairwise and round(size.rare_rows) < 2:
        return (
            f"The rarer class counts as one {unit}, and an interval for AUC needs two or more. "
            f"Pass more {unit}s of that class."
        )
    if not size.rare_rows and not losses.zero_one:
        return (
            "A class has no rows, so the sample does not show what a shuffle does to them. Pass "
            "rows of that class."
        )
    return None
