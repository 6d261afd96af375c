"""The network engine: the first layer's output moves by `weight * (donor's value - own value)`,
and only the later layers run again."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, drop_last_bits, to_host
from gpu_pfi.backend.threads import ONE_BLAS_THREAD, blocks
from gpu_pfi.engines.base import Job, Tile, spread
from gpu_pfi.engines.covering import Examples
from gpu_pfi.engines.encoded import Encoded
from gpu_pfi.engines.margins import Fill, MarginEngine
from gpu_pfi.engines.networks.shifts import Arrays, Way, fused_way
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.perceptrons import PASS, Chain, Perceptron
from gpu_pfi.models.pipelines import Split
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants
from gpu_pfi_kernels.float_vectors import LANES
from gpu_pfi_kernels.networks import Rows

BLOCK_ROWS = {"cpu": 256, "gpu": 1 << 16}
BATCH_BYTES = {"cpu": 1 << 20, "gpu": 1 << 29}
"""The rows whose first layer is kept at once, and what the later layers work on at once."""

SAMPLED_ROWS = 256
WORK_IN_A_NANOSECOND = 20

LOST_BITS = {np.float32: 6, np.float64: 26}
"""Taking a term out of a sum leaves its rounding behind, so it may be only so much larger than the
usual sum."""

DROPPED_BITS = 16
"""Of a float64 margin that is ranked. Its rounding errors lie in the last three or so."""


class NetworkEngine(MarginEngine):
    name = "network"

    model_runs_on_gpus = False
    """If not, the stacked engine is no rival there."""

    least_gain = 1.25
    """Over the stacked engine, by an estimate that may be wrong by so much."""

    def __init__(self, job: Job, form: Perceptron, split: Split | None) -> None:
        """Unless it is asked for by name, it declines a job that the stacked engine would do
        nearly as soon."""
        super().__init__(job, form, split)
        self._weights, self._later = form.weights, form.later
        self._whole_work = form.weights.size + form.later.work
        matters = np.asarray(form.weights.any(axis=1))
        self.columns = [group[matters[group]] for group in self.groups]
        """Each feature's columns in the encoded rows, less those that no unit reads."""
        self.used = np.flatnonzero([len(columns) for columns in self.columns])
        self._widths = np.array([len(self.columns[feature]) for feature in self.used], int)
        self._widest = int(self._widths.max(initial=1))
        if job.engine == "auto" and self._widths.sum() * 2 > len(self.used) * len(form.weights):
            raise Unsupported("each feature holds most of what the network's first layer reads")
        encode, row_bytes = self.encoder(np.arange(len(form.weights)))
        self.encoded = Encoded(
            job, encode, row_bytes, lambda first, values, _: self.extremes.add(first, values)
        )

        # Rows that a shuffle makes equal reach their units by different sums. So scores that may be
        # ranked are made with more bits than they keep, and those rows stay tied.
        self._keeps_ties = job.compares_rows
        self._dtype = self._working_dtype()
        self._choose_ways(form)
        self.good_rows = min(BLOCK_ROWS[self.device.kind], 1024)
        self._work = self._work_by_feature()
        # About a minute of one core, or as many pairs as the stacked engine takes.
        self.most_pairs = int(np.clip(1e12 / self._work.max(initial=1), 25e6, self.most_pairs))
        if job.engine == "auto" and (self.model_runs_on_gpus or not self._gpu):
            self._require_gain()

    def _sample(self) -> HostArray:
        """Evenly spaced encoded rows, on the host."""
        each = 4 * self.encoded.piece_row_bytes + 64 * sum(self._weights.shape)
        count = min(SAMPLED_ROWS, max(self.job.budget.fitting(each), 8))
        sample = self.device.put(spread(self.job.table.n_rows, count)[None])
        values, _, at = self.encoded.around(slice(0, 0), sample)
        return to_host(values[at[0]])

    def _working_dtype(self) -> Any:
        weights = abs(self._weights).astype(np.float64)
        sizes = (abs(self._sample()) @ weights).max(axis=1)
        usual = np.median(sizes[sizes > 0]) if sizes.any() else math.inf
        largest = (self.extremes.largest_sizes() * weights.max(axis=1)).max()
        for dtype in np.float64 if self._keeps_ties else self.head.dtype, np.float64:
            if largest <= 2 ** LOST_BITS[dtype] * usual:
                return dtype
        raise Unsupported("a few values of X dwarf the others")

    def _choose_ways(self, form: Perceptron) -> None:
        job, later, put = self.job, form.later, partial(self.device.put, dtype=self._dtype)
        self._first = put(form.weights), put(form.bias)
        job.budget.reserve(self._first[0].nbytes)
        if isinstance(later, Chain):
            # Many GPUs are slow at float64. The cast to float32 then makes equal rows equal.
            dtype = self.head.dtype if self._gpu else self._dtype
            later = later.converted(partial(self.device.put, dtype=dtype))
            job.budget.reserve(sum(layer.weights.nbytes for layer in later.layers))
        self._prediction_bytes = np.dtype(self._dtype).itemsize * (2 * len(form.bias) + later.width)
        self._prediction_bytes += 40 * self._widest
        batch = min(self._batch(), job.budget.fitting(4 * job.n_jobs * self._prediction_bytes))
        self._arrays = Arrays(self._first[0], self.columns, later, self.device, batch)
        options = job.data.options
        self._n_repeats = LANES if options.exact else int(options.n_repeats)
        self._fused = None
        if not self._gpu and (self._widths == 1).any():
            self._fused = fused_way(self._first[0], self.columns, later, self._n_repeats)

    def _batch(self) -> int:
        """The rows that the later layers best take at once."""
        return max(BATCH_BYTES[self.device.kind] // self._prediction_bytes, 1)

    def _work_by_feature(self) -> HostArray:
        """What a prediction costs, in multiply-adds of the model's own dtype."""
        n_units = self._weights.shape[1]
        work = self._later.work + 2 * PASS * n_units + self._widths * (n_units + 10 * PASS)
        if self._fused:
            work = np.where(self._widths == 1, self._fused.work(self._n_repeats), work)
        is_wider = self._dtype != self.head.dtype and isinstance(self._later, Chain)
        return np.asarray(work * (2 if is_wider and not self._gpu else 1))

    def _require_gain(self) -> None:
        sample, (n_columns, n_units) = self._sample(), self._weights.shape
        # Rows that are mostly zeros may reach the model as a sparse matrix, whose product is slower
        # for each value.
        read = min(n_columns, 16 * np.count_nonzero(sample) / len(sample))
        whole = read * (n_units + 4 * PASS) + 2 * PASS * n_units + self._later.own_work
        ours = self._work.sum() * self._n_repeats + self._whole_work
        theirs = whole * self._stacked_predictions(sample)
        if theirs < self.least_gain * ours:
            raise Unsupported("moving the network's first layer would save too little")

    def _stacked_predictions(self, sample: HostArray) -> float:
        """For one row. On the CPU that engine predicts each new value of a feature only once."""
        if self._gpu or self.job.data.options.exact or not len(self.used):
            return len(self.used) * self._n_repeats
        columns = np.concatenate([self.columns[feature] for feature in self.used])
        mixed = sample[:, columns] * np.sqrt(np.arange(2, 2 + len(columns)))
        codes = np.sort(np.add.reduceat(mixed, self._widths.cumsum() - self._widths, axis=1).T)
        starts = np.flatnonzero(np.diff(codes, prepend=-np.inf))
        shares = np.diff(starts, append=codes.size) / len(sample)
        return float(((1 - shares) * (1 - (1 - shares) ** self._n_repeats)).sum())

    def examples(self) -> Examples:
        columns, rows, kinds = self.extremes.examples()
        return Examples(self.sources[columns], rows, kinds)

    def terms_cancel(self) -> bool:
        if not isinstance(self._later, Chain):
            return False
        sample = self._sample().astype(np.float64)
        margins, sizes = sample @ self._weights, abs(sample) @ abs(self._weights)
        for _, weights, bias in self._later.layers:
            sizes = sizes @ abs(weights) + abs(bias)
        later = self._later.converted(partial(np.asarray, dtype=np.float64))
        margins = later(margins + to_host(self._first[1]))
        epsilon = float(np.finfo(self.head.dtype).eps)
        rounding = max(epsilon, 2.0 ** (DROPPED_BITS - 52) * self._keeps_ties) * sizes.max()
        return bool(rounding > 0.1 * epsilon**0.55 * np.ptp(margins, axis=0).min())

    def kernel(self, exact: bool) -> str:
        return (self._fused or self._arrays).name

    def nanoseconds(self, n_predictions: int) -> float:
        work = n_predictions * self._work.mean() if len(self._work) else 0
        return float(work + self.job.table.n_rows * self._whole_work) / WORK_IN_A_NANOSECOND

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        tile = super().best_tile(n_variants, donors)
        if self._gpu or not self.threads(n_variants * donors.n_rows):
            return tile
        # Few rows make too few tiles for the threads, which then share out the variants too.
        n_parts = math.ceil(4 * self.job.n_jobs / math.ceil(donors.n_rows / tile.rows))
        return Tile(
            min(tile.variants, math.ceil(n_variants / n_parts) + self._n_repeats), tile.rows
        )

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        n_rows = min(tile.rows, BLOCK_ROWS[self.device.kind])
        at_once = min(max(self._arrays.batch, n_rows), tile.variants * n_rows)
        weights = 8 * self._widest * (self._weights.shape[1] * (at_once // n_rows) + tile.variants)
        block = n_rows * (
            8 * (len(self._weights) + (self._fused.width if self._fused else 0))
            + self._prediction_bytes
        )
        own = at_once * self._prediction_bytes + weights + block
        own += 8 * (self._fused.held if self._fused else 0)
        return super().tile_bytes(tile, donors) + int(own)

    def halve(self, batch: int) -> None:
        super().halve(batch)
        self._arrays.batch = min(self._arrays.batch // 2, batch // 2)

    def running(self, n_threads: int) -> AbstractContextManager[object]:
        return ONE_BLAS_THREAD.held() if n_threads > 1 else nullcontext()

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        runs: dict[Way, list[slice]] = {}
        for feature, at in variants.runs():
            # The baseline takes the kernel too, so a row that keeps its value keeps its margin.
            is_single = feature == BASELINE or len(self.columns[feature]) == 1
            runs.setdefault((is_single and self._fused) or self._arrays, []).append(at)
        shifts = [way.prepare(variants, sources, some) for way, some in runs.items()]
        weights, bias = self._first

        def fill(values: Array, first_row: int, donors: Array, margins: Array) -> None:
            for part in blocks(margins.shape[2], BLOCK_ROWS[self.device.kind]):
                block = values[first_row + part.start : first_row + part.stop]
                own = self.workspace.array("own", (len(block), len(bias)), self._dtype)
                self.device.xp.matmul(block.astype(self._dtype, copy=False), weights, out=own)
                own += bias
                rows = Rows(values, first_row + part.start, donors, part.start, own)
                for shift in shifts:
                    shift(rows, margins, self.workspace)
            if self._keeps_ties and margins.dtype == np.float64:
                drop_last_bits(margins, DROPPED_BITS)

        return fill
