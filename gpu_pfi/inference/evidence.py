"""What the rows say about each importance, at any level: the source of intervals and p-values."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.inference.row_effects import Influence
from gpu_pfi.inference.sample_size import FEWEST_ROWS, sample_size, too_few_rows
from gpu_pfi.metrics.base import RowLosses, Scorer

FEWEST_IN_A_FOLD = 4
"""These rows or clusters bear no interval alone, but may with those of other folds."""


class Evidence(NamedTuple):
    """Each field has a float for each feature, so that the whole is also one array."""

    used: HostArray
    """0 where the feature cannot change a prediction, and otherwise 1."""

    error: HostArray
    skewness: HostArray
    freedom: HostArray
    """The `Moments` of the importance. The error is NaN where the rows are too few for one."""

    ratio_error: HostArray
    ratio_skewness: HostArray
    ratio_freedom: HostArray

    stretch: HostArray
    """The factor on both errors for an interval's upper end. It is 1 but for pooled folds."""

    fall: HostArray
    rise: HostArray
    """The most that one of the rows takes from the importance, and the most that one adds."""

    n_changed: HostArray

    rows: HostArray
    """The effective number of rows."""

    few: HostArray
    """The degrees of freedom of the few rows of a rare class or of great weight."""

    largest_loss: HostArray
    """Infinite for a loss with no bound."""

    largest_effect: HostArray
    """The most that any further row could move the importance; 0 for a loss with no bound."""

    zero_one: HostArray
    """The share of `largest_effect` that even the weakest feature may have: 0 unless each loss is
    0 or 1, and then 1, or one row's share of a cluster."""


def gather_evidence(
    scorer: Scorer, importances: HostArray, influences: Mapping[int, Influence]
) -> tuple[Evidence, str | None]:
    """Also return the reason why the sample bears no interval, or None.

    `influences` lacks the features that cannot change a prediction.
    """
    assert isinstance(scorer, RowLosses)
    size, run = sample_size(scorer), list(influences)
    reason = too_few_rows(scorer, size)
    found = Evidence(*np.zeros((len(Evidence._fields), len(importances))))
    found.used[run] = found.stretch[:] = 1
    found.freedom[:] = found.ratio_freedom[:] = math.inf
    found.rows[:], found.zero_one[:] = size.rows, scorer.zero_one / size.cluster_size
    found.largest_loss[:] = math.inf if scorer.largest_loss is None else scorer.largest_loss
    # The spread among a few rows may be small by chance, and then the kurtosis does not show them.
    few = min(size.heavy_rows + 1, size.rows - 1)
    found.few[:] = max(few if scorer.zero_one else min(few, size.rare_rows - 1), 1)
    as_if_larger = size._replace(n_rows=FEWEST_ROWS, rows=FEWEST_ROWS)
    if not run or round(size.rows) < FEWEST_IN_A_FOLD or too_few_rows(scorer, as_if_larger):
        found.error[run] = math.nan
        return found, reason

    of_differences, of_ratios, falls, rises, n_changed = zip(*influences.values(), strict=True)
    found.error[run], found.skewness[run], found.freedom[run] = np.array(of_differences).T
    found.ratio_error[run], found.ratio_skewness[run], found.ratio_freedom[run] = np.array(
        of_ratios
    ).T
    found.n_changed[run] = n_changed
    # Rows that all have the same effect have no spread, yet one with none may have been missed.
    found.fall[run], found.rise[run] = np.maximum([falls, rises], abs(importances[run]) / size.rows)
    if scorer.largest_loss is not None:
        # One more row moves the importance once as a receiver and once as a donor.
        receivers = size.rare_rows if scorer.pairwise else size.rows
        found.largest_effect[run] = scorer.largest_loss * (1 / receivers + 1 / size.rows)

    # Every pair holds a row of the rarer class, so those rows are a pairwise metric's sample.
    n_rows = min(size.rows, size.rare_rows) if scorer.pairwise else size.rows
    # The squared errors have the correction n / (n - 1) of all rows, and need that of these.
    correction = math.sqrt(n_rows / (n_rows - 1) * (1 - 1 / size.n_rows))
    found.error[:] *= correction
    found.ratio_error[:] *= correction
    return found, reason
