"""The forest engine: a tree ensemble's answers for shuffled rows, without predicting again."""

import math
from functools import cached_property

import numpy as np

from gpu_pfi.arrays import Array, HostArray, to_host
from gpu_pfi.data.dense import joint_codes, value_codes
from gpu_pfi.donors import BASELINE, Distinct, Donors, Variants
from gpu_pfi.engines import walking
from gpu_pfi.engines.base import Job, Tile, distinct_codes
from gpu_pfi.engines.encoded import Encoded
from gpu_pfi.engines.margins import Fill, MarginEngine
from gpu_pfi.engines.packing import Packed
from gpu_pfi.engines.stepping import Stepper, stepping_bytes
from gpu_pfi.models.forms import Forest
from gpu_pfi.models.pipelines import Split
from gpu_pfi_kernels.binning import ROWS_AT_ONCE, count_bins, find_bins
from gpu_pfi_kernels.steps import ROWS
from gpu_pfi_kernels.trees import Trees, to_margins

STEPS_BYTES_PER_NODE = 3 * 40
"""Of the `steps` program, for a forest of usual depth."""


class ForestEngine(MarginEngine):
    name = "forest"
    good_rows = ROWS
    most_pairs = 200_000_000

    def __init__(self, job: Job, form: Forest, split: Split | None, packed: Packed) -> None:
        super().__init__(job, form, split)
        self._packed, self._divisor, device = packed, float(form.divisor), job.device
        place = np.full(1 + max(packed.columns[-1], *(g.max(initial=0) for g in self.groups)), -1)
        place[packed.columns] = np.arange(len(packed.columns))
        self._columns = [tested[tested >= 0] for tested in (place[g] for g in self.groups)]
        """Each feature's columns in the bin table."""
        self._sizes = np.array([len(columns) for columns in self._columns])
        self.used = np.flatnonzero(self._sizes)

        if device not in packed.cache:
            arrays = packed.cuts, packed.first_cut, packed.scales
            packed.cache[device] = Trees(*map(device.put, packed.trees)), *map(device.put, arrays)
        self._trees, self._cuts, self._first_cut, self._scales = packed.cache[device]
        self.encoded = Encoded(job, *self.encoder(packed.columns), np.int32, self._bin)
        self.held = self.encoded.held + packed.nbytes
        self._steps_for_repeats = self._steps_are_sooner()

    def _bin(self, values: Array, bins: Array) -> None:
        n_threads = math.ceil(len(bins) / ROWS_AT_ONCE) * bins.shape[1]
        self.device.run_threads(find_bins, n_threads, values, self._cuts, self._first_cut, bins)

    @cached_property
    def _n_bins(self) -> HostArray:
        """For each column, leaving out the missing bin where it is known to be empty."""
        ordinary = np.diff(self._packed.first_cut) + 1
        if self.encoded.whole is None:
            return ordinary + 1
        return np.asarray(np.maximum(ordinary, to_host(self.encoded.whole.max(axis=0)) + 1))

    def _row_nanoseconds(self) -> tuple[float, float]:
        """Rough times on one core for ten repeats of a row, by `steps` and by `walk`."""
        trees, packed = self._packed.trees, self._packed
        n_trees, width = len(trees.first_channel), trees.values.shape[1]
        depth = 1.2 * math.log2(len(trees.values) / n_trees)
        operations = len(trees.nodes) * (1 + depth / 8) + len(trees.sets) / 2
        by_steps = 0.2 * (operations * width + len(packed.cuts) * packed.n_channels)
        return by_steps, n_trees * (2 * depth**2 + depth * (15 + 2 * width) + 5)

    def _steps_are_sooner(self) -> bool:
        if self._gpu or self._sizes.max() > 1:
            return False
        by_steps, by_walk = self._row_nanoseconds()
        slots = stepping_bytes(self._packed, self._n_bins, self.device, ROWS)
        size = STEPS_BYTES_PER_NODE * len(self._packed.trees.nodes) + slots * self.job.n_jobs
        return by_steps < by_walk and size < self.job.memory // 4

    def nanoseconds(self, n_predictions: int) -> float:
        return self.job.table.n_rows * min(self._row_nanoseconds()) + 2 * n_predictions

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        size = (
            super().tile_bytes(tile, donors)
            + 4 * tile.variants * tile.rows * self._packed.n_channels
        )
        if donors.exact or self._steps_for_repeats:
            size += stepping_bytes(self._packed, self._n_bins, self.device, tile.rows)
            size += STEPS_BYTES_PER_NODE * len(self._packed.trees.nodes) // max(self.threads(0), 1)
        if not self._steps_for_repeats:
            widest = int(self._sizes.max())
            size += walking.walking_bytes(
                self._packed, widest, tile.variants, self.device, tile.rows
            )
        return size

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        device, workspace, trees = self.device, self.workspace, self._trees
        sizes = np.append(self._sizes, 1)[variants.feature]  # the baseline counts as one column
        stepped = (sizes == 1) & (exact or self._steps_for_repeats)
        if exact and not stepped[variants.feature != BASELINE].any():
            stepped[:] = False
        stepper = program = None
        if stepped.any():
            firsts = np.array([*(c[0] if len(c) else -1 for c in self._columns), -1])
            columns = firsts[variants.feature[stepped]]
            stepper = self._stepper(columns[columns >= 0])
            program = stepper.program(np.flatnonzero(stepped), columns, sources[stepped])
        none = np.empty(0, np.int64)
        bundles = [
            walking.Bundle(none if feature == BASELINE else self._columns[feature], np.r_[at])
            for feature, at in variants.runs()
            if not stepped[at.start]
        ]
        layers = walking.plan_layers(self._packed, bundles, sources, device)

        def fill(bins: Array, first_row: int, donors: Array, margins: Array) -> None:
            shape = len(margins), self._packed.n_channels, margins.shape[2]
            sums = workspace.array("sums", shape, np.int32)
            if stepper and program:
                stepper.run(workspace, trees, program, bins, first_row, donors, sums)
            for layer in layers:
                walking.run_layer(device, workspace, trees, layer, bins, first_row, donors, sums)
            n_items = len(margins) * self.n_outputs
            device.run(to_margins, n_items, sums, self._scales, self._divisor, margins)

        return fill

    def _stepper(self, columns: HostArray) -> Stepper:
        n_bins = np.zeros_like(self._n_bins)
        n_bins[columns] = self._n_bins[columns]
        key, cache = (self.device, n_bins.tobytes()), self._packed.cache
        if cache.get("stepper", (None,))[0] != key:  # only the last, as a program can be large
            cache["stepper"] = key, Stepper(self._packed, n_bins, self.device)
        stepper: Stepper = cache["stepper"][1]
        return stepper

    def few_values(self, feature: int) -> bool:
        return len(self._columns[feature]) == 1

    def distinct(self, feature: int) -> Distinct:
        columns, whole = self._columns[feature].tolist(), self.encoded.whole
        if len(columns) > 1:
            if whole is None:
                return super().distinct(feature)
            return distinct_codes(lambda: joint_codes(value_codes(whole[:, c]) for c in columns))
        column, first_cut = columns[0], self._packed.first_cut
        own = slice(first_cut[column] + 2 * column, first_cut[column + 1] + 2 * column + 2)
        counts, examples = (array[own] for array in self._histograms)
        occupied = counts > 0

        def positions() -> Array:
            bins = [bins[:, column].copy() for _, bins in self.encoded.pieces()]
            return self.device.put(np.cumsum(occupied) - 1)[self.device.xp.concatenate(bins)]

        return Distinct(examples[occupied], counts[occupied], positions)

    @cached_property
    def _histograms(self) -> tuple[HostArray, HostArray]:
        packed = self._packed
        counts, examples = self.device.xp.zeros(
            (2, len(packed.cuts) + 2 * len(packed.columns)), "i8"
        )
        for rows, bins in self.encoded.pieces():
            n_threads = math.ceil(len(bins) / ROWS_AT_ONCE) * bins.shape[1]
            arguments = bins, rows.start, self._first_cut, counts, examples
            self.device.run_threads(count_bins, n_threads, *arguments)
        return to_host(counts), to_host(examples)
