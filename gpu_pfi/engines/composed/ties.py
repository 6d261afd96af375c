"""A part's own predictions, for the few rows in which its engine's rounding could decide a tie."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.threads import blocks, one_openmp_thread
from gpu_pfi.data import Swap
from gpu_pfi.data.dense import joint_codes, value_codes
from gpu_pfi.engines.base import Job, Predictions, spread
from gpu_pfi.engines.stacked.calling import Call, Caller
from gpu_pfi.models import Model, Output
from gpu_pfi.shuffles.donors import BASELINE, Variants

ROUNDING = {4: 1e-5, 8: 1e-11}
"""By the bytes of a float: a label with a smaller lead may be the other one to the model."""

ROWS_IN_A_CALL = 512

WITNESSES = 64
"""Equal sums mostly come from the same leaves, or from whole votes, and then one answer serves all.
Tenths add up alike in many ways, which the model rounds differently. So many cells must agree."""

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
        self._remembered: dict[bytes, list[HostArray] | None] = {}

    def __call__(
        self, cells: Cells, found: Predictions, asked: HostArray, n_cells: int
    ) -> Predictions:
        """`found` has the engine's predictions for these of a tile's `n_cells`, shaped like the
        answer: (cells, outputs). They stand for the cells that are not `asked`."""
        own = self._of(cells.take(asked), {k: v[asked] for k, v in found.items()}, n_cells)
        if asked.all():
            return own
        for output, values in found.items():
            values[asked] = own[output][:, -values.shape[1] :]  # It may have both of two classes.
        return found

    def _of(self, cells: Cells, found: Predictions, n_cells: int) -> Predictions:
        keys = np.hstack([found[output] for output in self._outputs])
        # Float32 sums meet by chance, so they stand for each other only where too many are equal.
        precise = all(values.dtype != np.float32 for values in found.values())
        if not precise and len(keys) < n_cells // 100:
            return dict(zip(self._outputs, self._ask(cells), strict=True))
        codes = joint_codes(value_codes(np.ascontiguousarray(column)) for column in keys.T)
        alike = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        names = [keys[each[0]].tobytes() for each in alike]
        standing = [self._remembered.get(name) for name in names]
        new = [number for number, answer in enumerate(standing) if answer is None]
        tried = [alike[number][spread(len(alike[number]), WITNESSES)] for number in new]
        made: list[HostArray] = []

        def keep(which: HostArray, answers: list[HostArray]) -> None:
            if not made:
                made.extend(np.empty((len(keys), v.shape[1]), v.dtype) for v in answers)
            for values, answer in zip(made, answers, strict=True):
                values[which] = answer

        def ask(some: list[HostArray]) -> None:
            if some and len(which := np.sort(np.concatenate(some))):
                keep(which, self._ask(cells.take(which)))

        ask(tried)
        differing = []
        for number, own in zip(new, tried, strict=True):
            if len(own) == len(alike[number]):
                continue
            if not all((values[own] == values[own[0]]).all() for values in made):
                differing.append(np.setdiff1d(alike[number], own))
                continue
            standing[number] = [values[own[:1]] for values in made]
            if precise and len(self._remembered) < MOST_REMEMBERED:
                self._remembered[names[number]] = standing[number]
        ask(differing)
        for which, answers in zip(alike, standing, strict=True):
            if answers:
                keep(which, answers)
        return dict(zip(self._outputs, made, strict=True))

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
