"""Scorers of `(model, X, y)`, which call the model themselves on each shuffled X."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.arrays import HostArray
from gpu_pfi.data import Stack, Swap, Table
from gpu_pfi.donors import BASELINE, Donors, GivenDonors
from gpu_pfi.engines.base import Job
from gpu_pfi.engines.stacked import not_finite
from gpu_pfi.metrics.base import CallingScorer
from gpu_pfi.models import Model
from gpu_pfi.running.outcome import Outcome, RowOptions
from gpu_pfi.running.plan import require_memory
from gpu_pfi.running.progress import Progress
from gpu_pfi.workers import blocks

WORTH_PROCESSES = 3.0
"""In seconds of calls. Starting processes takes one or two."""


@dataclass(frozen=True)
class Calls:
    """Calls `score(X)` on private copies of a table. It pickles if `score` does."""

    score: Callable[[Any], Any]
    table: Table
    groups: Sequence[HostArray]
    donors: Donors

    def baseline(self) -> Any:
        with self._stack().swapped([]) as X:
            return self.score(X)

    def shuffled(self, features: HostArray, progress: Progress | None = None) -> list[Any]:
        """The score of each repeat of each feature.

        A copy for each call costs more than a cheap model does, so one serves them all. What a
        model writes to it stays there: if it has changed in the end, the calls are made again.
        """
        progress = progress or Progress()
        stack, scores = self._stack(), []
        for swaps in self._swaps(features):
            with stack.swapped(swaps) as X:
                scores.append(self.score(X))
            progress.advance(1)
            if len(scores) == 1 and not self._is_intact(stack, swaps):
                break
        else:
            if self._is_intact(stack, []):
                return scores
        del stack
        progress.advance(-len(scores))
        scores.clear()
        for swaps in self._swaps(features):
            with self._stack().swapped(swaps) as X:
                scores.append(self.score(X))
            progress.advance(1)
        return scores

    def shares(self, n_workers: int) -> list[HostArray]:
        """The features, cut up so that no worker waits long for another."""
        features = np.arange(len(self.groups))
        size = math.ceil(len(features) / (4 * n_workers))
        return [features[part] for part in blocks(len(features), size)]

    def _stack(self) -> Stack:
        return self.table.stack(slice(0, self.table.n_rows))

    def _swaps(self, features: HostArray) -> Iterator[list[Swap]]:
        rows, variants = slice(0, self.table.n_rows), self.donors.variants(features)[1:]
        held = isinstance(self.donors, GivenDonors)  # so drawing all at once takes no memory
        for at in blocks(len(variants), len(variants) if held else 1):
            draw = self.donors.draw(variants[at])
            given = draw.donors(rows)
            for feature, source in zip(variants.feature[at], draw.sources.tolist(), strict=True):
                yield [Swap(rows, self.groups[feature], given[source])]

    def _is_intact(self, stack: Stack, swaps: list[Swap]) -> bool:
        with stack.swapped(swaps) as X, self._stack().swapped(swaps) as untouched:
            return self.table.same(X, untouched)


def run_caller(
    scorer: CallingScorer, model: Model, job: Job, donors: Donors, progress: Progress
) -> Outcome:
    needed = 2 * job.table.n_rows * (job.table.row_bytes + 16)
    require_memory(job, needed)
    calls = Calls(partial(_score, scorer, model), job.table, job.groups, donors)
    features = np.arange(len(job.groups))
    n_calls = len(features) * donors.n_repeats
    with model.predicting():
        wall, cpu = time.perf_counter(), time.process_time()
        baseline = calls.baseline()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        fault = f"metric {scorer.definition.name!r} is NaN"
        if math.isnan(baseline):
            raise not_finite(fault, BASELINE, job.names)
        n_workers = min(job.n_jobs, len(features), job.memory // (2 * needed))
        on_host = job.device.name == "cpu" and job.table.gpu_index is model.gpu_index is None
        scores = None
        if on_host and n_workers > 1 and cpu < 1.3 * wall and wall * n_calls > WORTH_PROCESSES:
            progress.start(n_calls)
            scores = _in_processes(calls, baseline, n_workers, progress)
        if scores is None:
            progress.start(n_calls)
            scores = calls.shuffled(features, progress)
    if (gaps := np.isnan(scores)).any():
        raise not_finite(fault, int(gaps.argmax()) // donors.n_repeats, job.names)
    outcome = Outcome(scorer, len(features), donors.n_repeats, RowOptions(False, False))
    outcome.record(features, np.array([baseline, *scores]))
    return outcome


def _score(scorer: CallingScorer, model: Model, X: Any) -> float:
    with model.predicting():
        return scorer.score(model.original, X)


def _in_processes(
    calls: Calls, baseline: float, n_workers: int, progress: Progress
) -> list[float] | None:
    """None where the scorer does not pickle, or leans on state that another process lacks."""
    from joblib import Parallel, delayed

    parallel = Parallel(n_workers, backend="loky", return_as="generator")
    with suppress(Exception):  # any other error will come again in the caller's process
        [elsewhere] = parallel([delayed(calls.baseline)()])
        if math.isclose(elsewhere, baseline, rel_tol=1e-7):
            scores = []
            for some in parallel(delayed(calls.shuffled)(part) for part in calls.shares(n_workers)):
                scores += some
                progress.advance(len(some))
            return scores
    return None
