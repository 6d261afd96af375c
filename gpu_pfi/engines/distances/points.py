"""What the two engines share: both compare each row with all of a model's stored points."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.threads import ONE_BLAS_THREAD, blocks
from gpu_pfi.engines.base import Job, Tile, spread
from gpu_pfi.engines.covering import Examples
from gpu_pfi.engines.encoded import Encoded
from gpu_pfi.engines.margins import MarginEngine
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import KernelMachine, Neighbours
from gpu_pfi.models.pipelines import Split
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants
from gpu_pfi_kernels.distances import CHUNK, Runs
from gpu_pfi_kernels.kernel import Kernel

LONGEST_RUN = 16
"""The variants of a run are compared with each other, or share their candidates."""

SETUP_NANOSECONDS = 2e6
"""What building and checking an engine take, however small the job."""

MOST_VARIANTS = 4096
MOST_TEAMS = 512
"""Each team has its own scratch, which grows with the model."""


class PointsEngine(MarginEngine):
    most_pairs = 250_000_000
    good_rows = 128

    def __init__(self, job: Job, form: KernelMachine | Neighbours, split: Split | None) -> None:
        super().__init__(job, form, split)
        self.n_points, self.width = map(int, form.points.shape)
        scratch = 16 * (CHUNK * (self.width + 5) + self.n_points)  # The most that a team needs.
        if job.engine == "auto" and form.points.nbytes + scratch > job.budget.left // 2:
            raise Unsupported("a copy of the model's rows would not fit in memory_limit")
        job.budget.reserve(form.points.nbytes)
        self.points = self.device.put(form.points.T)
        self.used = np.flatnonzero([len(group) for group in self.groups])
        encode, row_bytes = self.encoder(np.arange(self.width))
        self.encoded = Encoded(
            job, encode, row_bytes, lambda first, values, _: self.extremes.add(first, values)
        )
        options = job.data.options
        self.n_repeats = LONGEST_RUN if options.exact else int(options.n_repeats)
        sample = np.sort(form.points[spread(self.n_points, 256)], axis=0)
        others = (sample[1:] != sample[:-1]).sum(axis=0)
        self.n_changes = np.minimum([others[group].sum() for group in self.groups], self.n_repeats)
        """For each feature, about how many new values a row gets."""

    def refuse_unless_quicker(self, own_nanoseconds: float) -> None:
        """Given the model's own time for a row. It would predict each new value only once."""
        n_rows, n_variants = self.job.table.n_rows, 1 + len(self.used) * self.n_repeats
        if self.job.engine != "auto" or self._gpu:
            return
        ours = 1.3 * self.nanoseconds(n_variants * n_rows) / n_rows  # The estimates are rough.
        ours += SETUP_NANOSECONDS / self.job.data.n_rows
        if ours > (1 + self.n_changes.sum()) * own_nanoseconds:
            raise Unsupported("calling the model is as quick, for these rows and features")

    def refuse_overflow(self, power: float, scales: HostArray | float = 1.0) -> None:
        largest = max(float(self.extremes.largest_sizes().max()), float(abs(self.points).max()), 1)
        if power * np.log10(2 * largest * max(np.max(scales), 1) * self.width) > 250:
            raise Unsupported("X holds values so large that the model's sums may overflow")

    def examples(self) -> Examples:
        columns, rows, kinds = self.extremes.examples()
        is_made_from_x = self.sources[columns] >= 0
        return Examples(*(each[is_made_from_x] for each in (self.sources[columns], rows, kinds)))

    def columns_of(self, feature: int) -> HostArray:
        return np.empty(0, np.intp) if feature == BASELINE else np.sort(self.groups[feature])

    def runs(self, variants: Variants, sources: HostArray) -> Runs:
        table, columns, end = [], [], 0
        for feature, at in variants.runs():
            columns.append(self.columns_of(feature))
            start, end = end, end + len(columns[-1])
            table += [(p.start, p.stop, start, end) for p in blocks(at.stop, LONGEST_RUN, at.start)]
        parts = np.array(table), np.concatenate(columns), sources
        return Runs(*(self.device.put(part, np.int32) for part in parts))

    def launch_shape(self, kernel: Kernel, n_rows: int) -> tuple[int, int]:
        """The teams, and the lanes of each."""
        return self.device.teams(kernel, min(n_rows, MOST_TEAMS)), self.device.lanes(kernel)

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        return super().best_tile(min(n_variants, MOST_VARIANTS), donors)

    def running(self, n_threads: int) -> AbstractContextManager[object]:
        return ONE_BLAS_THREAD.held() if n_threads > 1 else nullcontext()
