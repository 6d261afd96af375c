"""The engine of a wrapper: every part predicts the same tile, and the last piece combines them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.threads import ONE_BLAS_THREAD, blocks, one_openmp_thread
from gpu_pfi.data import Swap
from gpu_pfi.data.dense import joint_codes
from gpu_pfi.engines.base import Engine, Job, Predict, Predictions, Tile, distinct_codes
from gpu_pfi.engines.composed import sharing, ties
from gpu_pfi.engines.composed.parts import Combined, Composition
from gpu_pfi.engines.stacked.engine import StackedEngine, not_finite
from gpu_pfi.models import Model
from gpu_pfi.shuffles.donors import BASELINE, Distinct, Donors, Variants

COMBINED_AT_ONCE = {"cpu": 1 << 15, "gpu": 1 << 26}
"""Predictions. On the CPU, the last piece's arrays then stay in the cache."""

CALLED_AT_ONCE = 1 << 17
"""For a last piece that calls the model's own code, which checks its input for a millisecond."""

MOST_SHARES = 4
"""Parts share the memory of one engine's tile, but smaller shares spend their time in Python."""

WHOLE_ROWS_BATCHES = 8
"""Where a tile must hold all rows, it is so many batches large. A forest goes through all of its
trees for each tile, however few the variants."""


class Member(NamedTuple):
    """A part's engine, with the model and the job that it was built for."""

    engine: Engine
    model: Model
    job: Job


class _Shuffled(NamedTuple):
    """The variants of a tile, with their rows and donors."""

    variants: Variants
    sources: HostArray
    rows: slice
    donors: Array


class ComposedEngine(Engine):
    def __init__(
        self, job: Job, model: Model, composition: Composition, members: Sequence[Member]
    ) -> None:
        super().__init__(job)
        self._composition, self._threaded = composition, False
        self._parts = parts = [member.engine for member in members]
        self._own = [
            ties.OwnPredictions(member.job, member.model)
            if member.engine.name != "stacked" and member.model.rowwise and member.model.thread_safe
            else None
            for member in members
        ]
        self._table = job.for_model(model).table if composition.passthrough else job.table
        # An unknown last piece gets the rows that the whole model would, after the same trials.
        self._deciding = parts + ([] if composition.known else [plain_engine(job, model)])
        self.name = "+".join(sorted({name for part in parts for name in part.name.split("+")}))
        self.rounding = tuple((part.name, part.rounding) for part in parts)
        self.used = np.unique(np.concatenate([part.used for part in parts]))
        if composition.passthrough:
            self.used = np.flatnonzero([len(group) for group in job.groups])
        self.batch = min(part.batch for part in self._deciding)
        self.good_rows = max(part.good_rows for part in parts)
        self.most_pairs = min(part.most_pairs for part in self._deciding)
        self.baseline_alone = any(part.baseline_alone and part.whole_rows for part in parts)
        self._most_called = (composition.calls and job.batch_size) or None
        usual = CALLED_AT_ONCE if composition.calls else COMBINED_AT_ONCE[job.device.kind]
        self._at_once = self._most_called or usual
        if composition.passthrough:  # Each prediction then comes with a whole row.
            self._at_once = min(self._at_once, 128 * COMBINED_AT_ONCE["cpu"] // job.table.row_bytes)

    def kernel(self, exact: bool) -> str:
        kernels = {name for part in self._parts for name in part.kernel(exact).split("+")}
        return "+".join(sorted(kernels))

    @property
    def whole_rows(self) -> bool:
        return any(part.whole_rows for part in self._deciding)

    @property
    def repeats_rows(self) -> bool:
        return all(part.repeats_rows for part in self._deciding)

    def choose_batching(self, n_rows: int) -> None:
        for part in self._deciding:
            part.choose_batching(n_rows)

    def allow_blocks(self, n_rows: int, size: int) -> bool:
        return all(part.allow_blocks(n_rows, size) for part in self._deciding)

    def halve(self, batch: int) -> None:
        super().halve(batch)
        for part in self._deciding:
            part.halve(max(min(part.batch, batch), 2))

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        tiles = [part.best_tile(n_variants, donors) for part in self._deciding]
        variants = max(tile.variants for tile in tiles)
        if self.whole_rows:
            batch = WHOLE_ROWS_BATCHES * max(part.batch for part in self._parts)
            return Tile(min(max(batch // donors.n_rows, 2), variants), donors.n_rows)
        size = max(tile.variants * tile.rows for tile in tiles) // variants
        size = max(size // min(len(tiles), MOST_SHARES) // self.good_rows, 1) * self.good_rows
        return Tile(variants, min(size, self._most_called or size, *(t.rows for t in tiles)))

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        job, parts = self.job, self._parts
        made = (
            tile.variants * tile.rows * (self.row_bytes * (len(job.outputs) + 1) + len(parts) + 2)
        )
        each = 32 * (self.row_bytes // 8 + 2) + 4 * sum(part.row_bytes + 8 for part in parts)
        each += 4 * job.table.row_bytes * self._composition.passthrough
        each += self._composition.bytes_kept
        combined = min(self._variants_at_once(tile.rows), tile.variants) * tile.rows * each
        asks = "label" in job.outputs or self._composition.calls
        asked = 3 * ties.rows_in_a_call(job) * job.table.row_bytes * asks
        own = (
            sharing.shared_bytes(part, tile, donors)
            if self.whole_rows
            else part.tile_bytes(tile, donors)
            for part in parts
        )
        return made + combined + asked + sum(own)

    def _variants_at_once(self, n_rows: int) -> int:
        return max(self._at_once // n_rows, 1) if self._composition.known else 1

    def threads(self, n_predictions: int) -> int:
        # A part that takes no threads for any job must stay in the caller's own.
        allowed = min(part.threads(1 << 40) for part in self._deciding)
        shared = n_predictions * len(self._parts)
        return min(allowed, max(part.threads(shared) for part in self._parts))

    def pass_nanoseconds(self) -> float:
        return sum(part.pass_nanoseconds() for part in self._parts)

    @contextmanager
    def running(self, n_threads: int) -> Iterator[None]:
        with ExitStack() as held:
            for part in self._deciding:
                held.enter_context(part.running(n_threads))
            if n_threads > 1 and self._composition.calls:
                held.enter_context(ONE_BLAS_THREAD.held())
                held.callback(setattr, self, "_threaded", False)
                self._threaded = True
            yield

    def raise_faults(self) -> None:
        for part in self._parts:
            part.raise_faults()

    def few_values(self, feature: int) -> bool:
        bounded = all(part.few_values(feature) for part in self._using(feature))
        return bounded and not self._composition.passthrough

    def distinct(self, feature: int) -> Distinct:
        """The values that some part can tell apart."""
        if self._composition.passthrough or not (using := self._using(feature)):
            return super().distinct(feature)

        def codes() -> Array:
            put = self.device.put
            return joint_codes(put(part.distinct(feature).positions()) for part in using)

        return distinct_codes(codes)

    def _using(self, feature: int) -> list[Engine]:
        return [part for part in self._parts if feature in part.used]

    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        predictors, places = [], []
        for part in self._parts:
            own, own_sources, place = _variants_of(part, variants, sources)
            each = part.predictor(own, own_sources, exact)
            if self.whole_rows:
                each = partial(sharing.shared, part, each, len(own))
            predictors.append(each)
            places.append(None if place is None else self.device.put(place))

        def predict(rows: slice, donors: Array) -> Predictions:
            answers = [each(rows, donors) for each in predictors]
            return self._combine(_Shuffled(variants, sources, rows, donors), answers, places)

        return predict

    def _combine(
        self, tile: _Shuffled, answers: list[Predictions], places: list[Array | None]
    ) -> Predictions:
        n_variants, n_rows = len(tile.variants), tile.rows.stop - tile.rows.start
        dtypes = [values.dtype for answer in answers for values in answer.values()]
        if np.float32 in dtypes or any(part.precision == np.float32 for part in self._parts):
            self.precision = np.float32
        made: Predictions = {}
        doubts, redone = None, made
        for at in blocks(n_variants, self._variants_at_once(n_rows)):
            some = [
                {key: values[at if place is None else place[at]] for key, values in answer.items()}
                for answer, place in zip(answers, places, strict=True)
            ]
            predictions, lead, unsure = self._last_piece(some, tile, at)
            for output in self.job.outputs & predictions.keys():
                values = predictions[output]
                if output not in made:
                    shape = n_variants, *values.shape[1:]
                    made[output] = self.workspace.array(output, shape, values.dtype)
                made[output][at] = values
            if lead is not None:
                unsure = lead <= ties.ROUNDING[np.dtype(self.precision).itemsize]
                redone = {"label": made["label"]}
            if unsure is not None:
                shape = n_variants, *unsure.shape[1:]
                doubts = self.workspace.array("doubts", shape, np.bool_)
                doubts[at] = unsure
        if doubts is not None and doubts.any():
            self._make_again(redone, doubts, tile, answers, places)
        if "value" in made:
            finite = self.device.xp.isfinite(made["value"]).reshape(n_variants, -1).all(axis=1)
            for feature in tile.variants.feature[~to_host(finite)][:1].tolist():
                raise not_finite("The model predicts NaN or infinity", feature, self.job.names)
        return made

    def _last_piece(self, answers: list[Predictions], tile: _Shuffled, at: slice) -> Combined:
        combine = self._composition.combine
        if combine is None:
            return Combined(answers[0])
        with one_openmp_thread() if self._threaded else nullcontext():
            if not self._composition.passthrough:
                return combine(answers)
            n_rows, donors = tile.rows.stop - tile.rows.start, to_host(tile.donors)
            groups, variants = self.job.groups, tile.variants[at]
            donors = np.broadcast_to(donors[tile.sources[at]], (len(variants), n_rows))
            swaps = [
                Swap(slice(run.start * n_rows, run.stop * n_rows), groups[f], donors[run].ravel())
                for f, run in variants.runs()
                if f != BASELINE
            ]
            with self._table.stack(tile.rows, len(variants)).swapped(swaps) as rows:
                return combine(answers, rows)

    def _make_again(
        self,
        made: Predictions,
        doubts: Array,
        tile: _Shuffled,
        answers: list[Predictions],
        places: list[Array | None],
    ) -> None:
        """Replace the predictions in doubt, by what the parts' own code predicts for their rows.

        `doubts` is shaped (variants, parts, rows), or has one part that stands for all.
        """
        put, combine = self.device.put, self._composition.literal or self._composition.combine
        assert combine is not None
        n_variants, _, n_rows = doubts.shape
        wanted = to_host(doubts.any(axis=1))
        if not self._composition.known:  # It gets each such variant whole.
            wanted |= wanted.any(axis=1, keepdims=True)
        tied = np.flatnonzero(wanted)
        for some in blocks(len(tied), self._variants_at_once(n_rows) * n_rows):
            variant, row = np.divmod(tied[some], n_rows)
            at, within = put(variant), put(row)
            donors = tile.donors[put(tile.sources[variant]), put(row % tile.donors.shape[1])]
            cells = ties.Cells(tile.variants[variant], tile.rows.start + row, to_host(donors))
            again = []
            by_part = to_host(doubts[at, :, within]).T
            by_part = np.broadcast_to(by_part, (len(answers), len(row)))
            for own, answer, place, asks in zip(self._own, answers, places, by_part, strict=True):
                where = at if place is None else place[at], slice(None), within
                found = {key: to_host(values[where]) for key, values in answer.items()}
                if own and asks.any():
                    found = own(cells, found, asks, n_variants * n_rows)
                again.append({key: put(values.T[None]) for key, values in found.items()})
            predictions = combine(again).predictions
            for output, values in made.items():
                values[at, :, within] = predictions[output][0].T


def plain_engine(job: Job, model: Model) -> StackedEngine:
    """It calls the model itself, in this process."""
    return StackedEngine(replace(job, n_processes=1).for_model(model), model)


def _variants_of(
    part: Engine, variants: Variants, sources: HostArray
) -> tuple[Variants, HostArray, HostArray | None]:
    """Those that can change a part's predictions, their sources, and where each of all the
    variants is among them. The baseline stands for the others."""
    runs = np.isin(variants.feature, part.used)
    if (runs | (variants.feature == BASELINE)).all():
        return variants, sources, None
    own, first = variants[runs], partial(np.insert, obj=0)
    own = Variants(
        first(own.feature, values=BASELINE), first(own.draw, values=0), first(own.share, values=1)
    )
    return own, first(sources[runs], values=0), np.cumsum(runs) * runs
