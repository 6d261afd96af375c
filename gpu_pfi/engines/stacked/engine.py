"""The stacked engine: any model, called on as many shuffled rows at once as is known to be safe."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of, to_host
from gpu_pfi.backend.threads import ONE_BLAS_THREAD, blocks, one_openmp_thread
from gpu_pfi.data import Rows, Swap
from gpu_pfi.engines.base import Engine, Job, Predict, Predictions, Tile, spread, with_scores
from gpu_pfi.engines.stacked.batching import Batching, PredictRows, blockings_agree, ignores_index
from gpu_pfi.engines.stacked.calling import CALLS_IN_A_SHARE, Call, Caller
from gpu_pfi.engines.stacked.few_values import Changes, codes_if_few, find_changes
from gpu_pfi.errors import NoClass, NotFinite, is_out_of_memory
from gpu_pfi.models import Model, Output
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants

STACK_ROWS = {"host": 1 << 14, "gpu": 1 << 20}
STACK_BYTES = {"host": 1 << 24, "gpu": 1 << 29}
"""Larger stacks leave the CPU's cache, and fill a GPU no better."""

WORTH_THREADS = 2048
"""In predictions. Starting threads takes as long as a quick model does for these."""

MOST_PREDICTIONS = 1 << 22
"""In a tile that is made larger only so that checking its stack costs less."""

MOST_SHUFFLED_IN_A_TRIAL = 256
"""Features. Each costs the trial a swap in every block."""


class _LastBaseline(threading.local):
    rows: slice | None = None
    predictions: Predictions


class StackedEngine(Engine):
    name = "stacked"
    baseline_alone = True
    most_pairs = 25_000_000

    def __init__(self, job: Job, model: Model) -> None:
        super().__init__(job)
        table, groups = job.table, job.groups
        self._model, self._table, self._groups = model, table, groups
        self._on_host = table.gpu_index is None
        self.used = np.flatnonzero([len(group) for group in groups])
        self._is_network = not model.rowwise and model.is_network_of(table.view(slice(0, 1)))
        self._shares_threads = model.thread_safe and self._on_host
        # Threads serve a known model, and a network has its own.
        in_processes = self._on_host and not (model.thread_safe or self._is_network)
        n_processes = job.n_processes if in_processes else 1
        self._threaded = threading.Event()
        predict = partial(
            _predict, model, job.outputs, self._threaded if model.thread_safe else None
        )
        self._caller = Caller(predict, table, n_processes, model.rowwise)
        self._last_baseline = _LastBaseline()

        side = "host" if self._on_host else "gpu"
        self.batch = min(STACK_ROWS[side], max(STACK_BYTES[side] // max(table.row_bytes, 1), 256))
        if job.batch_size:  # Those who pass a large one have a model whose calls are dear.
            self.batch = min(job.batch_size, (self.batch if model.rowwise else 4 * self.batch))
        self.good_rows = min(self.batch, 1024)
        self.batching = Batching.ANY if model.rowwise else Batching.WHOLE
        self._not_finite: list[tuple[Variants, Array]] = []
        self._noting = threading.Lock()
        self._codes = lru_cache(2 * job.n_jobs)(partial(codes_if_few, job))

    @property
    def whole_rows(self) -> bool:
        return self.batching < Batching.BLOCKS

    @property
    def repeats_rows(self) -> bool:
        return self.batching == Batching.ANY

    def kernel(self, exact: bool) -> str:
        return self.batching.name.lower()

    def choose_batching(self, n_rows: int) -> None:
        table = self._table
        if self._model.rowwise:
            return
        if self.job.batch_size:
            reads_index = table.indexed and not self._is_network
            reads_index = reads_index and not self._passes(ignores_index, n_rows, self.batch)
            self.batching = Batching.BLOCKS if reads_index else Batching.ANY
        elif self._is_network and self._passes(blockings_agree, n_rows, self.batch):
            self.batching = Batching.ANY

    def allow_blocks(self, n_rows: int, size: int) -> bool:
        if self.whole_rows and self._passes(blockings_agree, n_rows, min(size, self.batch)):
            self.batching = Batching.BLOCKS
        return not self.whole_rows

    def _passes(
        self, trial: Callable[[PredictRows, int, int], bool], n_rows: int, size: int
    ) -> bool:
        job, model = self.job, self._model
        size = min(
            size, n_rows, max(job.budget.fitting(2 * self._table.row_bytes + 128 * job.width), 32)
        )
        outputs = with_scores(job.outputs, model) - {"label"} or job.outputs
        caller = Caller(partial(model.predict, outputs=outputs), self._table)

        n_all, random = self._table.n_rows, np.random.default_rng(0)
        shuffled = [(group, random.integers(1, max(n_all, 2))) for group in self._disjoint_groups()]

        def predict(moves: list[tuple[HostArray, Any]], rows: Rows) -> Predictions:
            own = np.arange(*rows.indices(n_all)) if isinstance(rows, slice) else rows
            swaps = [Swap(slice(0, len(own)), group, (own + by) % n_all) for group, by in moves]
            return caller.alone(Call(rows, swaps))  # type: ignore[no-any-return]

        while True:
            try:
                with model.predicting():
                    # Some code looks at other rows only for combinations that a shuffle makes.
                    return all(trial(partial(predict, m), n_rows, size) for m in ([], shuffled))
            except Exception as error:
                # Some models take only X's own rows. Any other error comes again in the run.
                if not is_out_of_memory(error) or size < 4:
                    return False
            size //= 2
            self.halve(2 * size)

    def _disjoint_groups(self) -> Iterator[HostArray]:
        taken = np.zeros(len(self._table.names), bool)
        for feature in self.used[spread(len(self.used), MOST_SHUFFLED_IN_A_TRIAL)].tolist():
            if not taken[self._groups[feature]].any():
                taken[self._groups[feature]] = True
                yield self._groups[feature]

    def halve(self, batch: int) -> None:
        super().halve(batch)
        self._caller.forget_stacks()

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        n_blocks = 1 if self.whole_rows else math.ceil(donors.n_rows / self.batch)
        rows = math.ceil(donors.n_rows / n_blocks)
        # A new stack costs as much as a cheap model's call, and inspecting it several times that.
        calls = 4
        if not self._model.rowwise:
            calls = min(CALLS_IN_A_SHARE, max(MOST_PREDICTIONS // (rows * self._copies(rows)), 4))
        wanted = max(calls * self._copies(rows), min(donors.n_repeats, 64), 8 * donors.exact)
        wanted *= self._caller.n_processes
        threads = self.threads(n_variants * donors.n_rows)
        shared = math.ceil(n_variants * n_blocks / (4 * threads)) if threads else n_variants
        return Tile(min(wanted, max(shared, donors.n_repeats), n_variants), rows)

    def _copies(self, n_rows: int) -> int:
        return max(1, self.batch // n_rows) if self.repeats_rows else 1

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        stacked = min(self._copies(tile.rows), tile.variants) * tile.rows
        made = tile.variants * tile.rows * 8 * (2 * self.job.width * len(self.job.outputs) + 5)
        # The stack, a second for comparing or for changed rows, and the model's own copy.
        copies = 3 * stacked * self._table.row_bytes * self._caller.n_processes
        return copies + made + 3 * donors.n_rows * self._on_host

    def threads(self, n_predictions: int) -> int:
        # Even one thread lets Ctrl-C through a long call.
        return self.job.n_jobs if self._shares_threads and n_predictions > WORTH_THREADS else 0

    @contextmanager
    def running(self, n_threads: int) -> Iterator[None]:
        with ExitStack() as held:
            held.enter_context(self._model.predicting())
            if n_threads > 1:
                held.enter_context(ONE_BLAS_THREAD.held())
                self._threaded.set()
                held.callback(self._threaded.clear)
            yield

    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        # On a GPU, counting the rows that change would make the host wait.
        on_host = self._on_host and (self.job.original or self.job).table.gpu_index is None
        return partial(
            self._predict, variants, sources, self.repeats_rows and on_host and not exact
        )

    def _predict(
        self, variants: Variants, sources: HostArray, skips_rows: bool, rows: slice, donors: Array
    ) -> Predictions:
        made: Predictions = {}
        stacked: list[int] = []
        donors = to_host(donors) if self._on_host else donors
        keep = partial(self._keep, made, len(variants))
        for feature, at in variants.runs():
            if feature == BASELINE:
                keep(at, self._baseline(rows))
            elif skips_rows and (codes := self._codes(feature)) is not None:
                changes = find_changes(codes, rows, donors[sources[at]])
                keep(at, self._predict_changes(feature, changes, rows))
            else:
                stacked += range(at.start, at.stop)
        n_rows = rows.stop - rows.start
        stacks = self._divide(np.array(stacked, np.intp), n_rows)

        def call_for(stack: HostArray) -> Call:
            swaps = [
                Swap(
                    slice(copies.start * n_rows, copies.stop * n_rows),
                    self._groups[feature],
                    _end_to_end(donors, sources[stack[copies]].tolist(), n_rows),
                )
                for feature, copies in variants[stack].runs()
            ]
            return Call(rows, swaps, len(stack))

        def keep_call(number: int, answer: Predictions | NoClass) -> None:
            stack = stacks[number]
            if isinstance(answer, NoClass):
                raise self._no_class(variants.feature[stack[answer.row // n_rows]])
            by_copy = _by_copy(answer, len(stack))
            # Features with few values leave gaps among the variants.
            edges = [0, *(np.flatnonzero(np.diff(stack) > 1) + 1).tolist(), len(stack)]
            for start, stop in pairwise(edges):
                at = slice(stack[start], stack[stop - 1] + 1)
                keep(at, {output: values[start:stop] for output, values in by_copy.items()})

        self._caller.run([call_for(stack) for stack in stacks], keep_call)
        self._note_not_finite(variants, made)
        return made

    def _keep(self, made: Predictions, n_variants: int, at: slice, some: Predictions) -> None:
        for output, values in some.items():
            if output not in made:
                shape = n_variants, *values.shape[1:]
                made[output] = self.workspace.array(output, shape, values.dtype)
            made[output][at] = to_device_of(values, made[output])

    def _divide(self, variants: HostArray, n_rows: int) -> list[HostArray]:
        """The variants of each call."""
        most = min(self._copies(n_rows), math.ceil(len(variants) / self._caller.n_processes))
        return [variants[part] for part in blocks(len(variants), max(most, 1))]

    def _baseline(self, rows: slice) -> Predictions:
        last = self._last_baseline
        if last.rows != rows:
            last.predictions, last.rows = self._alone(Call(rows), BASELINE), rows
        return last.predictions

    def _predict_changes(self, feature: int, changes: Changes, rows: slice) -> Predictions:
        parts, n_rows = [self._baseline(rows)], rows.stop - rows.start
        size = min(self._copies(n_rows), len(changes.places)) * n_rows
        for part in blocks(len(changes.rows), size):
            at = slice(0, part.stop - part.start)
            swap = Swap(at, self._groups[feature], changes.donors[part])
            parts.append(self._alone(Call(changes.rows[part], [swap]), feature))
        joined = {k: np.concatenate([to_host(p[k][0]) for p in parts], axis=1) for k in parts[0]}
        return {k: all_.take(changes.places, axis=1).swapaxes(0, 1) for k, all_ in joined.items()}

    def _alone(self, call: Call, feature: int) -> Predictions:
        answer = self._caller.alone(call)
        if isinstance(answer, NoClass):
            raise self._no_class(feature)
        return _by_copy(answer, 1)

    def _no_class(self, feature: int) -> NotFinite:
        return not_finite("The model predicts NaN", feature, self.job.names)

    def _note_not_finite(self, variants: Variants, made: Predictions) -> None:
        for values in made.values():
            if values.dtype.kind == "f":
                finite = self.device.xp.isfinite(values).reshape(len(values), -1).all(axis=1)
                with self._noting:
                    self._not_finite.append((variants, finite))
        if self.device.xp is np or len(self._not_finite) > 1024:  # a GPU is not waited for often
            self.raise_faults()

    def raise_faults(self) -> None:
        with self._noting:
            noted, self._not_finite = self._not_finite, []
        for variants, finite in noted:
            for feature in variants.feature[~to_host(finite)][:1].tolist():
                raise not_finite("The model predicts NaN or infinity", feature, self.job.names)


def not_finite(fault: str, feature: int, names: Sequence[Any]) -> NotFinite:
    where = "X as it is" if feature == BASELINE else f"X with feature {names[feature]!r} shuffled"
    return NotFinite(
        f"{fault} for {where}. Mend the model's input or output, or shuffle columns that must stay "
        "consistent as one group."
    )


def _predict(
    model: Model, outputs: frozenset[Output], threaded: threading.Event | None, X: Any
) -> Predictions | NoClass:
    """A `NoClass` is returned, as only the caller knows which feature a row belongs to."""
    with ExitStack() as held:
        held.enter_context(model.predicting())
        if threaded and threaded.is_set():
            held.enter_context(one_openmp_thread())
        try:
            return model.predict(X, outputs)
        except NoClass as error:
            return error


def _by_copy(predictions: Predictions, copies: int) -> Predictions:
    """From (copies x rows, outputs) to (copies, outputs, rows)."""
    return {
        output: values.reshape(copies, -1, values.shape[1]).transpose(0, 2, 1)
        for output, values in predictions.items()
    }


def _end_to_end(donors: Array, sources: list[int], n_rows: int) -> Array:
    """The donors of several variants as one vector; where they are neighbours, with no copy."""
    first, xp = sources[0], namespace(donors)
    if sources == list(range(first, first + len(sources))):
        chosen = donors[first : first + len(sources)]
    else:
        chosen = xp.stack([donors[source] for source in sources])
    return xp.broadcast_to(chosen, (len(sources), n_rows)).reshape(-1)
