"""Squared errors of a linear model, where making each shuffled margin would be most of the time."""

import math
from collections.abc import Sequence

import numpy as np

from gpu_pfi.backend.arrays import Array, to_host
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.backend.threads import blocks, in_order
from gpu_pfi.engines.base import Engine
from gpu_pfi.engines.linear.engine import LinearEngine
from gpu_pfi.execution.outcome import Outcome, RowOptions
from gpu_pfi.execution.progress import Progress
from gpu_pfi.metrics.base import Scorer
from gpu_pfi.metrics.losses import SquaredError
from gpu_pfi.models import links
from gpu_pfi.shuffles.donors import Donors, SharedDonors
from gpu_pfi_kernels.linear_errors import ROWS, sum_linear_errors

VALUES_AT_ONCE = {"cpu": 1 << 23, "gpu": 1 << 32}


def can_sum_at_once(
    engine: Engine, donors: Donors, scorers: Sequence[Scorer], by_row: RowOptions
) -> bool:
    """The kernel does every column, so most of them should be features of their own."""
    if not isinstance(engine, LinearEngine) or not isinstance(donors, SharedDonors) or any(by_row):
        return False
    n_rows, width = _block_rows(engine, donors), engine.encoded.width
    teams = engine.device.teams(sum_linear_errors, math.ceil(n_rows / ROWS))
    sums = (teams + 4 * engine.n_outputs) * donors.n_repeats * width
    needed = 8 * (sums + (donors.n_repeats + 5) * n_rows) * (2 * engine.job.n_jobs + 1)
    return (
        engine.head.link is links.identity
        and engine.n_outputs == scorers[0].targets.n_targets
        and all(isinstance(scorer, SquaredError) and scorer.squared for scorer in scorers)
        and engine.encoded.whole is not None
        and all(len(columns) <= 1 for columns in engine.columns)
        and 8 * len(engine.used) >= width
        and needed <= engine.job.memory - engine.job.owed - engine.resident_bytes
    )


def _block_rows(engine: LinearEngine, donors: Donors) -> int:
    at_once = VALUES_AT_ONCE["gpu" if isinstance(engine.device, Gpu) else "cpu"]
    return min(max(at_once // (donors.n_repeats * engine.encoded.width), ROWS), donors.n_rows)


def run_summed_at_once(
    engine: Engine, donors: Donors, scorers: Sequence[Scorer], progress: Progress
) -> list[Outcome]:
    assert isinstance(engine, LinearEngine) and isinstance(donors, SharedDonors)
    device, xp, targets = engine.device, engine.device.xp, scorers[0].targets
    truth, terms, repeats = targets.truth, engine.terms, np.arange(donors.n_repeats)
    single, bases = bool(engine.head.dtype == np.float32), terms.base.tolist()

    def add_up(rows: slice) -> tuple[Array, Array]:
        n_rows, table = rows.stop - rows.start, donors.table(repeats, rows)
        teams = device.teams(sum_linear_errors, math.ceil(n_rows / ROWS))
        own, losses, changes = xp.zeros((2, n_rows)), [], []
        for output, base in enumerate(bases):
            sums = xp.zeros((teams, len(repeats), engine.encoded.width))
            model = engine.encoded.whole, terms.weights[output], base, single
            data = truth[output], targets.weights, rows.start, table
            device.run(sum_linear_errors, teams, *model, *data, own, sums)
            losses.append(
                (own[1] * targets.weights[rows] if len(targets.weights) else own[1]).sum()
            )
            changes.append(sums.sum(axis=0).T)
        return xp.stack(losses), xp.stack(changes, axis=-1)

    parts = blocks(donors.n_rows, _block_rows(engine, donors))
    threads = engine.threads(donors.n_rows * len(repeats) * len(engine.used)) if parts[1:] else 0
    progress.start(len(parts))
    baseline = changes = xp.zeros(())
    for losses, more in in_order(add_up, parts, device, threads):
        baseline, changes = baseline + losses, changes + more
        progress.advance(1)
    columns = [engine.columns[feature][0] for feature in engine.used]
    shifts = np.vstack([np.zeros(len(bases)), *to_host(changes)[columns]])
    outcomes = []
    for scorer in scorers:
        assert isinstance(scorer, SquaredError)
        outcome = Outcome(scorer, len(engine.columns), len(repeats), RowOptions(False, False))
        outcome.record(engine.used, scorer.finish(np.maximum(to_host(baseline) + shifts, 0)))
        outcomes.append(outcome)
    return outcomes
