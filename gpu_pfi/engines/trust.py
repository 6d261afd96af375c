"""The check, made on every call, that a shortcut gives the model's own predictions."""

import numpy as np

from gpu_pfi.arrays import HostArray, to_host
from gpu_pfi.data import Swap, Table
from gpu_pfi.donors import GivenDonors
from gpu_pfi.engines.base import Engine, agree, spread
from gpu_pfi.engines.margins import MarginEngine, outputs_of
from gpu_pfi.models import Model
from gpu_pfi.workers import blocks, one_openmp_thread

ROWS = 16
FEATURES = 3


def disagreement(engine: Engine, model: Model, table: Table) -> str | None:
    """How the engine differs from the model on a few real and shuffled rows; None if it does not.

    `table` is X as the user gave it.
    """
    job = engine.job
    if engine.whole_rows:
        return "its predictions for a row depend on the other rows"
    givers = spread(table.n_rows, ROWS)[::-1]
    n_rows = len(givers)
    donors = GivenDonors(givers[None].copy(), engine.device)
    fast = isinstance(engine, MarginEngine)
    chosen = spread(len(engine.used), FEATURES)
    # A fast engine runs all features, which prepares the very program that the run will use.
    variants = donors.variants(engine.used if fast else engine.used[chosen])
    checked = np.append(0, 1 + (chosen if fast else np.arange(len(chosen))))

    sample = table.take(np.concatenate([np.arange(n_rows), givers]))
    if model.gpu != "as given" and table.gpu_index != model.ready_on:
        sample = sample.on_host()
    parts = blocks(len(checked) * n_rows, n_rows)[1:]
    swaps = [
        Swap(part, job.groups[feature], n_rows + np.arange(n_rows))
        for part, feature in zip(parts, variants.feature[checked[1:]], strict=True)
    ]
    with (
        sample.stack(slice(0, n_rows), len(checked)).swapped(swaps) as X,
        model.predicting(),
        # So few rows need no OpenMP threads, which would spin on beside the run's own.
        one_openmp_thread(),
    ):
        expected = {k: to_host(v) for k, v in model.predict(X, job.outputs).items()}

    draw, rows = donors.draw(variants), slice(0, n_rows)
    clear, precision = np.ones(len(checked) * n_rows, bool), None
    if isinstance(engine, MarginEngine):
        margins = engine.margins(variants, draw.sources, False)(rows, draw.donors(rows))
        margins, precision = to_host(margins)[checked], engine.head.dtype
        if "label" in job.outputs:
            clear = _is_clear(margins.copy(), engine)
        made = outputs_of(margins, engine.head, job.outputs)
    else:
        with engine.running():
            made = engine.predictor(variants, draw.sources, False)(rows, draw.donors(rows))

    for output in job.outputs:
        own, found = expected[output], _by_row(to_host(made[output]))
        if output != "value" and {own.shape[1], found.shape[1]} == {1, 2}:
            own, found = own[:, -1:], found[:, -1:]
        if output == "label" and own.shape == found.shape:
            own, found = own[clear], found[clear]
        if not agree(own, found, precision):
            return f"its {output} output differs from the model's own on a sample of rows"
    return None


def _by_row(predictions: HostArray) -> HostArray:
    return predictions.transpose(0, 2, 1).reshape(-1, predictions.shape[1])


def _is_clear(margins: HostArray, engine: MarginEngine) -> HostArray:
    """The rows whose label rounding cannot change."""
    by_margin = engine.head.label_rule == "margin"
    scores = np.sort(_by_row(margins if by_margin else engine.head.link(margins)), axis=1)
    rival = scores[:, -2] if scores.shape[1] > 1 else 0.0 if by_margin else 0.5
    return np.asarray(np.abs(scores[:, -1] - rival) > 1e-4 * np.abs(scores).max())
