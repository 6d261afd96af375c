"""What both engines of trees with counters share."""

from typing import Any

import numpy as np

from gpu_pfi.engines.base import Job
from gpu_pfi.engines.margins import MarginEngine
from gpu_pfi.errors import reading_model
from gpu_pfi.models.pipelines import Split


class LocatedEngine(MarginEngine):
    """For an encoder that makes columns of its own, and gives the `positions` of their inputs."""

    def __init__(self, job: Job, form: Any, split: Split | None) -> None:
        super().__init__(job, form, split)
        row = job.table.view(slice(0, 1))
        row = self._transform(row) if self._transform else row
        with reading_model():
            positions = form.encode.positions(row)
        order = np.argsort(positions, kind="stable")
        edges = np.searchsorted(positions[order], np.arange(len(self.sources) + 1))
        made = np.split(order, edges[1:-1])
        self.groups = [
            np.sort(np.concatenate([order[:0], *(made[column] for column in group.tolist())]))
            for group in self.groups
        ]
        self.sources = self.sources[positions]
