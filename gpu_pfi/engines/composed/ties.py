"""A part's own predictions, for the few rows whose label its engine's rounding could decide."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.threads import blocks, one_openmp_thread
from gpu_pfi.data import Swap
from gpu_pfi.data.dense import joint_codes, value_codes
from gpu_pfi.engines.base import Job, Predictions
from gpu_pfi.engines.stacked.calling import Call, Caller
from gpu_pfi.models import Model, Output
from gpu_pfi.shuffles.donors import BASELINE, Variants

ROUNDING = {4: 1e-5, 8: 1e-11}
"""By the bytes of a float: a label with a smaller lead may be the other one to the model."""

ROWS_IN_A_CALL = 512
MOST_REMEMBERED = 512
"""Votes of a few hundred trees have no more distinct values."""


class Cells(NamedTuple):
    """Single rows of variants, each with its own donor."""

    variants: Variants
    rows: HostArray
    donors: HostArray

    def take(self, which: slice | HostArray) -> "Cells":
        return Cells(self.variants[which], self.rows[which], self.donors[which])


class OwnPredictions:
    """Of a model that is known to predict row by row, from any thread."""

    def __init__(self, job: Job, model: Model) -> None:
        self._job = job.for_model(model)
        self._caller = Caller(partial(model.predict, outputs=job.outputs), self._job.table)
        self._outputs = sorted(job.outputs)
        self._remembered: dict[bytes, list[HostArray]] = {}

    def __call__(self, cells: Cells, found: Predictions, n_cells: int) -> Predictions:
        """`found` has the engine's predictions for these of a tile's `n_cells`, shaped like the
        answer: (cells, outputs)."""
        keys = np.hstack([found[output] for output in self._outputs])
        # Equal float64 sums come from the same leaves. Float32 sums also meet by chance, so they
        # stand for each other only where they are too many for that.
        precise = all(values.dtype != np.float32 for values in found.values())
        if not precise and len(keys) < n_cells // 100:
            return dict(zip(self._outputs, self._ask(cells), strict=True))
        codes = joint_codes(value_codes(np.ascontiguousarray(column)) for column in keys.T)
        firsts = np.unique(codes, return_index=True)[1]
        answers = [self._remembered.get(key.tobytes(), []) for key in keys[firsts]]
        new = [number for number, answer in enumerate(answers) if not answer]
        asked = self._ask(cells.take(firsts[new])) if new else []
        for at, number in enumerate(new):
            answers[number] = [values[at].copy() for values in asked]
            if precise and len(self._remembered) < MOST_REMEMBERED:
                self._remembered[keys[firsts[number]].tobytes()] = answers[number]
        by_output = zip(self._outputs, zip(*answers, strict=True), strict=True)
        return {output: np.stack(rows)[codes] for output, rows in by_output}

    def _ask(self, cells: Cells) -> list[HostArray]:
        job, made = self._job, []
        size = min(job.batch_size or ROWS_IN_A_CALL, rows_in_a_call(job))
        for some in map(cells.take, blocks(len(cells.rows), size)):
            swaps = [
                Swap(at, job.groups[feature], some.donors[at])
                for feature, at in some.variants.runs()
                if feature != BASELINE and len(job.groups[feature])
            ]
            with one_openmp_thread():
                made.append(self._caller.alone(Call(some.rows, swaps)))
        outputs: list[Output] = self._outputs
        return [np.concatenate([to_host(each[output]) for each in made]) for output in outputs]


def rows_in_a_call(job: Job) -> int:
    return min(ROWS_IN_A_CALL, job.budget.fitting(24 * job.n_jobs * job.table.row_bytes))
