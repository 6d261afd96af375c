"""A whole run on this machine."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.memory import Budget
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.engines.base import Job
from gpu_pfi.engines.registry import build
from gpu_pfi.engines.stacked.calling import Call, Caller, answer_shuffles
from gpu_pfi.engines.stacked.engine import not_finite
from gpu_pfi.errors import Unsupported
from gpu_pfi.execution.accumulate import accumulate
from gpu_pfi.execution.exact import exact_donors, with_mates
from gpu_pfi.execution.outcome import Outcome, Route, report_route
from gpu_pfi.execution.progress import Progress
from gpu_pfi.execution.setup import bind_metrics, device_for, make_job, memory_limit
from gpu_pfi.execution.tiling import features_in_a_pass
from gpu_pfi.metrics.base import CallingScorer, Scorer
from gpu_pfi.models import Model
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.shuffles.choice import choose_shuffles
from gpu_pfi.shuffles.donors import BASELINE


def run_locally(parsed: ParsedModel, data: Dataset, progress: Progress) -> list[Outcome]:
    """An outcome for each metric. Raises `Unsupported` if the engine asked for cannot serve."""
    device = device_for(parsed, data)
    with device.active():
        scorers = bind_metrics(parsed.model, data, device)
        job = make_job(data, scorers, Budget(memory_limit(data, device)))
        calling = [scorer for scorer in scorers if isinstance(scorer, CallingScorer)]
        outcomes = [_run_calling_scorer(each, parsed.model, job, progress) for each in calling]
        if others := [scorer for scorer in scorers if scorer not in calling]:
            outcomes += _run_engine(parsed, job, others, progress)
        return sorted(outcomes, key=lambda outcome: scorers.index(outcome.scorer))


def _run_engine(
    parsed: ParsedModel, job: Job, scorers: Sequence[Scorer], progress: Progress
) -> list[Outcome]:
    data, (job, mates) = job.data, with_mates(job)
    engine, refusal = build(parsed, job)
    route = report_route(job.device.name, engine.name, refusal)
    engine.choose_batching(data.n_rows)
    if data.options.exact:
        donors = exact_donors(engine, scorers, data.n_rows, mates)
    else:
        donors = choose_shuffles(data, job.device, engine.job.budget)
    outcomes, rows = [Outcome(scorer, data, route) for scorer in scorers], slice(0, data.n_rows)
    progress.start(donors.count(engine.used) * data.n_rows)
    for part in blocks(max(len(engine.used), 1), features_in_a_pass(engine, donors, scorers)):
        features = engine.used[part]
        totals = accumulate(engine, donors, scorers, features, rows, progress.advance)
        for number, outcome in enumerate(outcomes):
            outcome.record(features, totals.scores(number, outcome.scorer))
            for effects in totals.effects.get(number, ()):
                outcome.record_rows(*effects)
        del totals  # Before the next pass makes its own.
    return outcomes


def _run_calling_scorer(
    scorer: CallingScorer, model: Model, job: Job, progress: Progress
) -> Outcome:
    """A scorer of `(model, X, y)` calls the model itself, so no engine can make its predictions."""
    data, name, reason = job.data, scorer.definition.name, "the metric calls the model itself"
    if job.engine not in ("auto", "stacked"):
        raise Unsupported(reason)
    if job.batch_size and job.batch_size < data.n_rows:
        raise ValueError(
            f"batch_size={job.batch_size} cannot be kept to: metric {name!r} calls the model "
            f"itself, on all {data.n_rows:,} rows. Leave out batch_size, or pass a metric's name "
            "or a gpu_pfi.Metric."
        )
    job, budget = job.for_model(model), job.budget.copy()
    donors = choose_shuffles(data, job.device, budget)
    # Each process has a stack, and a second to compare it with.
    n_processes = budget.reserve_items(
        2 * data.n_rows * (job.table.row_bytes + 16), job.n_processes
    )
    budget.require(0)
    caller = Caller(partial(_score, scorer, model), job.table, n_processes)
    fitting = budget.fitting(16 * data.n_rows + donors.bytes_per_variant)
    progress.start(len(job.groups) * donors.n_repeats)
    with model.predicting():
        scores = [caller.alone(Call(slice(0, data.n_rows)))]
        if math.isnan(scores[0]):
            raise not_finite(f"metric {name!r} is NaN", BASELINE, job.names)
        for some in answer_shuffles(caller, job.groups, donors, fitting):
            scores += some
            progress.advance(len(some))
    if (gaps := np.isnan(scores[1:])).any():
        feature = int(gaps.argmax()) // donors.n_repeats
        raise not_finite(f"metric {name!r} is NaN", feature, job.names)
    outcome = Outcome(scorer, data, Route(job.device.name, "stacked", reason))
    outcome.record(np.arange(len(job.groups)), np.array(scores))
    return outcome


def _score(scorer: CallingScorer, model: Model, X: Any) -> float:
    with model.predicting():
        return scorer.score(model.given, X)
