"""A whole run: features in batches, each batch in one sweep."""

import traceback
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.base import Engine
from gpu_pfi.errors import is_out_of_memory
from gpu_pfi.execution.accumulate import Sweep
from gpu_pfi.execution.outcome import Outcome, RowOptions
from gpu_pfi.execution.progress import Progress
from gpu_pfi.execution.tiling import TooLittleMemory, make_plan
from gpu_pfi.inference.row_effects import RowEffects, RowTally
from gpu_pfi.metrics.base import RowLosses, Scorer, SumScorer
from gpu_pfi.shuffles.donors import Donors, EveryValue, Variants

Found = TypeVar("Found")


def run(
    engine: Engine,
    donors: Donors,
    scorers: Sequence[Scorer],
    by_row: RowOptions,
    progress: Progress,
) -> list[Outcome]:
    n_variants = donors.count(engine.used)

    def attempt() -> list[Outcome]:
        progress.start(n_variants * donors.n_rows)
        return _run(engine, donors, scorers, by_row, n_variants, progress.advance)

    return within_memory(attempt, engine, donors.n_rows, n_variants)


def within_memory(
    attempt: Callable[[], Found], engine: Engine, n_rows: int, n_variants: int
) -> Found:
    """Start again in blocks if whole rows do not fit, and in smaller ones if those do not."""
    while True:
        try:
            return attempt()
        except Exception as error:
            planned = isinstance(error, TooLittleMemory)
            if not (planned or is_out_of_memory(error)):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the memory that ran out.
            batch = min(engine.batch, n_rows if engine.whole_rows else n_rows * n_variants)
            # With no memory for the smallest block either, the error should not wait for a trial.
            if engine.whole_rows and not engine.job.owed:
                if not engine.allow_blocks(n_rows, max(n_rows // 2, 2)):
                    raise
            elif planned or engine.whole_rows or batch < 2:
                raise
        if not planned:
            engine.halve(min(batch, 2 * engine.batch))


def _run(
    engine: Engine,
    donors: Donors,
    scorers: Sequence[Scorer],
    by_row: RowOptions,
    n_variants: int,
    advance: Callable[[int], object],
) -> list[Outcome]:
    plan = make_plan(engine, donors, scorers, n_variants, any(by_row))
    outcomes = [Outcome(s, len(engine.job.groups), donors.n_repeats, by_row) for s in scorers]
    for part in blocks(max(len(engine.used), 1), plan.features):
        features = engine.used[part]
        variants = donors.variants(features)
        tallies = [RowTally(scorer.targets, features) for scorer in scorers if any(by_row)]
        with engine.running(plan.threads):
            totals = Sweep(engine, donors, scorers, plan, variants, tallies).run(advance)
        for outcome, total in zip(outcomes, totals, strict=True):
            outcome.record(features, scores_from(outcome.scorer, total, variants, donors.exact))
        for outcome, total, tally in zip(outcomes, totals, tallies, strict=False):
            _record_rows(outcome, total, tally, variants, donors)
    return outcomes


def scores_from(scorer: Scorer, totals: HostArray, variants: Variants, exact: bool) -> HostArray:
    """A score for each variant; or, if `exact`, for each feature from its expected sums."""
    if not isinstance(scorer, SumScorer):
        return totals
    if exact:
        starts = [at.start for _, at in variants.runs()]
        totals = np.add.reduceat(totals * variants.share[:, None], starts)
    return scorer.finish(totals)


def _record_rows(
    outcome: Outcome, totals: HostArray, tally: RowTally, variants: Variants, donors: Donors
) -> None:
    scorer, sums = outcome.scorer, tally.sums
    assert isinstance(scorer, RowLosses)
    targets, device = scorer.targets, scorer.device
    centre = scorer.centre * targets.weights if len(targets.weights) else scorer.centre

    @lru_cache(1)
    def donated_centre(start: int, stop: int) -> Array | float:
        if isinstance(centre, float):
            return centre
        draw, credited = donors.draw(variants[start:stop]), device.xp.zeros(donors.n_rows)
        for rows in blocks(donors.n_rows, max(1024, donors.n_rows // donors.n_repeats)):
            table = draw.donors(rows)
            for source in draw.sources.tolist():
                credited[table[source]] += centre[rows]
        return credited / donors.n_repeats

    runs, squares = variants.runs()[1:], sums.squares.sum(axis=1).tolist()
    mean_weight = targets.total_weight / donors.n_rows
    for slot, (feature, at) in enumerate(runs):
        if isinstance(donors, EveryValue):
            # A donor's effect is that of giving its value to all rows, which the sums hold.
            changes = tally.scale * (totals[at] - totals[0]).sum(axis=1) / donors.n_rows
            donated = device.put(changes)[device.put(donors.distinct[feature].positions())]
            effects = RowEffects(sums.received[slot], donated, mean_weight, None)
        elif donors.exact:
            effects = RowEffects(sums.received[slot], sums.donated[slot], mean_weight, None)
        else:
            like = at if donors.bytes_per_variant else runs[0][1]  # else all share their donors
            credited = donated_centre(like.start, like.stop)
            effects = RowEffects(sums.received[slot], sums.donated[slot], credited, squares[slot])
        outcome.record_rows(feature, sums.baseline, effects)
