"""What the forest and linear engines share: both make margins, from encoded rows."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.engines.base import Engine, Job, Predict, Predictions, Tile
from gpu_pfi.engines.covering import Examples, Extremes, Mixture
from gpu_pfi.engines.encoded import AfterSteps, Encoded
from gpu_pfi.errors import reading_model
from gpu_pfi.models import Output
from gpu_pfi.models.forms import Form, Head
from gpu_pfi.models.pipelines import Split
from gpu_pfi.models.pipelines.ownership import Owners, find_owners
from gpu_pfi.shuffles.donors import Donors, Variants

Fill = Callable[[Array, int, Array, Array], None]
"""`fill(encoded rows, first row, donors, margins)`."""

STREAMING_THREADS = 4
"""On a GPU, so that copies from the host overlap kernels."""

TRANSFORMED_BYTES = 24
"""For each value that a pipeline makes: a float64, in its step's output and in two copies."""


class MarginEngine(Engine):
    encoded: Encoded
    most_pairs = 1_000_000_000

    is_additive = False
    """Whether shuffling two features changes a margin by the sum of their own changes."""

    rows_to_check = 0
    """How many rows the check needs to reach most parts of the model."""

    def __init__(self, job: Job, form: Form, split: Split | None) -> None:
        super().__init__(job)
        self.head, self.n_outputs = form.head, len(form.base)
        self.row_bytes = self.n_outputs * np.dtype(form.head.dtype).itemsize
        self._form, self._transform = form, split.transform if split else None
        self._gpu = isinstance(job.device, Gpu)
        # On the CPU a tile stays in the cache from the kernel to the metric.
        self.batch = max(1, (1 << (30 if self._gpu else 20)) // self.n_outputs)
        owners = Owners(np.arange(len(job.table.names)))
        if split:
            owners = find_owners(split.transform, split.layout, job.table, job.budget)
        self.groups = owners.outputs_of(job.groups) if self._transform else job.groups
        """Each feature's columns in what the last step of the model is given."""
        self.sources, self._transformed = owners
        """The column of X that each encoded column is made from, or `UNMIXED`."""
        self.owners_were_run = split is not None and not split.layout.is_source
        self.extremes = Extremes(job.device)
        self._transformed_bytes = TRANSFORMED_BYTES * len(self.sources) if self._transform else 0
        self._offset = None
        if job.offset is not None:
            with np.errstate(over="ignore"):
                self._offset = job.device.put(job.offset.T, form.head.dtype)
            job.budget.reserve(self._offset.nbytes)

    def encoder(self, columns: HostArray) -> tuple[Callable[[Any], Array], int]:
        """What encodes raw rows, and the bytes that it needs for each."""
        encode = reading_model()(self._form.encode)
        row_bytes = self._transformed_bytes + 16 * len(columns)
        encoder = AfterSteps(self._transform, lambda rows: encode(rows, columns), self._transformed)
        self._transformed = None
        return encoder, row_bytes

    @abstractmethod
    def examples(self) -> Examples:
        """Of the unusual values in the columns of X that the model uses."""

    def encode_mixture(self, mixture: Mixture) -> Array:
        """From the very numbers that the run will read, where those are kept."""
        whole, put = self.encoded.whole, self.device.put
        if whole is None:
            return self.encoded.of(mixture.of(self.job.table))
        return put(whole[put(mixture.origins(self.sources)), put(np.arange(whole.shape[1]))])

    def encode_tile(self, rows: slice, donors: Array) -> tuple[Array, int, Array]:
        return self.encoded.around(rows, donors)

    def apply_row_inputs(self, margins: Array, rows: slice | Array) -> None:
        """Change the margins of these receiving rows by what they bring beside X."""
        if self._offset is not None:
            margins += self._offset[:, rows]

    def terms_cancel(self) -> bool:
        """Whether they cancel so far that the model's own rounding shows in its margins."""
        return False

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        good = min(self.good_rows, self.batch)
        n_variants = min(n_variants, max(16 * self.batch // good, 1))
        rows = max(self.batch // n_variants // good, 1) * good
        if not self._gpu and self.threads(n_variants * donors.n_rows):
            # Several tiles for each thread, so that they end together.
            rows = min(rows, math.ceil(donors.n_rows / (4 * self.job.n_jobs * good)) * good)
        most = self.most_rows(n_variants, donors.exact)
        return Tile(n_variants, min(max(rows, good), most, donors.n_rows))

    def most_rows(self, n_variants: int, exact: bool) -> int:
        """In one launch, for a kernel whose work for a prediction grows with the model."""
        return sys.maxsize

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        n_donors = donors.n_sources(tile.variants) * tile.rows or tile.variants
        each = np.dtype(self.head.dtype).itemsize * (self.n_outputs * len(self.job.outputs) + 1)
        labels = 16 * ("label" in self.job.outputs)
        made = tile.variants * tile.rows * (each + labels)
        if (most := self.most_rows(tile.variants, donors.exact)) < tile.rows:
            made += tile.variants * most * (self.row_bytes + 8)
        return int(made + 8 * n_donors + self.encoded.tile_bytes(tile.rows, n_donors))

    def threads(self, n_predictions: int) -> int:
        if self._gpu:
            on_host = self.encoded.whole is None and self.job.table.gpu_index is None
            return min(STREAMING_THREADS, self.job.n_jobs) if on_host else 0
        # Starting threads takes a tenth of three milliseconds.
        worth_sharing = self.job.n_jobs > 1 and self.nanoseconds(n_predictions) > 3e6
        return self.job.n_jobs if worth_sharing else 0

    def checking_threads(self, n_rows: int) -> int:
        """How many threads should share the rows of the check against the model."""
        return 1

    def pass_nanoseconds(self) -> float:
        if self.encoded.whole is None:  # Every pass encodes the rows and their donors again.
            return math.inf
        return self.nanoseconds(0) / self.job.table.n_rows

    @abstractmethod
    def nanoseconds(self, n_predictions: int) -> float:
        """A rough time on one core."""

    @abstractmethod
    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill: ...

    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        fill = self.filler(variants, sources, exact)

        def predict(rows: slice, donors: Array) -> Predictions:
            margins = self.empty_margins(len(variants), rows.stop - rows.start)
            fill(*self.encode_tile(rows, donors), margins)
            self.apply_row_inputs(margins, rows)
            return outputs_of(margins, self.head, self.job.outputs)

        return predict

    def empty_margins(self, n_variants: int, n_rows: int) -> Array:
        shape = n_variants, self.n_outputs, n_rows
        return self.workspace.array("margins", shape, self.head.dtype)


def outputs_of(margins: Array, head: Head, outputs: frozenset[Output]) -> Predictions:
    """The predictions that margins stand for. The margins are used up."""
    made: Predictions = {}
    for output, rule in ("label", head.label), ("decision", head.decide):
        if rule and output in outputs:
            made[output], outputs = rule(margins), outputs - {output}
    label_from_link = "label" in outputs and head.label_rule == "probability"
    if "label" in outputs and not label_from_link:
        made["label"] = _labels(margins, 0.0, head)
    linked = outputs & {"value", "probability"}
    if "decision" in outputs:
        made["decision"] = margins.copy() if linked or label_from_link else margins
    if linked or label_from_link:
        values = head.link(margins)
        made.update(dict.fromkeys(linked, values))
        if label_from_link:
            made["label"] = _labels(values, 0.5, head)
    return made


def _labels(scores: Array, threshold: float, head: Head) -> Array:
    if scores.shape[1] == 1 or head.multilabel:
        second = scores >= threshold if head.second_class_at_zero else scores > threshold
        return second.astype(np.int32)
    xp = namespace(scores)
    # One class at a time: NumPy's argmax over a middle axis copies the array and is slower.
    best, labels = scores[:, :1].copy(), xp.zeros(scores[:, :1].shape, np.int32)
    for position in range(1, scores.shape[1]):
        rival = scores[:, position : position + 1]
        xp.maximum(labels, (rival > best) * np.int32(position), out=labels)
        xp.maximum(best, rival, out=best)
    return labels
