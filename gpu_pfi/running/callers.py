"""Scorers of `(model, X, y)`, which call the model themselves on each shuffled X."""

import numpy as np

from gpu_pfi.data import Swap
from gpu_pfi.donors import BASELINE, Donors
from gpu_pfi.engines.base import Job
from gpu_pfi.metrics.base import CallingScorer
from gpu_pfi.models import Model
from gpu_pfi.running.outcome import Outcome, RowOptions
from gpu_pfi.running.plan import TooLittleMemory
from gpu_pfi.running.progress import Progress
from gpu_pfi.workers import blocks


def run_caller(
    scorer: CallingScorer, model: Model, job: Job, donors: Donors, progress: Progress
) -> Outcome:
    table, rows = job.table, slice(0, donors.n_rows)
    needed = 2 * table.n_rows * (table.row_bytes + 16)
    if needed > job.memory:
        raise TooLittleMemory(needed)
    features = np.arange(len(job.groups))
    variants, scores = donors.variants(features), []
    progress.start(len(variants))
    stack, reused = table.stack(rows), True
    with model.predicting():
        for at in blocks(len(variants), 1):
            feature, draw = int(variants.feature[at.start]), donors.draw(variants[at])
            given = draw.donors(rows)[int(draw.sources[0])]
            swaps = [] if feature == BASELINE else [Swap(rows, job.groups[feature], given)]
            with stack.swapped(swaps) as X:
                scores.append(scorer.score(model.original, X))
                if at.start < 2 and reused:
                    with table.stack(rows).swapped(swaps) as untouched:
                        reused = table.same(X, untouched)
            stack = stack if reused else table.stack(rows)
            progress.advance(1)
    outcome = Outcome(scorer, len(features), donors.n_repeats, RowOptions(False, False))
    outcome.record(features, np.array(scores))
    return outcome
