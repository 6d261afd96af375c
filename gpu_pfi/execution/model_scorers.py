"""Scorers of `(model, X, y)`, which call the model themselves on each shuffled X."""

import math
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.engines.base import Job
from gpu_pfi.engines.stacked.calling import Call, Caller, answer_shuffles
from gpu_pfi.engines.stacked.engine import not_finite
from gpu_pfi.execution.outcome import Outcome, RowOptions
from gpu_pfi.execution.progress import Progress
from gpu_pfi.execution.tiling import require_memory
from gpu_pfi.metrics.base import CallingScorer
from gpu_pfi.models import Model
from gpu_pfi.shuffles.donors import BASELINE, Donors


def run_caller(
    scorer: CallingScorer, model: Model, job: Job, donors: Donors, progress: Progress
) -> Outcome:
    name, n_rows = scorer.definition.name, job.table.n_rows
    if job.batch_size and job.batch_size < n_rows:
        raise ValueError(
            f"batch_size={job.batch_size} cannot be kept to: metric {name!r} calls the model "
            f"itself, on all {n_rows:,} rows. Leave out batch_size, or pass a metric's name or a "
            "gpu_pfi.Metric."
        )
    needed = 2 * n_rows * (job.table.row_bytes + 16)
    require_memory(job, needed)
    n_processes = max(min(job.n_processes, job.memory // (2 * needed)), 1)
    caller = Caller(partial(_score, scorer, model), job.table, n_processes)
    progress.start(len(job.groups) * donors.n_repeats)
    with model.predicting():
        scores = [caller.alone(Call(slice(0, n_rows)))]
        if math.isnan(scores[0]):
            raise not_finite(f"metric {name!r} is NaN", BASELINE, job.names)
        for some in answer_shuffles(caller, job.groups, donors, (job.memory - needed) // 4):
            scores += some
            progress.advance(len(some))
    if (gaps := np.isnan(scores[1:])).any():
        feature = int(gaps.argmax()) // donors.n_repeats
        raise not_finite(f"metric {name!r} is NaN", feature, job.names)
    outcome = Outcome(scorer, len(job.groups), donors.n_repeats, RowOptions(False, False))
    outcome.record(np.arange(len(job.groups)), np.array(scores))
    return outcome


def _score(scorer: CallingScorer, model: Model, X: Any) -> float:
    with model.predicting():
        return scorer.score(model.original, X)
