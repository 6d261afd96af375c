"""How many rows' worth of evidence a sample holds, given its weights and its classes."""

from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.metrics.base import Scorer


class SampleSize(NamedTuple):
    """Effective numbers of rows (Kish's): as many of equal weight would give as good a mean."""

    rows: float

    heavy_rows: float
    """The same under the squared weights, which are the rows' parts in a variance."""

    rare_rows: float
    """Of the positive class or of the rest, whichever is fewer. With no positive class, of all
    classes but the commonest. With no classes, `rows`."""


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
        return SampleSize(rows, heavy_rows, rows)

    n_classes = len(targets.class_weights)
    by_class = np.array(
        [to_host(xp.bincount(targets.truth[0], each, n_classes)) for each in (weights, squares)],
        dtype=float,
    )
    counts = _effective(*by_class)
    chosen = int(counts.argmax()) if scorer.positive is None else scorer.positive
    rest = float(_effective(*np.delete(by_class, chosen, axis=1).sum(axis=1)))
    rare_rows = rest if scorer.positive is None else min(rest, float(counts[chosen]))
    return SampleSize(rows, heavy_rows, rare_rows)


def _effective(sums: HostArray, sums_of_squares: HostArray) -> HostArray:
    return np.asarray(sums * sums / np.where(sums_of_squares > 0, sums_of_squares, 1))
