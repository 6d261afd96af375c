"""`n_repeats="exact"`: every row's loss, averaged over all rows as donors."""

from collections.abc import Sequence

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.engines.base import Engine
from gpu_pfi.engines.linear.engine import LinearEngine
from gpu_pfi.execution.outcome import Outcome, RowOptions
from gpu_pfi.execution.tiling import require_memory
from gpu_pfi.inference.row_effects import RowEffects
from gpu_pfi.metrics.base import Scorer
from gpu_pfi.metrics.losses import SquaredError
from gpu_pfi.models import links
from gpu_pfi.shuffles.donors import BASELINE, Donors, Draw, EveryValue, Variants

FEW_VALUES = 64
SAY_INDEPENDENT = "If each row is predicted independently, say so by passing batch_size."


class EveryShift(Donors):
    """The same limit from n whole shuffles, in which each row meets each donor once.

    They are the shifts of a random order. Shifts of the rows' own would keep neighbours together.
    """

    n_repeats = 1
    exact = True

    def __init__(self, n_rows: int, device: Device) -> None:
        self.n_rows, self._device = n_rows, device
        self._order = np.random.default_rng(0).permutation(n_rows)
        self._place = np.argsort(self._order)
        self.bytes_per_variant = 16 * n_rows

    def variants(self, features: HostArray) -> Variants:
        feature = np.append(BASELINE, np.repeat(features, self.n_rows)).astype(np.int32)
        draw = np.append(0, np.tile(np.arange(self.n_rows), len(features)))
        return Variants(feature, draw, np.where(feature == BASELINE, 1, 1 / self.n_rows))

    def count(self, features: HostArray) -> int:
        return 1 + len(features) * self.n_rows

    def n_sources(self, n_variants: int) -> int:
        return n_variants

    def draw(self, variants: Variants) -> Draw:
        def donors(rows: slice) -> Array:
            shifted = (self._place[rows] + variants.draw[:, None]) % self.n_rows
            return self._device.put(self._order[shifted], np.int64)

        return Draw(np.arange(len(variants), dtype=np.int32), donors)


def exact_donors(engine: Engine, n_rows: int) -> Donors:
    if engine.repeats_rows:
        return every_value(engine, n_rows)
    pairs = len(engine.used) * n_rows**2
    if pairs > engine.most_pairs:
        faster = "" if engine.job.batch_size else f" {SAY_INDEPENDENT}"
        raise ValueError(
            f'n_repeats="exact" would take {pairs:,} predictions, where {engine.most_pairs:,} is '
            "the most: a model that may look at other rows or the index gets one whole shuffle for "
            f"each row. Pass a number of repeats, or fewer rows with n_samples.{faster}"
        )
    return EveryShift(n_rows, engine.device)


def every_value(engine: Engine, n_rows: int) -> EveryValue:
    """Refuses, before any prediction, what would take time quadratic in the rows."""
    distinct, pairs = {}, 0
    for feature in engine.used.tolist():
        distinct[feature] = engine.distinct(feature)
        n_values = len(distinct[feature].rows)
        if n_values > FEW_VALUES and not engine.few_values(feature):
            pairs += n_values * n_rows
        if pairs > engine.most_pairs:
            raise ValueError(
                f'n_repeats="exact" would take at least {pairs:,} predictions on the {engine.name} '
                f"engine, where {engine.most_pairs:,} is the most: feature "
                f"{engine.job.names[feature]!r} has {n_values:,} distinct values to try on each of "
                f"{n_rows:,} rows. Pass a number of repeats, or fewer rows with n_samples."
            )
    return EveryValue(n_rows, distinct, engine.device)


def has_closed_form(engine: Engine, scorers: Sequence[Scorer]) -> bool:
    plain = isinstance(engine, LinearEngine) and engine.head.link is links.identity
    return plain and all(isinstance(scorer, SquaredError) for scorer in scorers)


def run_closed_form(engine: Engine, scorers: Sequence[Scorer], by_row: RowOptions) -> list[Outcome]:
    """With a donor, a linear model's error is the row's error without the feature plus the donor's
    contribution, so the mean over donors needs only their moments or their order."""
    assert isinstance(engine, LinearEngine)
    row_bytes = 8 * (6 * engine.n_outputs + 12)
    require_memory(engine.job, engine.resident_bytes + row_bytes * engine.job.table.n_rows)
    outcomes = [Outcome(scorer, len(engine.job.groups), 1, by_row) for scorer in scorers]
    margins = engine.contribution(None)
    for outcome in outcomes:
        scorer = outcome.scorer
        assert isinstance(scorer, SquaredError)
        targets, xp, squared = scorer.targets, engine.device.xp, scorer.squared
        errors = margins - scorer.distances(margins[None], slice(None)).targets
        before = errors**2 if squared else abs(errors)
        means_before, equal = to_host(targets.mean(before)), xp.ones(targets.n_rows)
        weights = targets.weights if len(targets.weights) else equal
        outcome.record(engine.used[:0], scorer.of_means(means_before[None]))
        for feature in engine.used.tolist():
            parts = engine.contribution(feature)
            pairs = list(zip(errors - parts, parts, strict=True))
            after = xp.stack([_mean_loss(rest, part, equal, squared) for rest, part in pairs])
            means = np.stack([means_before, to_host(targets.mean(after))])
            outcome.record(np.array([feature]), scorer.of_means(means))
            if any(by_row):
                given = xp.stack([_mean_loss(part, rest, weights, squared) for rest, part in pairs])
                mean_weight = targets.total_weight / targets.n_rows
                donated = mean_weight * (given.mean(axis=0) - means_before.mean())
                effects = RowEffects((after - before).mean(axis=0), donated, mean_weight, None)
                outcome.record_rows(feature, before.mean(axis=0), effects)
    return outcomes


def _mean_loss(own: Array, others: Array, weights: Array, squared: bool) -> Array:
    """For each of `own`, the weighted mean over `others` of their sum, squared or absolute."""
    xp, total = namespace(own), weights.sum()
    centre = (others * weights).sum() / total
    own, others = own + centre, others - centre
    if squared:
        return own**2 + (others**2 * weights).sum() / total
    order = xp.argsort(others)
    others, weights, zero = others[order], weights[order] / total, xp.zeros(1)
    negative = xp.searchsorted(others, -own)
    share = xp.concatenate([zero, weights.cumsum()])[negative]
    moment = xp.concatenate([zero, (others * weights).cumsum()])[negative]
    return own * (1 - 2 * share) - 2 * moment
