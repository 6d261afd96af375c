"""A whole run on a cluster, as the client directs it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

import numpy as np
from distributed import Future

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.backend.threads import blocks
from gpu_pfi.execution.progress import Progress
from gpu_pfi.execution.run import scores_from
from gpu_pfi.execution.tiling import TooLittleMemory
from gpu_pfi.integrations.dask import steps
from gpu_pfi.integrations.dask.partitions import Partitions
from gpu_pfi.integrations.dask.steps import Totals, Trial
from gpu_pfi.integrations.dask.summaries import moments
from gpu_pfi.integrations.dask.tasks import AHEAD, Tasks
from gpu_pfi.integrations.dask.transfer import WithDonors
from gpu_pfi.metrics.base import Scorer, SumScorer, WholeScorer
from gpu_pfi.options import Options

LARGEST_STEP = 1 << 29
"""In bytes of rows and donors. Larger steps would be no faster, and lose more with a worker."""

FEWEST_ROWS = 64
MERGED_AT_ONCE = 4


class ClusterRun:
    """`scorers` are bound to the summary of y, and only finish what the workers have summed."""

    def __init__(
        self,
        tasks: Tasks,
        data: Partitions,
        row_bytes: int,
        trial: Trial,
        scorers: Sequence[Scorer],
        progress: Progress,
    ) -> None:
        assert trial.terms.limit is not None
        self._tasks, self._data, self._trial, self._terms = tasks, data, trial, trial.terms
        self._scorers, self._progress, self._limit = scorers, progress, trial.terms.limit
        self._workers = tasks.workers()
        # A worker holds the parcels of a few steps, coming and going, and two copies of one.
        self._room = min(self._limit // 16, LARGEST_STEP) // (row_bytes + 16)
        if self._room < 2 * FEWEST_ROWS:
            raise TooLittleMemory(8 * FEWEST_ROWS * (row_bytes + 16))

    def shuffled(self, options: Options) -> list[HostArray]:
        """For each scorer, the baseline, then each used feature's score in each repeat."""
        used, n_repeats = self._trial.used, options.n_repeats
        most = self._most_variants(len(used) * n_repeats)
        n_features = max(1, min(len(used), most))
        # Dividing the repeats sends no donor twice, so features are divided only if need be.
        n_together = min(most // n_features, self._room // FEWEST_ROWS - 1)
        passes = [
            (features, repeats)
            for features in blocks(max(len(used), 1), n_features)
            for repeats in blocks(n_repeats, n_together)
        ]
        self._progress.start(len(passes) * self._data.n_rows)
        found = np.zeros((len(self._scorers), 1 + len(used) * n_repeats))
        places = 1 + np.arange(len(used) * n_repeats).reshape(len(used), n_repeats)
        for features, repeats in passes:
            totals = self._pass(used[features], np.arange(n_repeats)[repeats], options)
            for number, scorer in enumerate(self._scorers):
                total = totals[number]
                scores = scorer.finish(total) if isinstance(scorer, SumScorer) else total
                found[number, np.append(0, places[features, repeats])] = scores
        return list(found)

    def _most_variants(self, wanted: int) -> int:
        """How many variants' predictions the workers can hold for metrics that need them whole."""
        outputs = {scorer.output for scorer in self._scorers if isinstance(scorer, WholeScorer)}
        targets = self._scorers[0].targets
        each = 8 * max(len(targets.classes), targets.n_targets) * len(outputs) * self._data.n_rows
        return max(1, len(self._workers) * self._limit // 4 // each - 1 if each else wanted)

    def _pass(self, features: HostArray, repeats: HostArray, options: Options) -> Totals:
        data, submit, workers = self._data, self._tasks.submit, self._workers
        n_steps = math.ceil(data.n_rows / (self._room // (1 + len(repeats))) / len(workers))
        size = math.ceil(data.n_rows / (max(n_steps, AHEAD) * len(workers)))
        stretches = blocks(data.n_rows, max(size, FEWEST_ROWS))
        n_variants = 1 + len(features) * len(repeats)
        whole = any(isinstance(scorer, WholeScorer) for scorer in self._scorers)
        divided = blocks(n_variants, math.ceil(n_variants / len(workers))) if whole else []
        shares: list[list[Future]] = [[] for _ in divided]

        def start(number: int, rows: slice) -> Future:
            worker = workers[number % len(workers)]
            wanted = WithDonors(
                rows, repeats, data.n_rows, options.n_repeats, options.seed, self._trial.gpu
            )
            given = data.row_data(rows), data.template, *data.send(wanted)
            made = submit(steps.shuffle, self._terms, features, *given, on=worker)
            for kept, variants in zip(shares, divided, strict=True):
                kept.append(submit(steps.share, made, variants, on=worker, rank=2))
            return submit(itemgetter(0), made, on=worker, rank=2)

        totals = self._add(stretches, map(start, range(len(stretches)), stretches))
        if whole:
            y = data.row_data(slice(0, data.n_rows))
            scoring = [
                submit(steps.score, self._terms, data.template, y, *kept, on=worker)
                for kept, worker in zip(shares, workers, strict=False)
            ]
            scores = self._tasks.client.gather(scoring)
            totals |= {n: np.concatenate([each[n] for each in scores]) for n in scores[0]}
        return totals

    def _add(self, stretches: Sequence[slice], started: Iterable[Future]) -> Totals:
        totals: Totals = {}
        for rows, sums in zip(stretches, self._tasks.in_order(started), strict=True):
            totals = {number: totals.get(number, 0) + part for number, part in sums.items()}
            self._progress.advance(rows.stop - rows.start)
        return totals

    def exact(self) -> list[HostArray]:
        """For each scorer, the baseline, then each used feature's score. No partition moves."""
        data, submit, used = self._data, self._tasks.submit, self._trial.used
        stretches = self._local_stretches()
        self._progress.start(data.n_rows)
        if self._trial.has_moments:
            return self._from_moments(stretches)
        values = self._merged_values(stretches)
        histograms = submit(itemgetter(1), values).result()

        def start(rows: slice) -> Future:
            given = values, data.row_data(rows), data.template, *data.local(rows)
            return submit(steps.give_values, self._terms, used, *given, on=data.holder(rows.start))

        totals = self._add(stretches, map(start, stretches))
        variants = steps.every_value(histograms, 0, Device()).variants(used)
        return [scores_from(s, totals[n], variants, True) for n, s in enumerate(self._scorers)]

    def _local_stretches(self) -> list[slice]:
        """Each within one partition, and taken from the workers in turn."""
        turns: dict[str | None, int] = {}
        found = []
        for span in self._data.spans:
            holder = self._data.holder(span.start)
            for part in blocks(span.stop - span.start, self._room):
                turns[holder] = turns.get(holder, 0) + 1
                found.append((turns[holder], span.start + part.start, span.start + part.stop))
        return [slice(start, stop) for _, start, stop in sorted(found)]

    def _merged_values(self, stretches: Sequence[slice]) -> Future:
        data, submit, terms = self._data, self._tasks.submit, self._terms
        parts = [
            submit(steps.count_values, terms, data.template, *data.local(rows), rank=1)
            for rows in stretches
        ]
        while len(parts) > 1:
            parts = [
                submit(steps.merge_values, terms, data.template, *parts[some], rank=2)
                for some in blocks(len(parts), MERGED_AT_ONCE)
            ]
        return parts[0]

    def _from_moments(self, stretches: Sequence[slice]) -> list[HostArray]:
        """A linear model's error with a donor is the sum of two independent terms."""
        data = self._data

        def started() -> Iterator[Future]:
            for rows in stretches:
                given = self._terms, data.row_data(rows), data.template, *data.local(rows)
                yield self._tasks.submit(steps.linear_moments, *given, on=data.holder(rows.start))
                self._progress.advance(rows.stop - rows.start)

        found, weights = zip(*self._tasks.in_order(started()), strict=True)
        mean = variance = np.zeros(())
        for (means, variances), weight in zip(
            np.stack(found, -1), np.array(weights).T, strict=True
        ):
            centre, between = moments(means, weight)
            mean, variance = mean + centre, variance + between + moments(variances, weight)[0]
        sums = (mean**2 + variance) * self._scorers[0].targets.total_weight
        return [scorer.finish(sums) for scorer in self._scorers if isinstance(scorer, SumScorer)]
