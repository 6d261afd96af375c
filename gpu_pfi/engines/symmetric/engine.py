"""The engine of symmetric trees with counters. `gpu_pfi_kernels.symmetric` says how it works."""

import math
import threading

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.dense import joint_codes, value_codes
from gpu_pfi.engines.base import Job, Tile, distinct_codes
from gpu_pfi.engines.covering import IN_A_BIN, Examples, joined
from gpu_pfi.engines.encoded import Encoded
from gpu_pfi.engines.launch_limit import MOST_WORK, in_parts, rows_in_a_launch
from gpu_pfi.engines.margins import Fill
from gpu_pfi.engines.symmetric.located import LocatedEngine
from gpu_pfi.engines.symmetric.packing import pack, with_lists
from gpu_pfi.errors import reading_model
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.readers.catboost.counters import CounterTrees, SymmetricTrees
from gpu_pfi.shuffles.donors import Distinct, Donors, Variants
from gpu_pfi_kernels.symmetric import MAX_VARIANTS, N_LISTS, ROWS, Model, Scratch, symmetric_margins

N_EXAMPLES = 256
"""For the check, a column's values are told apart by their last byte, which serves all bins."""

MEMBER_NANOSECONDS = 4
"""The most that a column, a table or a tree should take for a case."""

FULL_ROWS = {"cpu": 8 * ROWS, "gpu": 256 * ROWS}
"""A launch is limited as if it had these. A lane takes its row's bundles in turn, so a GPU is no
faster with fewer rows."""

_NO_ROW = np.iinfo(np.int64).max


class SymmetricEngine(LocatedEngine):
    name = "forest"
    good_rows = ROWS
    most_pairs = 200_000_000

    def __init__(self, job: Job, parsed: ParsedModel) -> None:
        form = parsed.form
        assert isinstance(form, CounterTrees) and isinstance(form.trees, SymmetricTrees)
        super().__init__(job, form, parsed.split)
        if "symmetric" not in parsed.cache:
            with reading_model():
                parsed.cache["symmetric"] = pack(form, form.trees)
        model = with_lists(parsed.cache["symmetric"], self.groups)
        job.budget.reserve(sum(array.nbytes for array in model))
        self._model, self._features = Model(*map(job.device.put, model)), form.encode.features
        self._n_columns = int(model.tables[-1, 2])
        self.used = np.flatnonzero([len(group) for group in self.groups])
        # A column, a table or a tree takes a nanosecond or two.
        self._nanoseconds = len(model.members) / (len(self.used) + 1)
        reached = np.diff(model.starts[::N_LISTS]) + 2
        self._case_work = MEMBER_NANOSECONDS * reached * max(self.n_outputs / 4, 1)
        """For one case of each of the kernel's features. The first is the row itself."""
        self._room = MOST_WORK[job.device.kind] / FULL_ROWS[job.device.kind]
        """A row's work for the bundles of one launch."""
        # The check wants a few rows for each leaf of an average tree.
        self.rows_to_check = 4 * len(form.trees.leaves) // len(form.trees.depths)

        columns, lock = np.arange(len(self._features)), threading.Lock()
        self._examples = np.full((N_EXAMPLES, len(columns)), _NO_ROW)
        job.budget.reserve(self._examples.nbytes)

        def survey(first_row: int, floats: Array, values: Array) -> None:
            self.extremes.add(first_row, floats)
            found, rows = np.full_like(self._examples, _NO_ROW), np.arange(len(values))[::-1, None]
            found[to_host(values).astype(np.uint8)[::-1], columns] = first_row + rows
            with lock:
                np.minimum(self._examples, found, out=self._examples)

        self.encoded = Encoded(job, *self.encoder(columns), survey, np.int32)

    def examples(self) -> Examples:
        places, columns = np.nonzero(self._examples < _NO_ROW)
        in_bins = Examples(columns, self._examples[places, columns], np.full(len(places), IN_A_BIN))
        every = joined(self.extremes.examples(), in_bins)
        return every._replace(columns=self.sources[every.columns])

    def kernel(self, exact: bool) -> str:
        return "symmetric"

    def nanoseconds(self, n_predictions: int) -> float:
        own = self._n_columns + 2 * len(self._model.trees)
        return self.job.table.n_rows * own + self._nanoseconds * n_predictions

    def most_rows(self, n_variants: int, exact: bool) -> int:
        bundle = self._case_work[1:].max() * (min(n_variants, MAX_VARIANTS) + 1)
        bundles = min(max(bundle, self._room), bundle * n_variants)
        return rows_in_a_launch(self._case_work[0] + bundles, ROWS, self.device)

    def _launches(self, bundles: HostArray) -> list[slice]:
        """As many bundles in each as there is room for, and at least one."""
        cases = bundles[:, 2] - bundles[:, 1] + 1
        ends, launches, start = np.cumsum([0, *(self._case_work[bundles[:, 0]] * cases)]), [], 0
        while start < len(bundles):
            stop = max(int(np.searchsorted(ends, ends[start] + self._room, "right")) - 1, start + 1)
            launches.append(slice(start, stop))
            start = stop
        return launches

    def _scratch(self, n_variants: int, n_rows: int) -> list[tuple[tuple[int, ...], type]]:
        """The shape and dtype of each array of a `Scratch`."""
        teams = self.device.teams(symmetric_margins, math.ceil(n_rows / ROWS))
        n_cases = ROWS * (min(n_variants, MAX_VARIANTS) + 1)
        return [
            ((teams, 2, self._n_columns, ROWS), np.int32),
            ((teams, ROWS), np.uint64),
            ((teams, 3, n_cases), np.int64),
            ((teams, self.n_outputs, ROWS + n_cases), np.int64),
        ]

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        sizes = (math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self._scratch(*tile))
        return super().tile_bytes(tile, donors) + sum(sizes)

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        device, workspace = self.device, self.workspace
        # The baseline, feature -1, is the kernel's feature that reaches nothing.
        cut = [
            (feature + 2, start, min(start + MAX_VARIANTS, at.stop))
            for feature, at in variants.runs()
            for start in range(at.start, at.stop, MAX_VARIANTS)
        ]
        bundles, drawn = device.put(np.array(cut), np.int64), device.put(sources, np.int32)
        launches = self._launches(np.array(cut))

        def fill(values: Array, first_row: int, donors: Array, margins: Array) -> None:
            layout = zip(Scratch._fields, self._scratch(*margins.shape[::2]), strict=True)
            scratch = Scratch(*(workspace.array(name, *kind) for name, kind in layout))
            data = values, first_row, donors, scratch, margins
            for some in launches:
                device.wait()  # Ctrl-C would otherwise wait for a whole queue of launches.
                arguments = self._model, bundles[some], drawn, *data
                device.run(symmetric_margins, len(scratch.slots), *arguments, shared=ROWS)

        return in_parts(fill, self.most_rows(len(variants), exact), device, workspace)

    def few_values(self, feature: int) -> bool:
        columns = self.groups[feature]
        return len(columns) == 1 and self._features[columns[0]].borders is not None

    def distinct(self, feature: int) -> Distinct:
        """The model cannot tell the values of one bin apart, so they count as one."""

        def codes(column: int) -> Array:
            parts = [values[:, column].copy() for _, values in self.encoded.pieces()]
            return value_codes(self.device.xp.concatenate(parts))

        return distinct_codes(lambda: joint_codes(map(codes, self.groups[feature].tolist())))
