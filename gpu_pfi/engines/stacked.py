"""The stacked engine: any model, called on several shuffled copies of the rows at once."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any

import numpy as np

from gpu_pfi.arrays import Array, HostArray, beside, namespace, to_host
from gpu_pfi.data import Stack, Swap, Table
from gpu_pfi.donors import BASELINE, Donors, Variants
from gpu_pfi.engines.base import Engine, Job, Predict, Predictions, Tile
from gpu_pfi.engines.calling import Caller
from gpu_pfi.engines.few_values import Changes, codes_if_few, find_changes
from gpu_pfi.errors import NoClass
from gpu_pfi.models import Model
from gpu_pfi.workers import blocks

STACK_ROWS = {"host": 1 << 14, "gpu": 1 << 20}
STACK_BYTES = {"host": 1 << 24, "gpu": 1 << 29}


class _Kept(threading.local):
    """A thread's last stack and baseline, each with the rows that it is for."""

    stack: tuple[Any, Stack] | None = None
    baseline: tuple[slice, Predictions] | None = None


class StackedEngine(Engine):
    """`table` and `groups` are what the model is given: the job's own, or a pipeline's after its
    column-wise steps."""

    name = "stacked"
    baseline_alone = True
    most_pairs = 25_000_000

    def __init__(self, job: Job, model: Model, table: Table, groups: Sequence[HostArray]) -> None:
        super().__init__(job)
        self._table, self._groups, self._kept = table, groups, _Kept()
        self._on_host = table.gpu_index is None
        self.used = np.flatnonzero([len(group) for group in groups])
        self.held = 0 if table is job.table else table.n_rows * table.row_bytes
        self._caller = Caller(model, table, job)
        self.whole_rows = not self._caller.independent
        self._writes_to_input = self.whole_rows
        self._unchecked = not model.rowwise
        self._tried: set[int] = set()

        side = "host" if self._on_host else "gpu"
        by_size = max(STACK_BYTES[side] // max(table.row_bytes, 1), 256)
        self.batch = min(STACK_ROWS[side], by_size, self._caller.rows_in_a_second)
        self.good_rows = min(self.batch, 1024)
        self._not_finite: list[tuple[Variants, Array]] = []
        self._noting = threading.Lock()
        self._codes = lru_cache(2 * job.n_jobs)(partial(codes_if_few, job))
        # On a GPU, counting the rows that change would make the host wait.
        self._skips_rows = not self.whole_rows and self._on_host and job.table.gpu_index is None

    def try_all_rows(self) -> None:
        if self._unchecked and not self.whole_rows:
            self._caller.try_all_rows(self.batch)
            self.whole_rows = self._writes_to_input = not self._caller.independent
            self._skips_rows &= not self.whole_rows

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        n_blocks = 1 if self.whole_rows else math.ceil(donors.n_rows / self.batch)
        rows = math.ceil(donors.n_rows / n_blocks)
        # A new stack costs as much as a cheap model's call, so a tile makes several calls.
        most = 16 if self._unchecked and self._on_host else 4  # its check takes a second stack
        calls = 1 if self._caller.rows_in_a_second < 8 * self.batch else most
        wanted = max(calls * self._copies(rows), min(donors.n_repeats, 64), 8 * donors.exact)
        threads = self.threads(n_variants * donors.n_rows)
        shared = math.ceil(n_variants * n_blocks / (4 * threads)) if threads else n_variants
        return Tile(min(wanted, max(shared, donors.n_repeats), n_variants), rows)

    def _copies(self, n_rows: int) -> int:
        return 1 if self.whole_rows else max(1, self.batch // n_rows)

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        stacked = min(self._copies(tile.rows), tile.variants) * tile.rows
        made = tile.variants * tile.rows * 8 * (2 * self.job.width * len(self.job.outputs) + 5)
        # The stack, a second for comparing or for changed rows, and the model's own copy.
        return 3 * stacked * self._table.row_bytes + made + 3 * donors.n_rows * self._on_host

    def threads(self, n_predictions: int) -> int:
        return self._caller.threads(n_predictions)

    def running(self) -> AbstractContextManager[object]:
        return self._caller.running()

    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        return partial(self._predict, variants, sources, self._skips_rows and not exact)

    def _predict(
        self, variants: Variants, sources: HostArray, skips_rows: bool, rows: slice, donors: Array
    ) -> Predictions:
        n_rows = rows.stop - rows.start
        made: Predictions = {}
        plain: list[int] = []
        donors = to_host(donors) if self._on_host else donors
        keep = partial(self._keep, made, len(variants))
        for feature, at in variants.runs():
            with self._blaming([feature], n_rows):
                if feature == BASELINE:
                    keep(at, self._baseline(rows))
                elif skips_rows and (codes := self._codes(feature)) is not None:
                    changes = find_changes(codes, rows, donors[sources[at]])
                    keep(at, self._predict_changes(feature, changes, rows))
                else:
                    plain += range(at.start, at.stop)
        chunks, reused = self._chunks(plain, n_rows), not self._writes_to_input
        for chunk, following in zip_longest(chunks, chunks[1:], fillvalue=plain[:0]):
            swaps = [
                Swap(
                    slice(at.start * n_rows, at.stop * n_rows),
                    self._groups[feature],
                    _end_to_end(donors, sources[chunk[at]].tolist(), n_rows),
                )
                for feature, at in variants[np.array(chunk)].runs()
            ]
            with self._blaming(variants.feature[chunk], n_rows):
                is_last = len(following) != len(chunk)
                predictions = self._predict_stack(rows, len(chunk), swaps, is_last)
            if chunk[-1] - chunk[0] < len(chunk):
                keep(slice(chunk[0], chunk[-1] + 1), predictions)
                continue
            for copy, v in enumerate(chunk):
                keep(slice(v, v + 1), {k: p[copy : copy + 1] for k, p in predictions.items()})
        if reused and self._writes_to_input:  # some calls may have read what others wrote
            return self._predict(variants, sources, skips_rows, rows, donors)
        self._note_not_finite(variants, made)
        return made

    def _keep(self, made: Predictions, n_variants: int, at: slice, some: Predictions) -> None:
        for output, values in some.items():
            if output not in made:
                shape = n_variants, *values.shape[1:]
                made[output] = self.workspace.array(output, shape, values.dtype)
            made[output][at] = beside(values, made[output])

    def _chunks(self, variants: list[int], n_rows: int) -> list[list[int]]:
        """Calls of equal size where possible, so that one stack serves them all."""
        most = self._copies(n_rows)
        fitting = (size for size in range(most, most // 2, -1) if len(variants) % size == 0)
        return [variants[part] for part in blocks(len(variants), next(fitting, most))]

    def _predict_stack(
        self, rows: slice, copies: int, swaps: list[Swap], is_last: bool
    ) -> Predictions:
        """What a model writes to a stack stays there, so a tile's last call on it shows it. A GPU
        is waited for only at the first call on some rows."""
        kept, key = self._kept, (rows.start, rows.stop, copies)
        check = (is_last and self._on_host) or rows.start not in self._tried
        if self._writes_to_input or kept.stack is None or kept.stack[0] != key:
            kept.stack = None
            kept.stack = key, self._table.stack(rows, copies)
        try:
            with kept.stack[1].swapped(swaps) as X:
                predictions = self._caller.predict(X, copies)
                if check and self._unchecked and not self._writes_to_input:
                    with self._table.stack(rows, copies).swapped(swaps) as untouched:
                        if not self._table.same(X, untouched):
                            self._writes_to_input = True
                    self._tried.add(rows.start)
        except BaseException:
            kept.stack = None
            raise
        return predictions

    def _baseline(self, rows: slice) -> Predictions:
        if self._kept.baseline is None or self._kept.baseline[0] != rows:
            with self._table.stack(rows).swapped([]) as X:
                self._kept.baseline = rows, _copied(self._caller.predict(X, 1))
        return self._kept.baseline[1]

    def _predict_changes(self, feature: int, changes: Changes, rows: slice) -> Predictions:
        parts, n_rows = [self._baseline(rows)], rows.stop - rows.start
        size = min(self._copies(n_rows), len(changes.places)) * n_rows
        for part in blocks(len(changes.rows), size):
            swap = Swap(
                slice(0, part.stop - part.start), self._groups[feature], changes.donors[part]
            )
            with self._table.stack(changes.rows[part]).swapped([swap]) as X:
                parts.append(_copied(self._caller.predict(X, 1)))
        joined = {k: np.concatenate([to_host(p[k][0]) for p in parts], axis=1) for k in parts[0]}
        return {k: all_.take(changes.places, axis=1).swapaxes(0, 1) for k, all_ in joined.items()}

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

    @contextmanager
    def _blaming(self, features: Sequence[int] | HostArray, n_rows: int) -> Iterator[None]:
        """Around a call with `n_rows` for each of these features, or with any rows of one."""
        try:
            yield
        except NoClass as error:
            feature = int(features[min(error.row // n_rows, len(features) - 1)])
            raise not_finite("The model predicts NaN", feature, self.job.names) from None


def not_finite(fault: str, feature: int, names: Sequence[Any]) -> ValueError:
    where = "X as it is" if feature == BASELINE else f"X with feature {names[feature]!r} shuffled"
    return ValueError(
        f"{fault} for {where}. Mend the model's input or output, or shuffle columns that must stay "
        "consistent as one group."
    )


def _copied(predictions: Predictions) -> Predictions:
    """For keeping: a model may hand back the same buffer on its next call."""
    return {output: values.copy() for output, values in predictions.items()}


def _end_to_end(donors: Array, sources: list[int], n_rows: int) -> Array:
    """The donors of several variants as one vector; where they are neighbours, with no copy."""
    first, xp = sources[0], namespace(donors)
    if sources == list(range(first, first + len(sources))):
        chosen = donors[first : first + len(sources)]
    else:
        chosen = xp.stack([donors[source] for source in sources])
    return xp.broadcast_to(chosen, (len(sources), n_rows)).reshape(-1)
