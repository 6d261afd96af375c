"""The forest engine: a tree ensemble's answers for shuffled rows, without predicting again.

It packs the trees, turns the rows into a table of bins, and picks the kernel that should be
fastest. `gpu_pfi_kernels.forest` says why that gives the model's own answers.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.data.dense import DenseTable, joint_codes, value_codes
from gpu_pfi.engines.base import Engine, Job, Tile, distinct_codes, unless_memory_runs_out
from gpu_pfi.engines.covering import UNMIXED, BinExamples, Examples, joined
from gpu_pfi.engines.encoded import Encoded
from gpu_pfi.engines.forest import costs, launches
from gpu_pfi.engines.forest.merging import merge_groups
from gpu_pfi.engines.forest.narrow import NarrowEngine
from gpu_pfi.engines.forest.packing import Packed, pack
from gpu_pfi.engines.launch_limit import in_parts, rows_in_a_launch
from gpu_pfi.engines.margins import Fill, MarginEngine
from gpu_pfi.errors import reading_model
from gpu_pfi.models.forms import Forest
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.shuffles.donors import Distinct, Donors, Variants
from gpu_pfi_kernels.forest.binning import ROWS_AT_ONCE, Search, count_bins, find_bins, search_trees
from gpu_pfi_kernels.forest.margins import SIDE, SQUARE, to_margins, transpose_to_margins
from gpu_pfi_kernels.forest.steps import ROWS
from gpu_pfi_kernels.forest.trees import Trees
from gpu_pfi_kernels.forest.walk import MAX_VARIANTS


class ForestEngine(MarginEngine):
    name = "forest"
    good_rows = ROWS
    most_pairs = 200_000_000

    def __init__(self, job: Job, parsed: ParsedModel) -> None:
        form = parsed.form
        assert isinstance(form, Forest)
        super().__init__(job, form, parsed.split)
        key = "packed", form.offset_replaces_base and job.offset is not None
        if key not in parsed.cache:
            with reading_model():
                parsed.cache[key] = pack(replace(form, base=0 * form.base) if key[1] else form)
        packed: Packed = parsed.cache[key]
        job.budget.reserve(packed.nbytes + 8 * len(packed.trees.nodes))
        self._packed, self._divisor, device = packed, float(form.divisor), job.device
        place = np.full(1 + max(packed.columns[-1], *(g.max(initial=0) for g in self.groups)), -1)
        place[packed.columns] = np.arange(len(packed.columns))
        self._columns = [tested[tested >= 0] for tested in (place[g] for g in self.groups)]
        """Each feature's columns in the bin table."""
        self._sizes = np.array([len(columns) for columns in self._columns])
        self.used = np.flatnonzero(self._sizes)

        options = job.data.options
        # "exact" has a variant for each value, of which a group has many.
        self._n_repeats = 256 if options.exact else int(options.n_repeats)

        self._upload(packed)
        self._missing = device.xp.zeros(len(packed.columns), np.int32)
        if (device, "search") not in packed.cache:
            search = search_trees(packed.cuts, packed.first_cut)
            packed.cache[device, "search"] = Search(*map(device.put, search))
        search = packed.cache[device, "search"]
        job.budget.reserve(search.blocks.nbytes)
        store = partial(_find_bins, device, (search, self._first_cut, self._missing))
        in_bins = BinExamples(device, self._cuts, self._first_cut)

        def survey(first_row: int, values: Array, bins: Array) -> None:
            self.extremes.add(first_row, values)
            in_bins.add(first_row, values, bins)

        self.encoded = Encoded(job, *self.encoder(packed.columns), survey, np.int32, store)
        self._examples = joined(self.extremes.examples(), in_bins.examples())
        # Columns beyond those of X are a subclass's own, and stay with their row.
        self.sources = np.append(self.sources, UNMIXED).take(packed.columns, mode="clip")
        # The check wants a few rows for each leaf of an average tree.
        self.rows_to_check = 4 * len(packed.trees.values) // len(packed.trees.first_channel)
        with unless_memory_runs_out():
            self._merge_groups()
        self._costs = self._row_nanoseconds()
        self._reserved_for_steps = 0
        if self.kernel(options.exact) == "steps":
            self._reserved_for_steps = self._steps_bytes()
            job.budget.try_reserve(self._reserved_for_steps)

    def _upload(self, packed: Packed) -> None:
        put = self.device.put
        if self.device not in packed.cache:
            arrays = packed.cuts, packed.first_cut, packed.scales
            packed.cache[self.device] = Trees(*map(put, packed.trees)), *map(put, arrays)
        self._trees, self._cuts, self._first_cut, self._scales = packed.cache[self.device]

    def _merge_groups(self) -> None:
        """Make groups one column each, where their step functions then beat a walk."""
        bins, packed, features = self.encoded.whole, self._packed, self._columns
        if bins is None or self._sizes.max() <= 1:
            return
        kernel = "trace" if self._gpu else "steps"
        to_beat = min(self._times(packed, features).values())
        if self._times(packed, [])[kernel] > to_beat:
            return
        most_jumps = costs.most_jumps(packed, features, self._n_repeats, self._gpu)
        memory = self.job.budget.spare // 2
        merged = merge_groups(packed, bins, features, most_jumps, memory, self.device)
        if merged is None:
            return
        after = [each[:1] if len(each) and each[0] in merged.bins else each for each in features]
        if self._times(merged.packed, after)[kernel] > to_beat:
            return
        self._upload(merged.packed)  # This is the last allocation, and nothing has changed yet.
        for column, numbers in merged.bins.items():
            bins[:, column], self._missing[column] = numbers, 0
        for columns, kept in zip(features, after, strict=True):
            # Only real combinations have a bin.
            if len(kept) < len(columns) and len(set(self.sources[columns].tolist())) > 1:
                self.sources[columns] = UNMIXED
        self._packed, self._columns = merged.packed, after
        self._sizes = np.array([len(columns) for columns in after])
        self.job.budget.try_reserve(merged.packed.nbytes)

    def examples(self) -> Examples:
        return self._examples._replace(columns=self.sources[self._examples.columns])

    @cached_property
    def _n_bins(self) -> HostArray:
        """Each column's number of bins, less the missing bin where that is known to be empty."""
        ordinary: HostArray = np.diff(self._packed.first_cut) + 1
        if self.encoded.whole is None:
            return ordinary + 1
        return np.asarray(ordinary + to_host(self._missing))

    def _steps_bytes(self) -> int:
        """Each thread has its own slots, and all share the program."""
        slots = launches.steps_bytes(self._packed, self._n_bins)
        return slots * self.job.n_jobs + launches.program_bytes(self._packed)

    def _times(self, packed: Packed, features: list[HostArray]) -> dict[str, float]:
        return costs.kernel_nanoseconds(packed, features, self._n_repeats, self._gpu)

    def _row_nanoseconds(self) -> dict[str, float]:
        """The time for a row with each kernel that can serve this job's single columns."""
        times = self._times(self._packed, self._columns)
        if 1 not in self._sizes or self._steps_bytes() > self.job.budget.spare:
            times.pop("steps", None)
        return times

    def kernel(self, exact: bool) -> str:
        """The kernel for features of a single column. Wider ones can only be walked."""
        times = self._costs
        if exact:  # A walk's time grows with the variants, and there is one for each bin.
            times = {name: time for name, time in times.items() if name != "walk"}
        return min(times, key=times.__getitem__)

    def nanoseconds(self, n_predictions: int) -> float:
        return self.job.table.n_rows * min(self._costs.values()) + 2 * n_predictions

    def checking_threads(self, n_rows: int) -> int:
        """Each must have two milliseconds of work, and room for its memory."""
        shares = int(n_rows * min(self._costs.values()) / 2e6)
        fitting = self.job.budget.fitting(max(self._reserved_for_steps, 4 * launches.WALK_BLOCK))
        return 1 if self._gpu else min(self.job.n_jobs, shares, fitting, n_rows // ROWS)

    @cached_property
    def _launch_costs(self) -> dict[str, float]:
        """A walk takes further repeats in further launches."""
        if self._n_repeats <= MAX_VARIANTS:
            return self._costs
        return costs.kernel_nanoseconds(self._packed, self._columns, MAX_VARIANTS, self._gpu)

    def most_rows(self, n_variants: int, exact: bool) -> int:
        packed, kernel = self._packed, self.kernel(exact)
        work = self._launch_costs[kernel] * (1 if kernel == "steps" else costs.lopsidedness(packed))
        return rows_in_a_launch(work + 2 * n_variants * packed.n_channels, ROWS, self.device)

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        packed, device, kernel = self._packed, self.device, self.kernel(donors.exact)
        size = super().tile_bytes(tile, donors) + 4 * tile.variants * tile.rows * packed.n_channels
        sizes = self._sizes[self._sizes > (kernel != "walk")]
        if kernel == "walk" or len(sizes):
            width = tile.variants if donors.exact else self._n_repeats
            size += launches.walk_bytes(packed, sizes, tile.variants, width, device, tile.rows)
        if kernel == "steps":  # The program, once made, may be larger than its estimate.
            size += max(self._steps_bytes() - self._reserved_for_steps, 0)
        elif kernel == "trace":
            size += launches.trace_bytes(packed, self._n_bins, device, tile.rows)
        return size

    def _plan(self, kernel: str, variants: Variants, sources: HostArray) -> list[launches.Launch]:
        """Launches of this kernel for the single columns, and of `walk` for all else."""
        device, workspace, packed = self.device, self.workspace, self._packed
        # The baseline, feature -1, counts as the single column -1.
        firsts = np.array([*(c[0] if len(c) else -1 for c in self._columns), -1])
        single = (np.append(self._sizes, 1)[variants.feature] == 1) & (kernel != "walk")
        lookups = np.stack([np.arange(len(variants)), firsts[variants.feature], sources], 1)[single]
        plan: list[launches.Launch] = []
        if kernel == "steps" and len(lookups):
            plan += launches.plan_steps(packed, self._n_bins, lookups, workspace)
        elif kernel == "trace":
            plan += launches.plan_trace(packed, self._n_bins, lookups, device, workspace)
        if not single.all():
            columns = [*self._columns, np.empty(0, np.int64)]
            bundles = [
                launches.Bundle(columns[feature], np.arange(at.start, at.stop))
                for feature, at in variants.runs()
                if not single[at.start]
            ]
            plan += launches.plan_walk(
                packed, bundles, sources, kernel == "steps", device, workspace
            )
        return plan

    def summer(
        self, variants: Variants, sources: HostArray, exact: bool
    ) -> Callable[[Array, int, Array, int], Array]:
        """From bins, a first row, donors and a row count, int32 (variants, channels, rows)."""
        device, workspace, trees = self.device, self.workspace, self._trees
        kernel = self.kernel(exact)
        plan = self._plan(kernel, variants, sources)

        def sum_trees(bins: Array, first_row: int, donors: Array, n_rows: int) -> Array:
            shape = len(variants), self._packed.n_channels, n_rows
            sums = workspace.array("sums", shape if kernel == "steps" else shape[::-1], np.int32)
            for launch in plan:
                device.wait()  # Ctrl-C would otherwise wait for a whole queue of launches.
                launch(trees, bins, first_row, donors, sums)
            return sums if kernel == "steps" else sums.T

        return sum_trees

    def scale(self, sums: Array, margins: Array, exact: bool) -> None:
        """Turn the sums of `summer` into margins."""
        (n_variants, n_channels, n_rows), rest = sums.shape, (self._scales, self._divisor, margins)
        if self.kernel(exact) == "steps":
            self.device.run(to_margins, n_variants, sums, *rest)
        else:
            n_squares = math.ceil(n_variants / SIDE) * math.ceil(n_rows / SIDE)
            shared = SQUARE * n_channels // self.n_outputs
            self.device.run(transpose_to_margins, n_squares, sums.T, *rest, shared=shared)

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        sum_trees = self.summer(variants, sources, exact)

        def fill(bins: Array, first_row: int, donors: Array, margins: Array) -> None:
            self.scale(sum_trees(bins, first_row, donors, margins.shape[2]), margins, exact)

        return in_parts(fill, self.most_rows(len(variants), exact), self.device, self.workspace)

    def narrowed(self, donors: Donors) -> Engine:
        return NarrowEngine(self, donors, self._packed, self._columns)

    def with_trees(self, packed: Packed) -> Self:
        """A copy that runs other trees on the same bins."""
        other, put = copy(self), self.device.put
        other._packed, other._trees = packed, Trees(*map(put, packed.trees))
        return other

    def binner(self, columns: HostArray) -> Callable[[slice], Array]:
        """What finds some rows' bins in only these columns of the bin table."""
        device, packed = self.device, self._packed
        encode, _ = self.encoder(packed.columns[columns])
        cuts = [packed.cuts[packed.first_cut[c] : packed.first_cut[c + 1]] for c in columns]
        first_cut = np.cumsum([0, *map(len, cuts)])
        search = Search(*map(device.put, search_trees(np.concatenate(cuts), first_cut)))
        tables = search, device.put(first_cut), device.xp.zeros(len(cuts), np.int32)

        def find(rows: slice) -> Array:
            values = device.put(encode(self.job.table.view(rows)))
            bins = device.xp.empty(values.shape, np.int32)
            _find_bins(device, tables, values, bins)
            return bins

        return find

    def binned_rows(self) -> Array | None:
        # How groups merge, and which column a step's output follows, depend on the rows.
        has_groups = any(len(group) > 1 for group in self.groups)
        if has_groups or self.owners_were_run or self.job.original is not None:
            return None
        dtype = np.min_scalar_type(int(np.diff(self._packed.first_cut).max()) + 1)
        bins = self.device.xp.empty((self.job.table.n_rows, self.encoded.width), dtype)
        for rows, piece in self.encoded.pieces():
            bins[rows] = piece
        return bins

    def on_bins(self, bins: Array) -> Self:
        other, whole = copy(self), self.device.put(bins, np.int32)
        other.job = replace(self.job, table=DenseTable(whole), budget=self.job.budget.copy())
        other.job.budget.reserve(whole.nbytes)
        other.encoded = copy(self.encoded)
        other.encoded.whole = whole
        other._n_bins = np.diff(self._packed.first_cut) + 2  # Any column may have missing values.
        return other

    def few_values(self, feature: int) -> bool:
        return len(self._columns[feature]) == 1

    def distinct(self, feature: int) -> Distinct:
        """The forest cannot tell the values of one bin apart, so they count as one."""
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
        """For every bin of every column, its count of rows and one of them."""
        packed = self._packed
        counts, examples = self.device.xp.zeros(
            (2, len(packed.cuts) + 2 * len(packed.columns)), "i8"
        )
        for rows, bins in self.encoded.pieces():
            n_threads = math.ceil(len(bins) / ROWS_AT_ONCE) * bins.shape[1]
            arguments = bins, rows.start, self._first_cut, counts, examples
            self.device.run_threads(count_bins, n_threads, *arguments)
        return to_host(counts), to_host(examples)


def _find_bins(device: Device, columns: tuple[Array, ...], values: Array, bins: Array) -> None:
    n_threads = math.ceil(len(bins) / ROWS_AT_ONCE) * bins.shape[1]
    device.run_threads(find_bins, n_threads, values, *columns, bins)
