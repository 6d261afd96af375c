"""`accumulate`: one pass over some rows and features, whose totals merge with those of other rows.

A local run and a run on a cluster are both loops over it.
"""

import logging
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_host
from gpu_pfi.backend.memory import TooLittleMemory
from gpu_pfi.backend.threads import blocks, in_order
from gpu_pfi.data.partition import strata_of
from gpu_pfi.engines.base import Engine, Predict, Predictions, Tile
from gpu_pfi.errors import is_out_of_memory
from gpu_pfi.execution.tiling import Plan, make_plan, narrowed, split_variants
from gpu_pfi.inference.row_effects import RowEffects, RowTally
from gpu_pfi.metrics.base import RowLosses, Scorer, SumScorer, WholeScorer
from gpu_pfi.shuffles.donors import Donors, Draw, EveryRow, EveryValue, Variants

_log = logging.getLogger("gpu_pfi")

Effects: TypeAlias = Iterable[tuple[int, Array, RowEffects]]
"""Each feature, with the rows' baseline losses and its effects on them."""


@dataclass
class Totals:
    """What a pass found. Its arrays have the baseline first, then each feature's repeats."""

    sums: dict[int, HostArray]
    """By each metric's position. One that needs all rows at once has its scores here, if the pass
    had all rows."""

    predictions: Predictions = field(default_factory=dict)
    """Otherwise what it will need, on the device."""

    effects: dict[int, Effects] = field(default_factory=dict)
    """By each metric's position, for intervals. Only a pass over all rows has them."""

    @staticmethod
    def merge(parts: Sequence["Totals"]) -> "Totals":
        """The totals of the same variants on all these passes' rows, which follow each other."""
        first = parts[0]
        return Totals(
            {number: np.sum([part.sums[number] for part in parts], 0) for number in first.sums},
            {
                output: namespace(values).concatenate([p.predictions[output] for p in parts], 2)
                for output, values in first.predictions.items()
            },
        )

    def scores(self, number: int, scorer: Scorer) -> HostArray:
        sums = self.sums[number]
        return scorer.finish(sums) if isinstance(scorer, SumScorer) else sums


def accumulate(
    engine: Engine,
    donors: Donors,
    scorers: Sequence[Scorer],
    features: HostArray,
    rows: slice,
    advance: Callable[[int], object] = lambda done: None,
) -> Totals:
    """Score these features' variants on these rows. `advance` is told of each tile's size.

    An engine that can sum the loss that the metrics declare does so. Otherwise it predicts tiles,
    which start again in smaller batches if the device or the model runs out of memory.
    """
    n_rows, variants = rows.stop - rows.start, donors.variants(features)
    if isinstance(donors, EveryRow):
        _log_pass(engine, "closed form", Tile(1, n_rows), 0)
        return _in_closed_form(engine, donors, scorers, features, rows)
    loss, *others = {scorer.definition.loss for scorer in scorers}
    if loss and not others and not engine.job.data.options.by_row:
        sums = engine.fused_sums(loss, scorers[0].targets, donors, features, rows)
        if sums is not None:
            threads = engine.threads(sums.size * n_rows)
            _log_pass(engine, "fused", Tile(len(variants), n_rows), threads)
            advance(len(variants) * n_rows)
            return Totals(dict.fromkeys(range(len(scorers)), _by_feature(sums, donors, variants)))
    while True:
        try:
            plan = make_plan(engine, donors, scorers, len(variants), n_rows)
            runner = engine
            if n_rows == scorers[0].targets.n_rows:
                runner, plan = narrowed(engine, donors, scorers, plan, len(variants))
            _log_pass(runner, runner.kernel(donors.exact), plan.tile, plan.threads)
            with runner.running(plan.threads):
                return _Pass(runner, donors, scorers, plan, variants, rows).run(advance)
        except Exception as error:
            if not _make_room(engine, error, n_rows, len(variants)):
                raise


def _by_feature(sums: HostArray, donors: Donors, variants: Variants) -> HostArray:
    """For "exact", a feature's variants become one, with their expected sums."""
    if not donors.averaged:
        return sums
    starts = [at.start for _, at in variants.runs()]
    return np.asarray(np.add.reduceat(sums * variants.share[:, None], starts))


def _mean_receiver(scorer: Scorer) -> Array | float:
    """The `donated_centre` of "exact": for each row, the mean over all that it may give to."""
    assert isinstance(scorer, RowLosses)
    targets = scorer.targets
    strata = strata_of(targets.row_data.within, scorer.device)
    if strata is None:
        return targets.total_weight / targets.n_rows
    weights = targets.weights if len(targets.weights) else scorer.device.xp.ones(targets.n_rows)
    centre = scorer.centre * weights
    return strata.without_own(strata.sums(centre)[strata.labels], centre)


def _log_pass(engine: Engine, kernel: str, tile: Tile, threads: int) -> None:
    facts = {"engine": engine.name, "kernel": kernel, "tile": tile, "threads": max(threads, 1)}
    _log.debug(
        "engine=%(engine)s kernel=%(kernel)s %(tile)s threads=%(threads)s", facts, extra=facts
    )


def _make_room(engine: Engine, error: Exception, n_rows: int, n_variants: int) -> bool:
    """After an error for want of memory, go over to blocks of rows, or to smaller ones."""
    planned = isinstance(error, TooLittleMemory)
    if not (planned or is_out_of_memory(error)):
        return False
    traceback.clear_frames(error.__traceback__)  # They hold the memory that ran out.
    batch = min(engine.batch, n_rows if engine.whole_rows else n_rows * n_variants)
    if engine.whole_rows:
        # With no memory for the smallest block either, the error should not wait for a trial.
        if engine.job.budget.left < 0 or not engine.allow_blocks(n_rows, max(n_rows // 2, 2)):
            return False
    elif planned or batch < 2:
        return False
    if not planned:
        engine.halve(min(batch, 2 * engine.batch))  # A trial may have halved it already.
    return True


def _in_closed_form(
    engine: Engine, donors: EveryRow, scorers: Sequence[Scorer], features: HostArray, rows: slice
) -> Totals:
    form, by_row, totals = engine.closed_form(), engine.job.data.options.by_row, Totals({})
    assert form is not None and (rows.start, rows.stop) == (0, form.margins.shape[1])
    for number, scorer in enumerate(scorers):
        assert isinstance(scorer, SumScorer) and scorer.definition.loss
        targets, effects = scorer.targets, []
        sums = [to_host(scorer.sums(form.margins[None], rows))]
        if by_row:
            errors = abs(form.margins - targets.truth)
            mean_weight = _mean_receiver(scorer)
            baseline = (errors**2 if scorer.definition.loss == "squared" else errors).mean(axis=0)
        for slot, feature in enumerate(features.tolist()):
            given = donors.contributions
            given = None if given is None else engine.device.put(given[slot])
            found = form.expected(scorer.definition.loss, targets, feature, given, by_row)
            sums.append(found.sums[None])
            if by_row:
                own = RowEffects(found.received, found.donated, mean_weight, None)
                effects.append((feature, baseline, own))
        totals.sums[number], totals.effects[number] = np.concatenate(sums), effects
    return totals


class _Task(NamedTuple):
    at: slice
    """Its variants, among those of the sweep."""

    rows: slice
    draw: Draw
    predict: Predict


class _Pass:
    """Feeds an engine's tiles to every metric.

    A metric of sums takes each tile as it comes. For one that needs all rows, the tiles of
    `plan.gathered` variants are put together first.
    """

    def __init__(
        self,
        engine: Engine,
        donors: Donors,
        scorers: Sequence[Scorer],
        plan: Plan,
        variants: Variants,
        rows: slice,
    ) -> None:
        self._engine, self._donors, self._scorers = engine, donors, scorers
        self._plan, self._variants, self._rows = plan, variants, rows
        features, by_row = np.unique(variants.feature[1:]), engine.job.data.options.by_row
        self._tallies = [RowTally(scorer.targets, features) for scorer in scorers if by_row]
        self._whole_outputs = {s.output for s in scorers if isinstance(s, WholeScorer)}
        self._gathered: Predictions = {}
        self._first_gathered = 0
        self._lock = threading.Lock()
        self._totals: dict[int, Array] = {}

    def run(self, advance: Callable[[int], object]) -> Totals:
        plan, device, threads, kept = self._plan, self._engine.device, self._plan.threads, []
        has_all_rows = self._rows == slice(0, self._scorers[0].targets.n_rows)
        for stretch in plan.stretches(self._variants):
            self._first_gathered = stretch.start
            alone = int(self._engine.baseline_alone and self._variants.feature[stretch.start] < 0)
            rest = slice(stretch.start + alone, stretch.stop)
            parts = _within(rest, split_variants(self._variants[rest], plan.tile.variants))
            parts = [slice(0, 1)] * alone + parts
            for some in self._baseline_first(parts):
                for at, rows, sums in in_order(self._predict, self._tasks(some), device, threads):
                    self._add(at, sums)
                    advance((at.stop - at.start) * (rows.stop - rows.start))
            self._engine.raise_faults()
            if self._whole_outputs and not has_all_rows:
                own = self._among_gathered(stretch)
                kept.append({key: values[own].copy() for key, values in self._gathered.items()})
            elif self._whole_outputs:
                parts = _within(stretch, blocks(stretch.stop - stretch.start, plan.scored))
                # Users' own metrics stay in the caller's thread.
                shared = all(scorer.thread_safe for scorer in self._scorers) and len(parts) > 1
                scoring = plan.scoring_threads if shared else 0
                for some in self._baseline_first(parts):
                    for at, scores in in_order(self._score, some, device, scoring):
                        self._add(at, scores)
        sums, xp = {n: to_host(total) for n, total in self._totals.items()}, device.xp
        return Totals(
            {n: _by_feature(total, self._donors, self._variants) for n, total in sums.items()},
            {key: xp.concatenate([each[key] for each in kept]) for key in self._gathered if kept},
            {n: self._effects(n, tally, sums[n]) for n, tally in enumerate(self._tallies)},
        )

    def _effects(self, number: int, tally: RowTally, totals: HostArray) -> Effects:
        scorer, sums = self._scorers[number], tally.sums
        donors, variants = self._donors, self._variants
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
        mean_weight = _mean_receiver(scorer) if donors.averaged else 0.0
        for slot, (feature, at) in enumerate(runs):
            if isinstance(donors, EveryValue):
                # A donor's effect is that of giving its value to all rows, which the sums hold.
                changes = tally.scale * (totals[at] - totals[0]).sum(axis=1) / donors.n_rows
                donated = device.put(changes)[device.put(donors.distinct[feature].positions())]
                effects = RowEffects(sums.received[slot], donated, mean_weight, None)
            elif donors.averaged:
                effects = RowEffects(sums.received[slot], sums.donated[slot], mean_weight, None)
            else:
                like = at if donors.bytes_per_variant else runs[0][1]  # else all share their donors
                credited = donated_centre(like.start, like.stop)
                received, donated = sums.received[slot], sums.donated[slot]
                effects = RowEffects(received, donated, credited, squares[slot])
            yield feature, sums.baseline, effects

    def _baseline_first(self, parts: list[slice]) -> list[list[slice]]:
        """Rows' changes are taken from their baseline, which must be complete by then."""
        if (self._tallies or self._plan.narrow) and parts[0].start == 0 and parts[1:]:
            return [parts[:1], parts[1:]]
        return [parts]

    def _tasks(self, parts: list[slice]) -> Iterator[_Task]:
        for at in parts:
            draw = self._donors.draw(self._variants[at])
            predict = self._engine.predictor(self._variants[at], draw.sources, self._donors.exact)
            stop, size = self._rows.stop, self._plan.tile.rows
            for start in range(self._rows.start, stop, size):  # A list would itself take memory.
                yield _Task(at, slice(start, min(start + size, stop)), draw, predict)

    def _predict(self, task: _Task) -> tuple[slice, slice, dict[int, Array]]:
        at, rows, draw, predict = task
        donors = draw.donors(rows)
        predictions, sums = predict(rows, donors), {}
        for number, scorer in enumerate(self._scorers):
            if isinstance(scorer, SumScorer):
                sums[number] = scorer.sums(predictions[scorer.output], rows)
                self._tally(number, predictions, at, rows, draw, donors)
        for output in self._whole_outputs:
            values = predictions[output]
            with self._lock:
                if output not in self._gathered:
                    shape = self._plan.gathered, values.shape[1], self._rows.stop - self._rows.start
                    self._gathered[output] = self._engine.device.xp.empty(shape, values.dtype)
                    self._engine.device.wait()  # for this stream's earlier use of that memory
            among = slice(rows.start - self._rows.start, rows.stop - self._rows.start)
            self._gathered[output][self._among_gathered(at), :, among] = values
        return at, rows, sums

    def _score(self, at: slice) -> tuple[slice, dict[int, Array]]:
        predictions = {k: v[self._among_gathered(at)] for k, v in self._gathered.items()}
        scores, rows = {}, self._rows
        for number, scorer in enumerate(self._scorers):
            if isinstance(scorer, WholeScorer):
                scores[number] = scorer.scores(predictions[scorer.output])
                if self._tallies:
                    draw = self._donors.draw(self._variants[at])
                    self._tally(number, predictions, at, rows, draw, draw.donors(rows))
        return at, scores

    def _tally(
        self, number: int, made: Predictions, at: slice, rows: slice, draw: Draw, donors: Array
    ) -> None:
        scorer = self._scorers[number]
        if self._tallies and isinstance(scorer, RowLosses):
            losses = scorer.distances(made[scorer.output], rows)
            self._tallies[number].add(losses, self._variants[at], rows, draw.sources, donors)

    def _among_gathered(self, at: slice) -> slice:
        return slice(at.start - self._first_gathered, at.stop - self._first_gathered)

    def _add(self, at: slice, parts: dict[int, Array]) -> None:
        for number, part in parts.items():
            if number not in self._totals:
                shape = len(self._variants), *part.shape[1:]
                self._totals[number] = self._engine.device.xp.zeros(shape)
            self._totals[number][at] += part
        if self._plan.threads:
            self._engine.device.wait()  # the parts' memory goes back to another thread's stream


def _within(stretch: slice, parts: list[slice]) -> list[slice]:
    return [slice(stretch.start + part.start, stretch.start + part.stop) for part in parts]
