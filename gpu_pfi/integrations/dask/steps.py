"""The tasks that use the model or the metrics. All of them run on workers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data.targets import RowData
from gpu_pfi.engines.base import Predictions
from gpu_pfi.engines.linear.engine import LinearEngine
from gpu_pfi.errors import Unsupported
from gpu_pfi.execution import exact
from gpu_pfi.execution.accumulate import Sweep
from gpu_pfi.execution.run import within_memory
from gpu_pfi.execution.tiling import TooLittleMemory, make_plan
from gpu_pfi.integrations.dask.summaries import moments
from gpu_pfi.integrations.dask.transfer import Block, RowBatch, join_like, take, unpack
from gpu_pfi.integrations.dask.worker import Terms, WorkerContext, worker_context
from gpu_pfi.metrics.base import Scorer, SumScorer, WholeScorer
from gpu_pfi.metrics.losses import SquaredError
from gpu_pfi.models import Output
from gpu_pfi.shuffles.donors import Distinct, Donors, EveryValue, GivenDonors

Totals: TypeAlias = dict[int, HostArray]
"""For some metrics, by number: each variant's sums, or its score."""

Histograms: TypeAlias = dict[int, tuple[HostArray, HostArray]]
"""For each feature, an example row of each distinct value, and how many rows have that value."""


class Trial(NamedTuple):
    """What an engine makes of a sample of the rows."""

    terms: Terms
    engine: str
    device: str
    gpu: int | None
    used: HostArray
    has_moments: bool
    """Whether "exact" follows from the moments of each feature's contribution."""


def try_out(terms: Terms, sample: Block) -> Trial | Unsupported:
    with worker_context(terms, sample) as rows:
        try:
            engine, device = rows.engine_for(rows.data.table.n_rows), rows.device
        except Unsupported as refusal:
            return refusal  # an ordinary answer, which the worker should not log as a failure
        gpu = device.index if isinstance(device, Gpu) else None
        agreed = replace(
            terms,
            device="cpu" if gpu is None else "cuda",
            limit=rows.limit,
            rounder=engine.rounder if isinstance(engine, LinearEngine) else None,
        )
        squared = all(getattr(scorer, "squared", False) for scorer in rows.scorers)
        closed = squared and exact.has_closed_form(engine, rows.scorers)
        return Trial(agreed, engine.name, device.name, gpu, engine.used, closed)


class _Keeper(WholeScorer):
    """Keeps the predictions for a metric that needs the other workers' rows too."""

    thread_safe = False  # so that they come in order

    def __init__(self, scorer: Scorer) -> None:
        super().__init__(scorer.definition, scorer.targets, scorer.output)
        self.kept: list[Array] = []

    def scores(self, predictions: Array) -> Array:
        self.kept.append(predictions.copy())
        return self.device.xp.zeros(len(predictions))


def _sweep(rows: WorkerContext, donors: Donors, features: HostArray) -> tuple[Totals, Predictions]:
    engine = rows.engine_for(donors.n_rows)
    summing = {n: s for n, s in enumerate(rows.scorers) if isinstance(s, SumScorer)}
    variants = donors.variants(features)

    def attempt() -> tuple[Totals, Predictions]:
        keepers = {s.output: _Keeper(s) for s in rows.scorers if isinstance(s, WholeScorer)}
        scorers = [*summing.values(), *keepers.values()]
        plan = make_plan(engine, donors, scorers, len(variants), False)
        with engine.running(plan.threads):
            totals = Sweep(engine, donors, scorers, plan, variants).run(lambda done: None)
        kept = {output: rows.device.xp.concatenate(each.kept) for output, each in keepers.items()}
        return dict(zip(summing, totals, strict=False)), kept

    return within_memory(attempt, engine, donors.n_rows, len(variants))


def shuffle(
    terms: Terms, features: HostArray, row_data: RowData, template: Block, *parcels: RowBatch
) -> tuple[Totals, Predictions]:
    """The parcels hold the observed rows, then their donors for one repeat after another."""
    with worker_context(terms, unpack(template, *parcels), [row_data]) as rows:
        n_own, device = len(row_data.y), rows.device
        given = device.xp.arange(n_own, rows.data.table.n_rows, dtype=np.int64)
        return _sweep(rows, GivenDonors(given.reshape(-1, n_own), device), features)


def share(made: tuple[Totals, Predictions], variants: slice) -> Predictions:
    return {output: values[variants].copy() for output, values in made[1].items()}


def score(terms: Terms, template: Block, row_data: RowData, *shares: Predictions) -> Totals:
    """The metrics that need all rows, for the few variants in these shares."""
    with worker_context(terms, template, [row_data], whole=True) as rows:
        whole = {n: s for n, s in enumerate(rows.scorers) if isinstance(s, WholeScorer)}
        first = list(shares[0].values())
        scoring = max(scorer.bytes_per_prediction for scorer in whole.values())
        each = len(row_data.y) * (scoring + sum(v.shape[1] * v.itemsize for v in first))
        needed = each + (1 + len(whole)) * rows.scorers[0].targets.nbytes
        if needed > rows.limit * 3 // 4:
            raise TooLittleMemory(needed)

        def joined(output: Output, at: slice) -> Array:
            return rows.device.xp.concatenate([rows.device.put(s[output][at]) for s in shares], 2)

        parts = blocks(len(first[0]), max(1, rows.limit // 4 // each))
        return {
            number: np.concatenate([to_host(s.scores(joined(s.output, at))) for at in parts])
            for number, s in whole.items()
        }


def count_values(terms: Terms, template: Block, parcel: RowBatch) -> tuple[Block, Histograms]:
    X = unpack(template, parcel)
    with worker_context(terms, X) as rows:
        distinct = exact.every_value(rows.engine(), rows.data.n_rows).distinct
        return _examples_only(X, {f: (each.rows, each.counts) for f, each in distinct.items()})


def merge_values(
    terms: Terms, template: Block, *parts: tuple[Block, Histograms]
) -> tuple[Block, Histograms]:
    starts = np.cumsum([0, *(examples.shape[0] for examples, _ in parts)])
    X = join_like(template, [examples for examples, _ in parts], np.arange(starts[-1]))
    merged: Histograms = {}
    with worker_context(terms, X) as rows:
        for feature, each in exact.every_value(rows.engine(), rows.data.n_rows).distinct.items():
            value, counts = to_host(each.positions()), np.zeros(len(each.rows), np.int64)
            for start, (_, histograms) in zip(starts, parts, strict=False):
                examples, own = histograms[feature]
                np.add.at(counts, value[start + examples], own)
            merged[feature] = each.rows[counts > 0], counts[counts > 0]
        return _examples_only(X, merged)


def _examples_only(X: Block, histograms: Histograms) -> tuple[Block, Histograms]:
    kept = np.unique(np.concatenate([[0], *(examples for examples, _ in histograms.values())]))
    renumbered = {f: (np.searchsorted(kept, at), counts) for f, (at, counts) in histograms.items()}
    return take(X, kept), renumbered


def every_value(histograms: Histograms, n_rows: int, device: Device) -> EveryValue:
    """For a table in which the examples follow the `n_rows` rows that receive."""
    distinct = {
        feature: Distinct(n_rows + examples, counts, _no_positions)
        for feature, (examples, counts) in histograms.items()
    }
    return EveryValue(n_rows, distinct, device)


def _no_positions() -> Array:
    raise AssertionError("Only the effects of single rows need their values' positions.")


def give_values(
    terms: Terms,
    features: HostArray,
    values: tuple[Block, Histograms],
    row_data: RowData,
    template: Block,
    parcel: tuple[Block, HostArray],
) -> Totals:
    n_own, (examples, histograms) = len(row_data.y), values
    X = join_like(template, [parcel[0], examples], np.arange(n_own + examples.shape[0]))
    with worker_context(terms, X, [row_data]) as rows:
        return _sweep(rows, every_value(histograms, n_own, rows.device), features)[0]


def linear_moments(
    terms: Terms, row_data: RowData, template: Block, parcel: RowBatch
) -> tuple[HostArray, Sequence[float]]:
    """Means and variances, (2, 2, variants, targets): of the rows' errors without a feature, and
    of its contribution. With the weight that each has: donors are unweighted."""
    with worker_context(terms, unpack(template, parcel), [row_data]) as rows:
        engine, n_own, scorer = rows.engine(), len(row_data.y), rows.scorers[0]
        assert isinstance(engine, LinearEngine)
        assert isinstance(scorer, SquaredError)
        margins = engine.contribution(None)
        errors = to_host(margins - scorer.distances(margins[None], slice(None)).targets[:, :n_own])
        found = [(moments(errors, row_data.weights), moments(np.zeros_like(errors), None))]
        for feature in engine.used.tolist():
            part = to_host(engine.contribution(feature))
            found.append((moments(errors - part, row_data.weights), moments(part, None)))
        weight = n_own if row_data.weights is None else float(row_data.weights.sum())
        return np.moveaxis(np.array(found), 0, 2), (weight, n_own)
