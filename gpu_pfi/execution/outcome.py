"""What a run finds for one metric."""

from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.inference import row_effects as rows
from gpu_pfi.inference.row_effects import Influence, RowInfluences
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
        self.influences: dict[int, Influence] | None = {} if by_row.errors else None
        """What an interval needs, for each feature that was run."""
        self._rows: RowInfluences | None = None
        shape = n_features, scorer.targets.n_rows
        self.row_importances = np.zeros(shape).T if by_row.importances else None

    @property
    def scores(self) -> HostArray:
        return np.where(self._run[:, None], self._scores, self.baseline)

    @property
    def loss(self) -> float:
        """How far the baseline is from the metric's best value; 0 if that is not known."""
        definition = self.scorer.definition
        if definition.best is None:
            return 0.0
        return self._worsening(self.baseline - definition.best)

    def record(self, features: HostArray, scores: HostArray) -> None:
        """`scores` is the baseline, then each feature's in turn."""
        if self.scorer.definition.negated:
            scores = 0.0 - scores
        self.baseline, self._run[features] = float(scores[0]), True
        self._scores[features] = scores[1:].reshape(len(features), self._scores.shape[1])

    def record_rows(self, feature: int, baseline: Array, effects: rows.RowEffects) -> None:
        scorer, targets = self.scorer, self.scorer.targets
        assert isinstance(scorer, RowLosses)
        importance = self._worsening(float(self._scores[feature].mean() - self.baseline))
        if self.influences is not None:
            n_repeats = self._scores.shape[1]
            with np.errstate(over="ignore", invalid="ignore"):  # such an interval is withheld
                self._rows = self._rows or RowInfluences(scorer, targets, baseline, self.loss)
                self.influences[feature] = self._rows.summarise(effects, importance, n_repeats)
        if self.row_importances is not None:
            self.row_importances[:, feature] = rows.row_importances(
                scorer, targets, baseline, effects.received, importance
            )

    def _worsening(self, gain: float) -> float:
        return -gain if self.scorer.definition.greater_is_better else gain
