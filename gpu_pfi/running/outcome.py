"""What a run finds for one metric."""

from typing import NamedTuple

import numpy as np

from gpu_pfi.arrays import Array, HostArray
from gpu_pfi.metrics import rows
from gpu_pfi.metrics.base import RowLosses, Scorer


class RowOptions(NamedTuple):
    errors: bool
    importances: bool


class Outcome:
    """Filled in feature by feature. A feature that is never run keeps the baseline's score."""

    def __init__(self, scorer: Scorer, n_features: int, n_repeats: int, by_row: RowOptions) -> None:
        self.scorer, self.baseline = scorer, np.nan
        self._scores = np.zeros((n_features, n_repeats))
        self._run = np.zeros(n_features, bool)
        self.errors = np.zeros(n_features) if by_row.errors else None
        """The standard error of each mean importance."""
        shape = n_features, scorer.targets.n_rows
        self.row_importances = np.zeros(shape).T if by_row.importances else None

    @property
    def scores(self) -> HostArray:
        return np.where(self._run[:, None], self._scores, self.baseline)

    def record(self, features: HostArray, scores: HostArray) -> None:
        """`scores` is the baseline, then each feature's in turn."""
        if self.scorer.definition.negated:
            scores = 0.0 - scores
        self.baseline, self._run[features] = float(scores[0]), True
        self._scores[features] = scores[1:].reshape(len(features), self._scores.shape[1])

    def record_rows(self, feature: int, baseline: Array, effects: rows.RowEffects) -> None:
        scorer, targets = self.scorer, self.scorer.targets
        assert isinstance(scorer, RowLosses)
        if self.errors is not None:
            n_repeats = self._scores.shape[1]
            self.errors[feature] = rows.standard_error(
                scorer, targets, baseline, effects, n_repeats
            )
        if self.row_importances is not None:
            gain = float(self._scores[feature].mean() - self.baseline)
            # The loss of every metric with row losses rises as the metric gets worse.
            worse = -gain if scorer.definition.greater_is_better else gain
            self.row_importances[:, feature] = rows.row_importances(
                targets, effects.received, worse
            )
