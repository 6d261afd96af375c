"""The linear engine: a margin moves by `weight * (donor's value - own value)`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_sparse, to_host
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data.partition import strata_of
from gpu_pfi.data.targets import Loss, Targets
from gpu_pfi.engines.base import ClosedForm, Job, spread
from gpu_pfi.engines.covering import UNMIXED, Examples
from gpu_pfi.engines.encoded import Encoded
from gpu_pfi.engines.linear.fused import AdditiveClosedForm, sum_squared_errors
from gpu_pfi.engines.margins import Fill, MarginEngine
from gpu_pfi.engines.steps.workers import Seen, has_all_rows
from gpu_pfi.errors import Unsupported, reading_model
from gpu_pfi.models import links
from gpu_pfi.models.forms import Linear
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.shuffles.donors import BASELINE, Donors, SharedDonors, Variants
from gpu_pfi_kernels.linear import ROWS, Terms, shift_margins


@dataclass(frozen=True, eq=False)
class Agreed:
    """What the engines of all workers take from the first, which had a sample of the rows."""

    rounder: float
    """As `Terms` has it."""

    seen: Seen | None


class LinearEngine(MarginEngine):
    name = "linear"
    good_rows = ROWS
    is_additive = True
    rounding: Agreed

    def __init__(self, job: Job, parsed: ParsedModel) -> None:
        form = parsed.form
        assert isinstance(form, Linear)
        super().__init__(job, form, parsed.split)
        matters = np.asarray(form.weights.any(axis=1))
        self.columns = [group[matters[group]] for group in self.groups]
        """Each feature's columns in the encoded rows, less those of weight 0."""
        self.used = np.flatnonzero([len(columns) for columns in self.columns])
        self._weights = form.weights
        self._seen = None
        if self._transform and self.owners_were_run and not has_all_rows(job):
            first = self._transform(job.table.view(slice(0, 1)))
            self._seen = Seen(self.sources, form.encode(first, np.arange(len(form.weights)))[0])
        self._read_rows(form)

        # The choice is made even if given, as it may refuse the rows.
        ties_matter = job.outputs != {"value"} or job.compares_rows
        chosen = self._choose_rounder() if ties_matter else 0.0
        self.rounding = Agreed(chosen, self._seen) if job.rounding is None else job.rounding
        self._starts = np.cumsum([0, *map(len, self.columns)])
        put, columns = self.device.put, np.concatenate(self.columns)
        self.terms = Terms(put(self._weights.T), put(form.base), put(columns, np.int32), None, 0)

    def _read_rows(self, form: Linear) -> None:
        encode, row_bytes = self.encoder(np.arange(len(form.weights)))
        n_used = len(self.groups) if self.owners_were_run else len(self.used)  # Workers must agree.
        few_features = len(form.weights) > 4 * (n_used + 1) * self.n_outputs
        if few_features and self.job.table.gpu_index is None:
            encode, row_bytes = self._summing_encoder(form, encode, row_bytes)
        self.encoded = Encoded(
            self.job, encode, row_bytes, lambda first, values, _: self.extremes.add(first, values)
        )

    def _summing_encoder(self, form: Linear, encode: Any, row_bytes: int) -> tuple[Any, int]:
        """For many columns in few features, as from a text vectoriser: a row is stored as the
        part of each margin that each set of columns gives, and sparse rows stay sparse."""
        from scipy import sparse

        member = np.zeros((len(form.weights), len(self.columns)), bool)
        for feature, columns in enumerate(self.columns):
            member[columns, feature] = True
        # Features may overlap, so columns are pooled only if they belong to the same ones.
        _, first, pool = np.unique(member, axis=0, return_index=True, return_inverse=True)
        n_outputs = self.n_outputs
        if len(first) * n_outputs >= len(form.weights):
            return encode, row_bytes
        places = pool.reshape(-1, 1) * n_outputs + np.arange(n_outputs)
        starts = np.arange(len(form.weights) + 1) * n_outputs
        pooling = sparse.csr_array((form.weights.ravel(), places.ravel(), starts))
        self._weights = np.tile(np.eye(n_outputs), (len(first), 1))
        self.sources = np.full(len(self._weights), UNMIXED)
        self.columns = [np.flatnonzero(np.repeat(pools, n_outputs)) for pools in member[first].T]
        encode_all = reading_model()(form.encode)

        def summed(rows: Any) -> Array:
            if is_sparse(rows):
                encode_all(rows, np.empty(0, np.int64))  # for its refusals
                return (sparse.csr_array(rows).astype(np.float64) @ pooling).toarray()
            return encode_all(rows, np.arange(len(form.weights))) @ pooling

        return replace(encode, encode=summed), row_bytes

    def _sample(self, n_rows: int) -> Iterator[Any]:
        """Evenly spaced encoded rows, on the host, in pieces."""
        sample = spread(self.job.table.n_rows, n_rows)
        for part in blocks(len(sample), self.job.budget.fitting(64 * len(self._weights))):
            values, _, at = self.encoded.around(slice(0, 0), self.device.put(sample[None, part]))
            yield to_host(values[at[0]])

    def _largest_sizes(self) -> HostArray:
        return self.extremes.largest_sizes()

    def _extreme_rows(self) -> Examples:
        return self.extremes.examples()

    def _term_sizes(self) -> HostArray:
        """For a sample of rows, the summed sizes of the terms of their largest margin."""
        weights = np.abs(self._weights)
        return np.concatenate([(abs(rows) @ weights).max(axis=1) for rows in self._sample(256)])

    def _choose_rounder(self) -> float:
        sizes = self._term_sizes()
        sizes = np.sort(sizes[sizes > 0])
        if not len(sizes):
            return 0.0
        usual = sizes[len(sizes) // 2]
        # Taking such a term out of a sum would leave its rounding behind.
        if (self._largest_sizes() * abs(self._weights).max(axis=1)).max() > 2**26 * usual:
            raise Unsupported("a few values of X dwarf the others")
        # Sums are exact up to 256 times this, and merely accurate beyond.
        return 1.5 * 2.0 ** (math.ceil(math.log2(min(sizes[-1], 256 * usual))) + 9)

    def examples(self) -> Examples:
        columns, rows, kinds = self._extreme_rows()
        matters = np.asarray(self._weights.any(axis=1))[columns]
        return Examples(self.sources[columns[matters]], rows[matters], kinds[matters])

    def terms_cancel(self) -> bool:
        rounding = np.finfo(self.head.dtype).eps * self._term_sizes().max()
        margins = np.concatenate([rows @ self._weights for rows in self._sample(16)])
        return bool(rounding > 1e-5 * np.ptp(margins, axis=0).max())

    def kernel(self, exact: bool) -> str:
        return "shift"

    def fused_sums(
        self, loss: Loss, targets: Targets, donors: Donors, features: HostArray, rows: slice
    ) -> HostArray | None:
        # The kernel does every column, so most of them should be features of their own.
        columns = [self.columns[feature] for feature in features.tolist()]
        whole = self.encoded.whole
        if not (
            loss == "squared"
            and self.head.link is links.identity
            and self.n_outputs == targets.n_targets
            and isinstance(donors, SharedDonors)
            and whole is not None
            and all(len(own) == 1 for own in columns)
            and 8 * len(features) >= self.encoded.width
        ):
            return None
        n_threads = self.threads((rows.stop - rows.start) * donors.n_repeats * len(features))
        single = bool(self.head.dtype == np.float32)
        found = sum_squared_errors(
            self.job, whole, self.terms, single, targets, donors, rows, n_threads
        )
        if found is None:
            return None
        baseline, changes = found
        changes = np.vstack([np.zeros(self.n_outputs), *changes[[own[0] for own in columns]]])
        return np.asarray(np.maximum(baseline + changes, 0))

    def closed_form(self) -> ClosedForm | None:
        if self.head.link is not links.identity:
            return None
        # The margins, and a feature's contributions, errors and losses, with their sorting.
        strata = strata_of(self.job.data.row_data.within, self.device)
        n_arrays = 7 * self.n_outputs + (12 if strata is None else 28)
        self.job.budget.require(8 * n_arrays * self.job.table.n_rows)
        contributions = self._shared_contribution if self._seen else self.contribution
        return AdditiveClosedForm(contributions, strata)

    def _shared_contribution(self, feature: int | None) -> Array:
        """As `contribution`, but counted from the same zero on every worker."""
        assert self._seen
        if feature is None:
            return self.contribution(None)
        if not self.rounding.seen:
            raise Unsupported("its workers have no sample of the rows in common")
        weights, columns = self._form.weights, self.job.groups[feature]  # type: ignore[attr-defined]
        missed = self._seen.missed_terms(self.rounding.seen, weights, columns)
        return self.contribution(feature) + self.device.put(missed[:, None])

    def nanoseconds(self, n_predictions: int) -> float:
        return 2 * n_predictions * self.n_outputs

    def pass_nanoseconds(self) -> float:
        return super().pass_nanoseconds() + len(self._weights) * self.n_outputs

    def filler(self, variants: Variants, sources: HostArray, exact: bool) -> Fill:
        real, starts = variants.feature != BASELINE, self._starts
        start, end = starts[variants.feature] * real, starts[variants.feature + 1] * real
        entries = np.stack([np.arange(len(variants)), start, end, sources], axis=1)
        table = self.device.put(entries[np.argsort(sources, kind="stable")], np.int32)
        terms = self.terms._replace(variants=table, rounder=self.rounding.rounder)

        def fill(values: Array, first_row: int, donors: Array, margins: Array) -> None:
            n_blocks = math.ceil(margins.shape[2] / ROWS)
            teams = self.device.teams(shift_margins, n_blocks)
            own_sums = self.workspace.array("own sums", (teams, ROWS), np.float64)
            fetched = self.workspace.array("fetched", (teams, 2, ROWS), values.dtype)
            arguments = terms, values, first_row, donors, own_sums, fetched, margins
            self.device.run(shift_margins, n_blocks, *arguments)

        return fill

    def contribution(self, feature: int | None) -> Array:
        """float64 (outputs, rows): a feature's part of the margins, or with None the margins."""
        xp = self.device.xp
        columns = slice(None) if feature is None else self.columns[feature]
        weights = self.device.put(self._weights[columns].T)
        chosen = columns if feature is None else self.device.put(columns)
        parts = xp.empty((self.n_outputs, self.job.table.n_rows))
        step = self.job.budget.fitting(32 * weights.shape[1])
        for rows, values in self.encoded.pieces():
            for start in range(0, len(values), step):
                block = values[start : start + step][:, chosen]
                parts[:, rows][:, start : start + step] = weights @ block.T.astype(np.float64)
        return parts + self.terms.base[:, None] if feature is None else parts
