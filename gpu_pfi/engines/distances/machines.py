"""The kernel engine: a series serves what it can, and a compiled sum over the points the rest."""

import math

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.base import Job, Tile, spread
from gpu_pfi.engines.distances.points import PointsEngine
from gpu_pfi.engines.distances.series import Series
from gpu_pfi.engines.distances.twins import Twins
from gpu_pfi.engines.margins import Fill
from gpu_pfi.models.forms import KernelMachine
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants
from gpu_pfi_kernels.distances import CHUNK, DONE, WANTED, Machine, sum_kernels

_BASELINE = Variants(np.array([BASELINE], np.int32), np.zeros(1, np.int64), np.ones(1))


class KernelEngine(PointsEngine):
    name = "kernel"
    rounding = 0.0
    """It has no choice to copy, but a job that copies one is known to hold only some rows."""

    def __init__(self, job: Job, parsed: ParsedModel) -> None:
        form = parsed.form
        assert isinstance(form, KernelMachine)
        super().__init__(job, form, parsed.split)
        self.refuse_overflow(2 * max(form.degree, 1), form.scales)
        chunks = [
            (part.start, part.stop, *outputs)
            for block, outputs in form.blocks
            for part in blocks(block.stop, CHUNK, block.start)
        ]
        put, self._model = self.device.put, form
        job.budget.reserve(form.weights.nbytes)
        scales = form.scales if form.degree else form.scales / math.log(2)
        parts = form.degree, form.constant, put(form.weights), put(np.array(chunks), np.int32)
        self._machine, self._base = Machine(self.points, put(scales), *parts), put(form.base)
        self._twins = self._find_twins()
        series = Series(self, form) if self._twins and not form.degree else None
        self._series = series if series and series.columns else None
        self._variant_nanoseconds = self._estimate(form)
        self.refuse_unless_quicker(100 + self.n_points * form.nanoseconds)

    def _find_twins(self) -> Twins | None:
        """The rows that need the compiled sum, whose rounding alone leaves tied scores tied. None
        stands for all rows, as where their twins may be on other machines."""
        job = self.job
        if not job.compares_rows or job.outputs == {"label"}:
            return Twins(self, {})
        has_all_rows = job.rounding is None and job.data.n_rows == job.table.n_rows
        return Twins.find(self, self.used) if has_all_rows else None

    def _estimate(self, form: KernelMachine) -> float:
        """A variant's mean time for a row and a point."""
        n_sums, sizes = len(form.weights), np.array([len(group) for group in self.groups])
        times = 0.4 + self.n_changes * (0.25 * (sizes + n_sums) + (0.2 * form.degree or 1.5))
        if self._series and self._twins:
            times[list(self._series.columns.keys() - self._twins.shared.keys())] = 1.5 * n_sums
        return float(times[self.used].sum() / max(len(self.used) * self.n_repeats, 1))

    def kernel(self, exact: bool) -> str:
        return "series" if self._series else "direct"

    def nanoseconds(self, n_predictions: int) -> float:
        own_sums = 0.4 * self.width * self.job.table.n_rows
        return self.n_points * (own_sums + self._variant_nanoseconds * n_predictions)

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        teams, lanes = self.launch_shape(sum_kernels, tile.rows)
        scratch = teams * CHUNK * (2 * self.width + 2 + 3 * lanes) + 4 * self.width * tile.rows
        sums = (tile.variants + 1) * tile.rows * (5 * self.n_outputs + 6)
        return super().tile_bytes(tile, donors) + 8 * (scratch + sums)

    def terms_cancel(self) -> bool:
        form = self._model
        rows = form.points[spread(self.n_points, 32)]
        margins = self.device.xp.empty((1, self.n_outputs, len(rows)))
        donors = self.device.put(np.zeros((1, 1), np.int64))
        self.filler(_BASELINE, np.zeros(1, np.int32), False)(
            self.device.put(rows), 0, donors, margins
        )
        # A kernel's rounding grows with the terms of its dot product, or of an expanded square.
        sizes = (rows**2 @ form.scales).mean() + (abs(form.constant) if form.degree else 1)
        terms = abs(form.weights).sum(axis=1).max() * sizes ** max(form.degree, 1)
        rounding = np.finfo(self.encoded.dtype).eps * terms
        return bool(rounding > 1e-10 * np.ptp(to_host(margins), axis=2).min())

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        """Each tile gets a baseline of its own, which rows that keep their values copy. A constant
        column's importance is then exactly 0."""
        n_added = int(variants.feature[0] != BASELINE)
        places = np.append(np.zeros(n_added, np.intp), np.arange(len(variants)))
        variants, sources = variants[places], sources[places]
        variants.feature[0] = BASELINE
        runs, xp = self.runs(variants, sources), self.device.xp
        expand = self._series.expander(variants, sources) if self._series else None
        features = variants.runs()[1:]

        def fill(values: Array, first_row: int, donors: Array, margins: Array) -> None:
            n_rows = margins.shape[2]
            own = values[first_row : first_row + n_rows]
            sums = self.workspace.array("sums", (len(variants), self.n_outputs, n_rows), np.float64)
            sums.fill(0)
            done = xp.zeros((len(variants), n_rows), bool)
            if expand:
                expand(values, first_row, donors, sums, done)
            plans = xp.where(done, np.int32(DONE), np.int32(WANTED))
            if self._twins:
                twins = self._twins.among(own, [feature for feature, _ in features])
            for feature, at in features if self._twins else ():
                givers, same = donors[runs.sources[at]], True
                for column in self.groups[feature].tolist():
                    same &= values[givers, column] == own[:, column]
                plans[at] *= ~same  # Variant 0 is the baseline.
                if feature in twins:
                    plans[at] = xp.where(twins[feature], np.int32(WANTED), plans[at])
                    sums[at] *= ~twins[feature]
            teams, lanes = self.launch_shape(sum_kernels, n_rows)
            partial = self.workspace.array("partial", (teams, 2, self.width + 1, CHUNK), np.float64)
            scratch = self.workspace.array("scratch", (teams, lanes, 3, CHUNK), np.float64)
            rows = values, first_row, donors, xp.ascontiguousarray(plans.T)
            self.device.run(sum_kernels, teams, self._machine, runs, *rows, partial, scratch, sums)
            xp.add(sums[n_added:], self._base[:, None], out=margins)

        return fill
