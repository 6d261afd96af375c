"""One sweep of an engine over some variants, which feeds every scorer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.threads import blocks, in_order
from gpu_pfi.engines.base import Engine, Predict, Predictions
from gpu_pfi.execution.tiling import Plan, split_variants
from gpu_pfi.inference.row_effects import RowTally
from gpu_pfi.metrics.base import RowLosses, Scorer, SumScorer, WholeScorer
from gpu_pfi.shuffles.donors import Donors, Draw, Variants


class _Task(NamedTuple):
    at: slice
    """Its variants, among those of the sweep."""

    rows: slice
    draw: Draw
    predict: Predict


class Sweep:
    """`tallies`, if any, has one for each scorer; the first variant is then the baseline."""

    def __init__(
        self,
        engine: Engine,
        donors: Donors,
        scorers: Sequence[Scorer],
        plan: Plan,
        variants: Variants,
        tallies: Sequence[RowTally] = (),
    ) -> None:
        self._engine, self._donors, self._scorers = engine, donors, scorers
        self._plan, self._variants, self._tallies = plan, variants, tallies
        self._whole_outputs = {s.output for s in scorers if isinstance(s, WholeScorer)}
        self._gathered: Predictions = {}
        self._first_gathered = 0
        self._lock = threading.Lock()
        self._totals: dict[int, Array] = {}

    def run(self, advance: Callable[[int], object]) -> list[HostArray]:
        """For each scorer and variant, its sums, or its score where it needs whole variants."""
        plan = self._plan
        for stretch in split_variants(self._variants, plan.gathered):
            self._first_gathered = stretch.start
            alone = int(self._engine.baseline_alone and self._variants.feature[stretch.start] < 0)
            rest = slice(stretch.start + alone, stretch.stop)
            parts = _within(rest, split_variants(self._variants[rest], plan.tile.variants))
            parts = [slice(0, 1)] * alone + parts
            for some in self._baseline_first(parts):
                tasks = self._tasks(some)
                for at, rows, sums in in_order(
                    self._predict, tasks, self._engine.device, plan.threads
                ):
                    self._add(at, sums)
                    advance((at.stop - at.start) * (rows.stop - rows.start))
            self._engine.raise_faults()
            if self._whole_outputs:
                parts = _within(stretch, blocks(stretch.stop - stretch.start, plan.scored))
                # Users' own metrics stay in the caller's thread.
                shared = all(scorer.thread_safe for scorer in self._scorers) and len(parts) > 1
                threads = plan.scoring_threads if shared else 0
                for some in self._baseline_first(parts):
                    for at, scores in in_order(self._score, some, self._engine.device, threads):
                        self._add(at, scores)
        return [to_host(self._totals[number]) for number in range(len(self._scorers))]

    def _baseline_first(self, parts: list[slice]) -> list[list[slice]]:
        """Rows' changes are taken from their baseline, which must be complete by then."""
        if self._tallies and parts[0].start == 0 and parts[1:]:
            return [parts[:1], parts[1:]]
        return [parts]

    def _tasks(self, parts: list[slice]) -> Iterator[_Task]:
        for at in parts:
            draw = self._donors.draw(self._variants[at])
            predict = self._engine.predictor(self._variants[at], draw.sources, self._donors.exact)
            n_rows, size = self._donors.n_rows, self._plan.tile.rows
            for start in range(0, n_rows, size):  # a list of very many would itself take memory
                yield _Task(at, slice(start, min(start + size, n_rows)), draw, predict)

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
                    shape = self._plan.gathered, values.shape[1], self._donors.n_rows
                    self._gathered[output] = self._engine.device.xp.empty(shape, values.dtype)
                    self._engine.device.wait()  # for this stream's earlier use of that memory
            self._gathered[output][self._among_gathered(at), :, rows] = values
        return at, rows, sums

    def _score(self, at: slice) -> tuple[slice, dict[int, Array]]:
        predictions = {k: v[self._among_gathered(at)] for k, v in self._gathered.items()}
        scores, rows = {}, slice(0, self._donors.n_rows)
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
