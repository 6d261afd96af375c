"""The stacked engine: any model, called on as many shuffled rows at once as is known to be safe."""

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of, to_host
from gpu_pfi.backend.threads import ONE_BLAS_THREAD, blocks, one_openmp_thread
from gpu_pfi.data import Rows, Swap
from gpu_pfi.engines.base import Engine, Job, Predict, Predictions, Tile, spread, with_scores
from gpu_pfi.engines.row_inputs import predicting
from gpu_pfi.engines.stacked.batching import (
    ACTIVATION_BYTES,
    Batching,
    PredictRows,
    blockings_agree,
    fixed_rows,
    ignores_index,
    keep_freed_memory,
    rows_that_fill,
    stack_rows,
)
from gpu_pfi.engines.stacked.calling import CALLS_IN_A_SHARE, Call, Caller
from gpu_pfi.engines.stacked.few_values import Changes, codes_if_few, find_changes
from gpu_pfi.errors import NoClass, NotFinite, is_out_of_memory
from gpu_pfi.models import Model, Output
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants

WORTH_THREADS = 2048
"""In predictions. Starting threads takes as long as a quick model does for these."""

MOST_PREDICTIONS = 1 << 22
"""In a tile that is made larger only so that checking its stack costs less."""

CACHED_PREDICTIONS = 1 << 18
"""A tile of cheap calls grows to this many, which spreads the cost of its donors and its sums."""

MEASURED_ROWS = 16
"""A network's activations are measured on these."""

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
        call_model, inputs = predicting(job, model)
        predict = partial(_predict, call_model, job.outputs)
        if model.thread_safe:
            predict = partial(_in_threads, self._threaded, predict)
        elif n_processes > 1:  # In this process, `running` holds the model.
            predict = partial(_in_process, model, predict)
        self._caller = Caller(predict, table, n_processes, model.rowwise, inputs)
        self._input_bytes = 0 if inputs is None else inputs[0].nbytes + 16
        self._last_baseline = _LastBaseline()

        self.batch = min(stack_rows(table), job.batch_size or sys.maxsize)
        self._width = max(job.width, math.prod(model.output_shape or ()))
        self.row_bytes = 8 * self._width
        size = None if model.rowwise else fixed_rows((job.original or job).data)
        self._fixed = size is not None
        """Whether every call has exactly `batch` rows."""
        if size is not None:
            self.batch, self.baseline_alone = size, False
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
        elif self._is_network:
            self._suit_activations(n_rows)
            if self._gains_by_batches(n_rows) and self._passes(blockings_agree, n_rows, self.batch):
                self.batching = Batching.ANY

    def _gains_by_batches(self, n_rows: int) -> bool:
        """Rows that make a good batch as they are need no trial, which takes four passes."""
        if self.job.data.options.exact or not self.batch / 2 <= n_rows <= 1.5 * self.batch:
            return True
        return self._on_host and any(self._codes(each) is not None for each in self.used.tolist())

    def _suit_activations(self, n_rows: int) -> None:
        try:
            with self._table.stack(slice(0, min(n_rows, MEASURED_ROWS))).swapped([]) as X:
                row_bytes = self._model.activation_bytes(X)
        except Exception:  # Some models take only all rows. Any other error comes again in the run.
            return
        if row_bytes:
            on_host = self._model.gpu_index is None
            n_cores = sys.modules["torch"].get_num_threads() if on_host else 1
            room = ACTIVATION_BYTES["host" if on_host else "gpu"] * n_cores
            self.batch = min(self.batch, max(room // row_bytes, 2))
            self.good_rows = min(self.batch, self.good_rows)
            if on_host:
                keep_freed_memory()

    def allow_blocks(self, n_rows: int, size: int) -> bool:
        if self.whole_rows and self._passes(blockings_agree, n_rows, min(size, self.batch)):
            self.batching = Batching.BLOCKS
        return not self.whole_rows

    def _passes(
        self, trial: Callable[[PredictRows, int, int], bool], n_rows: int, size: int
    ) -> bool:
        job, model = self.job, self._model
        size = min(
            size, n_rows, max(job.budget.fitting(2 * self._table.row_bytes + 128 * self._width), 32)
        )
        outputs = with_scores(job.outputs, model) - {"label"} or job.outputs
        table, n_all, random = self._table, self._table.n_rows, np.random.default_rng(0)
        if (
            self._fixed and n_all < self.batch
        ):  # These rows keep their labels, as a stack would not.
            table = table.take(np.resize(np.arange(n_all), self.batch))
        caller = Caller(partial(model.predict, outputs=outputs), table)
        shuffled = [(group, random.integers(1, max(n_all, 2))) for group in self._disjoint_groups()]

        def predict(moves: list[tuple[HostArray, Any]], rows: Rows) -> Predictions:
            own = np.arange(*rows.indices(n_all)) if isinstance(rows, slice) else rows
            swaps = [Swap(slice(0, len(own)), group, (own + by) % n_all) for group, by in moves]
            call, first = self._filled(Call(rows, swaps), isinstance(rows, slice), table.n_rows)
            return {k: v[first : first + len(own)] for k, v in caller.alone(call).items()}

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

    def _filled(self, call: Call, keeps_index: bool, n_all: int) -> tuple[Call, int]:
        """The call with the fixed number of rows, if there is one, and where its own rows begin."""
        if not self._fixed:
            return call, 0
        if not keeps_index:
            return Call(call.rows, call.swaps, size=self.batch), 0
        # Only a stretch of rows keeps its labels, so their neighbours fill the call.
        start = max(min(call.rows.start, n_all - self.batch), 0)
        first = call.rows.start - start
        swaps = [s._replace(at=slice(s.at.start + first, s.at.stop + first)) for s in call.swaps]
        return Call(slice(start, min(start + self.batch, n_all)), swaps), first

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
        if self._fixed and self.repeats_rows:
            rows = rows_that_fill(self.batch, donors.n_rows)
            n_blocks = math.ceil(donors.n_rows / rows)
        # A new stack costs as much as a cheap model's call, and inspecting it several times that.
        calls = 4
        if not self._model.rowwise:
            size = rows * self._copies(rows) * self._width
            calls = min(CALLS_IN_A_SHARE, max(MOST_PREDICTIONS // size, 4))
            calls = max(calls, min(CACHED_PREDICTIONS // size, 16 * CALLS_IN_A_SHARE))
        wanted = max(calls * self._copies(rows), min(donors.n_repeats, 64), 8 * donors.exact)
        wanted *= self._caller.n_processes
        threads = self.threads(n_variants * donors.n_rows)
        shared = math.ceil(n_variants * n_blocks / (4 * threads)) if threads else n_variants
        return Tile(min(wanted, max(shared, donors.n_repeats), n_variants), rows)

    def _copies(self, n_rows: int) -> int:
        return max(1, self.batch // n_rows) if self.repeats_rows else 1

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        stacked = min(self._copies(tile.rows), tile.variants) * tile.rows
        stacked = self.batch if self._fixed else stacked
        made = tile.variants * tile.rows * 8 * (2 * self._width * len(self.job.outputs) + 5)
        # The stack, a second for comparing or for changed rows, and the model's own copy.
        copies = stacked * (3 * self._table.row_bytes + self._input_bytes)
        copies *= self._caller.n_processes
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
        keep, n_rows = partial(self._keep, made, len(variants)), rows.stop - rows.start
        for feature, at in variants.runs():
            if feature == BASELINE and not self._fixed:
                keep(at, self._baseline(rows))
            elif (
                skips_rows
                and feature != BASELINE
                # Calls are filled up, and the changed rows and their baseline take one each.
                and not (self._fixed and (at.stop - at.start) * n_rows <= 2 * self.batch)
                and (codes := self._codes(feature)) is not None
            ):
                changes = find_changes(codes, rows, donors[sources[at]])
                keep(at, self._predict_changes(feature, changes, rows))
            else:
                stacked += range(at.start, at.stop)
        self._predict_stacked(made, variants, stacked, sources, rows, donors)
        self._note_not_finite(variants, made)
        return made

    def _predict_stacked(
        self,
        made: Predictions,
        variants: Variants,
        stacked: list[int],
        sources: HostArray,
        rows: slice,
        donors: Array,
    ) -> None:
        """A cheap model's call takes microseconds, so this does as little as it can for each."""
        n_rows, groups = rows.stop - rows.start, self._groups
        features, source_of = variants.feature.tolist(), sources.tolist()
        if donors.shape[1] != n_rows:
            donors = namespace(donors).broadcast_to(donors, (len(donors), n_rows))

        def call_for(stack: list[int]) -> tuple[Call, int]:
            swaps, start = [], 0
            for feature, run in groupby(stack, features.__getitem__):
                given = _end_to_end(donors, [source_of[variant] for variant in run])
                if feature != BASELINE:
                    swaps.append(Swap(slice(start, start + len(given)), groups[feature], given))
                start += len(given)
            call = Call(rows, swaps, len(stack))
            return self._filled(call, not self.repeats_rows, self._table.n_rows)

        if self._fixed or self._copies(n_rows) > 1:
            stacks = self._divide(stacked, n_rows)
            filled = list(map(call_for, stacks))
            calls, firsts = [call for call, _ in filled], [first for _, first in filled]
        else:
            stacks, firsts, every = [[v] for v in stacked], [0] * len(stacked), slice(0, n_rows)
            given = list(donors)
            calls = [
                Call(rows, [Swap(every, groups[features[v]], given[source_of[v]])]) for v in stacked
            ]

        def keep_call(number: int, answer: Predictions | NoClass) -> None:
            stack, first = stacks[number], firsts[number]
            if isinstance(answer, NoClass):
                copy = (answer.row - first) // n_rows
                raise self._no_class(features[stack[copy]] if 0 <= copy < len(stack) else BASELINE)
            if made and len(stack) == 1:
                for output, values in answer.items():
                    kept, own = made[output], values[first : first + n_rows].T
                    on_host = type(own) is type(kept) is np.ndarray
                    kept[stack[0]] = own if on_host else to_device_of(own, kept)
                return
            # Features with few values leave gaps among the variants.
            has_gaps = stack[-1] - stack[0] >= len(stack)
            at = np.array(stack) if has_gaps else slice(stack[0], stack[-1] + 1)
            self._keep(made, len(variants), at, _by_copy(answer, first, len(stack), n_rows))

        self._caller.run(calls, keep_call)

    def _keep(self, made: Predictions, n_variants: int, at: Rows, some: Predictions) -> None:
        for output, values in some.items():
            if output not in made:
                shape = n_variants, *values.shape[1:]
                made[output] = self.workspace.array(output, shape, values.dtype)
            made[output][at] = to_device_of(values, made[output])

    def _divide(self, variants: list[int], n_rows: int) -> list[list[int]]:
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
        for part in blocks(len(changes.rows), self.batch if self._fixed else size):
            at = slice(0, part.stop - part.start)
            swap = Swap(at, self._groups[feature], changes.donors[part])
            parts.append(self._alone(Call(changes.rows[part], [swap]), feature))
        joined = {k: np.concatenate([to_host(p[k][0]) for p in parts], axis=1) for k in parts[0]}
        return {k: all_.take(changes.places, axis=1).swapaxes(0, 1) for k, all_ in joined.items()}

    def _alone(self, call: Call, feature: int) -> Predictions:
        rows = call.rows
        answer = self._caller.alone(self._filled(call, False, self._table.n_rows)[0])
        if isinstance(answer, NoClass):
            raise self._no_class(feature)
        return _by_copy(
            answer, 0, 1, rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        )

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
    call_model: Callable[..., Predictions], outputs: frozenset[Output], X: Any, *inputs: HostArray
) -> Predictions | NoClass:
    """A `NoClass` is returned, as only the caller knows which feature a row belongs to."""
    try:
        return call_model(X, outputs, *inputs)
    except NoClass as error:
        return error


def _in_threads(threaded: threading.Event, predict: Callable[..., Any], *given: Any) -> Any:
    with one_openmp_thread() if threaded.is_set() else nullcontext():
        return predict(*given)


def _in_process(model: Model, predict: Callable[..., Any], *given: Any) -> Any:
    with model.predicting():
        return predict(*given)


def _by_copy(predictions: Predictions, first: int, copies: int, n_rows: int) -> Predictions:
    """From (a call's rows, outputs) to (copies, outputs, rows), without the rows that fill it."""
    own = slice(first, first + copies * n_rows)
    return {
        output: values[own].reshape(copies, n_rows, -1).transpose(0, 2, 1)
        for output, values in predictions.items()
    }


def _end_to_end(donors: Array, sources: list[int]) -> Array:
    """The donors of several variants as one vector; where they are neighbours, with no copy."""
    first = sources[0]
    if len(sources) == 1:
        return donors[first]
    if sources == list(range(first, first + len(sources))):
        return donors[first : first + len(sources)].reshape(-1)
    return namespace(donors).concatenate([donors[source] for source in sources])
