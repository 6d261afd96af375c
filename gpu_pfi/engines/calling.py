"""How an opaque model may be called: on which batches, and from how many threads or processes."""

import atexit
import math
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpu_pfi.arrays import Array, HostArray, beside, namespace, to_host
from gpu_pfi.data import Rows, Table
from gpu_pfi.engines.base import Job, Predictions, agree, spread
from gpu_pfi.errors import is_out_of_memory
from gpu_pfi.models import Model, Output
from gpu_pfi.workers import ONE_BLAS_THREAD, blocks, one_openmp_thread

WORTH_A_SECOND_TRIAL = 1e-5
WORTH_THREADS = 0.02
WORTH_PROCESSES = 0.1
STARTING_PROCESSES = 1.0
"""In seconds. Processes start once calls that could have used them have taken as long as that."""

PIPE_SECONDS_PER_BYTE = 4e-9
LARGEST_SENT_MODEL = 1 << 25


class Caller:
    """Tries a model on a few rows, then calls it in the fastest way that is still right."""

    _seconds_without_processes = 0.0

    def __init__(self, model: Model, table: Table, job: Job) -> None:
        self._model, self._table, self._n_jobs = model, table, job.n_jobs
        self._outputs = outputs = job.outputs
        self._fitting = max(job.memory // (4 * table.row_bytes + 128 * job.width), 32)
        self._call: Callable[[Any], Predictions] = partial(model.predict, outputs=outputs)
        self._seconds_per_row, self._cores, self._threads = 0.0, 1.0, -1
        self._rows = spread(table.n_rows, min(128 if model.rowwise else 1024, self._fitting))
        self.independent = True
        """Whether a row's prediction is the same whatever other rows come with it."""
        if model.rowwise and table.gpu_index is not None:
            return
        with model.predicting():
            self.independent = self._try_out()

    def _try_out(self) -> bool:
        try:
            self._expected = self._timed(self._rows)
            if self._model.rowwise and self._seconds_per_row > WORTH_A_SECOND_TRIAL:
                self._timed(self._rows[:1])
            return self._model.rowwise or self._is_independent()
        except Exception as error:
            if not is_out_of_memory(error) or len(self._rows) < 8:
                # Some models take only X's own number of rows. Any other error will come again.
                return self._model.rowwise
        self._rows = self._rows[::2]
        return self._try_out()

    @property
    def rows_in_a_second(self) -> int:
        """A power of four, so that timing noise seldom changes the batches."""
        if self._table.gpu_index is not None or not self._seconds_per_row:
            return 1 << 30
        return int(4 ** max(4, math.floor(-math.log(self._seconds_per_row, 4))))

    def predict(self, X: Any, copies: int) -> Predictions:
        """Shaped (copies, outputs, rows), on whichever side the model leaves them."""
        made = self._call(X)
        return {
            output: made[output].reshape(copies, -1, made[output].shape[1]).transpose(0, 2, 1)
            for output in self._outputs
        }

    def _sample(self, rows: HostArray, copies: int = 1) -> Predictions:
        return {output: to_host(made) for output, made in self._predict_rows(rows, copies).items()}

    def _predict_rows(self, rows: Rows, copies: int = 1) -> Predictions:
        with self._table.stack(rows, copies).swapped([]) as X:
            return {output: values.copy() for output, values in self._call(X).items()}

    def _timed(self, rows: HostArray, copies: int = 1) -> Predictions:
        wall, cpu = time.perf_counter(), time.process_time()
        predictions = self._sample(rows, copies)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        if len(rows) * 16 < len(self._rows):
            # Nearly all of such a call is what any call costs, and a stack pays that seldom.
            whole = self._seconds_per_row
            self._seconds_per_row = max(whole - wall / len(self._rows), whole / 16)
        elif not 0 < self._seconds_per_row < wall / len(rows):
            self._seconds_per_row, self._cores = wall / len(rows), cpu / wall
        return predictions

    def _is_independent(self) -> bool:
        """Other company, another order and repeated rows must all leave a prediction as it was."""
        every = np.arange(len(self._rows))
        trials = (every[::2][::-1], 1), (every[1::2], 1), (every[[0, 0, -1]], 2)
        return all(
            self._matches(self._timed(self._rows[some], copies), np.tile(some, copies))
            for some, copies in trials
            if len(some)  # a cluster's partition may be one row
        )

    def try_all_rows(self, size: int) -> None:
        """Rare rows may lean on their company, as where a gap is filled with the batch's mean.

        Labels are left out: among so many rows, rounding alone would change some.
        """
        outputs, n_rows = self._outputs - {"label"}, self._table.n_rows
        size = min(size, self._fitting)
        if not outputs or n_rows <= len(self._rows):
            return

        def keeps_to_itself(output: Output, whole: Array, *halves: Array) -> bool:
            xp, expected = namespace(whole), beside(self._expected[output], whole)
            together = xp.concatenate([expected, whole[::2], whole[1::2]])
            # The run itself will refuse predictions that are not finite.
            finite = xp.isfinite(whole).all()
            return agree(together, xp.concatenate([expected, *halves])) or not finite

        def is_independent(block: slice) -> bool:
            starts = range(block.start, min(block.start + 2, block.stop))
            parts = [block, *(slice(start, block.stop, 2) for start in starts)]
            made = [self._predict_rows(part) for part in parts]
            return all(keeps_to_itself(output, *(m[output] for m in made)) for output in outputs)

        try:
            with self._model.predicting():
                self.independent = all(map(is_independent, blocks(n_rows, size)))
        except Exception as error:
            if not is_out_of_memory(error) or size < 8:
                raise
            self.try_all_rows(size // 2)

    def _matches(self, predictions: Predictions, at: HostArray) -> bool:
        # All expected rows take part, as the tolerance comes from their range.
        return all(
            agree(np.concatenate([whole, whole[at]]), np.concatenate([whole, predictions[output]]))
            for output, whole in self._expected.items()
        )

    def threads(self, n_predictions: int) -> int:
        if self._threads < 0:
            seconds = n_predictions * self._seconds_per_row
            if self._table.gpu_index is not None:
                self._threads = 0
            elif self._model.thread_safe:  # even one thread lets Ctrl-C through a long call
                self._threads = self._n_jobs if seconds > WORTH_THREADS else 0
            else:
                self._threads = self._n_jobs if self._move_to_processes(seconds) else 0
        return self._threads

    def _move_to_processes(self, seconds: float) -> bool:
        """Threads may not share an unknown model, but processes can each have a copy."""
        slow = self._seconds_per_row > PIPE_SECONDS_PER_BYTE * self._table.row_bytes
        single = self._cores < 1.3 and self._model.gpu_index is None
        if not (self._n_jobs > 1 and slow and single and seconds > WORTH_PROCESSES):
            return False
        Caller._seconds_without_processes += seconds
        if Caller._seconds_without_processes < STARTING_PROCESSES or not self.independent:
            return False
        from joblib.externals.loky.backend.reduction import dumps

        local = self._call
        # A model may not pickle, or may lean on state that another process does not have.
        with suppress(Exception):
            pickled = bytes(dumps(self._model))
            if len(pickled) < LARGEST_SENT_MODEL:
                send = partial(_processes(self._n_jobs).submit, _predict, pickled, self._outputs)
                self._call = lambda X: send(X).result()
                if self._matches(self._sample(self._rows), np.arange(len(self._rows))):
                    return True
        self._call = local
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as held:
            held.enter_context(self._model.predicting())
            if self._threads > 1 and self._model.thread_safe:
                held.enter_context(ONE_BLAS_THREAD.held())
                shared = self._call

                def call_alone(X: Any) -> Predictions:
                    with one_openmp_thread():
                        return shared(X)

                self._call = call_alone
                held.callback(setattr, self, "_call", shared)
            yield


@lru_cache(1)
def _processes(count: int) -> Any:
    from joblib.externals.loky import ProcessPoolExecutor

    alone = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    atexit.register(_processes.cache_clear)  # later, its finaliser would find its modules gone
    return ProcessPoolExecutor(count, timeout=60, env=alone)


_load: Callable[[bytes], Model] = lru_cache(1)(pickle.loads)


def _predict(pickled: bytes, outputs: frozenset[Output], X: Any) -> Predictions:
    model = _load(pickled)
    with model.predicting():
        return model.predict(X, outputs)
