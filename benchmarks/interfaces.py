"""Each way to call, on small and large inputs, as a multiple of one plain prediction."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

import gpu_pfi
from benchmarks.case import REPEATS, Case
from benchmarks.cluster import place, started
from benchmarks.jobs import JOBS
from benchmarks.measure import median_seconds
from benchmarks.reference import predicting
from benchmarks.report import Report, duration, make_parser, times
from gpu_pfi.integrations import dask

CHOSEN = (
    *("boosted", "forest", "calibrated", "own-ratio", "catboost-categories"),
    *("linear", "logistic", "mlp", "torch-residual", "svr", "neighbours"),
)
SCALES = (0.03, 0.7), (1.7, 1.3)
"""Factors on the rows and features of a job, for shapes that no constant was tuned to."""

WAYS = "main", "on a frame", "drop-in", "Evaluator", "clustered interval", "within", "Dask"


def calls(case: Case, client: Client) -> Iterator[tuple[str, Callable[[], object]]]:
    """A job on a frame is not run on arrays, which Dask gets here."""
    yield "main", case.run
    labels = np.random.default_rng(0).integers(len(case.y) // 10, size=len(case.y))
    yield "clustered interval", partial(case.run, confidence=0.95, clusters=labels)
    yield "within", partial(case.run, within=labels)
    yield "Evaluator", partial(gpu_pfi.Evaluator(case.X, case.y, **case.options), case.model)
    if hasattr(case.model, "fit"):
        yield "drop-in", case.drop_in
    if isinstance(case.X, np.ndarray):
        # The model was fitted without names, so the frame has none that are text.
        frame = pd.DataFrame(case.X)
        yield "on a frame", replace(case, X=frame).run
        placed: list[Any] = [place(client, each) for each in (case.X, case.y)]
        on_cluster = partial(dask.permutation_importance, client=client, **case.options)
        yield "Dask", partial(on_cluster, case.model, *placed)


def _warm_seconds(call: Callable[[], object]) -> float:
    call()
    return median_seconds(call, runs=5, least=0.2, patience=1)


def main() -> int:
    options = make_parser(__doc__, list(JOBS)).parse_args()
    report = Report(options.output)
    report.table("job", "shape", "one prediction", "loop", *WAYS)
    with started(2) as client:
        for name in options.jobs or CHOSEN:
            for scale in SCALES:
                with report.attempt(name):
                    case = JOBS[name].scaled(*scale).prepare()
                    unit = _warm_seconds(partial(predicting(case), case.X))
                    found = {way: _warm_seconds(call) for way, call in calls(case, client)}
                    n_rows, n_columns = case.X.shape
                    report.row(
                        name,
                        f"{n_rows:,} x {n_columns}",
                        duration(unit),
                        times(1 + REPEATS * n_columns),
                        *(times(found[way] / unit) if way in found else "" for way in WAYS),
                    )
    report.write(
        f"\nWhole warm calls with {REPEATS} repeats: the median of 5, or of fewer after 1 s. A "
        "loop makes that many predictions. Dask has two workers of one thread."
    )
    return report.failed


if __name__ == "__main__":
    sys.exit(main())
