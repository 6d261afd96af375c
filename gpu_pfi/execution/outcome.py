"""What a run finds for one metric."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.errors import EngineFailure, Unsupported, warn_of_fallback
from gpu_pfi.execution.progress import Progress
from gpu_pfi.execution.record import recorded_options
from gpu_pfi.inference import row_effects as rows
from gpu_pfi.inference.intervals import confidence_intervals
from gpu_pfi.inference.row_effects import Influence, RowInfluences
from gpu_pfi.metrics.base import RowLosses, Scorer
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.results import Result
from gpu_pfi.version import __version__


class Route(NamedTuple):
    """How a run went, as a result reports it."""

    device: str
    engine: str
    engine_reason: str | None


def report_route(device: str, engine: str, refusal: Unsupported | None) -> Route:
    """Warn, before the slower run, if the refusal is a failure of ours."""
    if isinstance(refusal, EngineFailure):
        warn_of_fallback(f"The {engine} engine is used instead of a faster one: {refusal}.")
    return Route(device, engine, None if refusal is None else str(refusal))


class Outcome:
    """Filled in feature by feature. A feature that is never run keeps the baseline's score."""

    def __init__(self, scorer: Scorer, data: Dataset, route: Route) -> None:
        self.scorer, self._data, self._route, self.baseline = scorer, data, route, np.nan
        options, n_features = data.options, len(data.groups)
        self._scores = np.zeros((n_features, 1 if options.exact else options.n_repeats))
        self._run = np.zeros(n_features, bool)
        self.influences: dict[int, Influence] | None = {} if options.confidence else None
        """What an interval needs, for each feature that was run."""
        self._rows: RowInfluences | None = None
        shape = n_features, scorer.targets.n_rows
        self.row_importances = np.zeros(shape).T if options.per_row else None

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

    def is_unchanged(self, feature: int) -> bool:
        """Whether a run with intervals found no row whose loss the feature's shuffles changed."""
        influence = (self.influences or {}).get(feature)
        return influence is None or not influence.n_changed

    def result(self) -> Result:
        data, options, definition = self._data, self._data.options, self.scorer.definition
        positive = self.scorer.positive
        result = Result(
            features=list(data.names),
            metric=definition.name,
            greater_is_better=definition.greater_is_better,
            best=definition.best,
            baseline=self.baseline,
            scores=np.where(self._run[:, None], self._scores, self.baseline),
            exact=options.exact,
            n_rows=data.n_rows,
            rows=None if data.rows is None else data.rows.copy(),
            confidence=options.confidence,
            row_importances=self.row_importances,
            pos_label=None if positive is None else self.scorer.targets.classes[positive],
            conditional=options.conditional,
            seed=options.seed,
            version=__version__,
            options=recorded_options(data, definition.name),
            **self._route._asdict(),
        )
        if options.confidence is None or self.influences is None:
            return result
        found = confidence_intervals(
            self.scorer, result.importances_mean, self.influences, self.loss, options.confidence
        )
        return replace(result, **found.as_fields(result.features))

    def _worsening(self, gain: float) -> float:
        return -gain if self.scorer.definition.greater_is_better else gain


Run: TypeAlias = Callable[[ParsedModel, Dataset, Progress], list[Outcome]]
"""Finds an outcome for each metric: on this machine, or on a cluster."""
