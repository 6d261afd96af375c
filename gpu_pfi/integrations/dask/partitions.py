"""The user's collections, as partitions that stay on their workers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from distributed import Future

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.data import as_vector
from gpu_pfi.data.dataset import check_enough_rows, take_out_target
from gpu_pfi.data.targets import RowData, check_length
from gpu_pfi.engines.base import spread
from gpu_pfi.integrations.dask import summaries
from gpu_pfi.integrations.dask.tasks import Tasks
from gpu_pfi.integrations.dask.transfer import Block, WithDonors, join, pack, take, unpack
from gpu_pfi.options import Options
from gpu_pfi.shuffles.choice import sampled_rows

SAMPLED_ROWS = 256


class Blocks:
    """Rows in stretches, each on the worker that holds it."""

    def __init__(
        self, tasks: Tasks, blocks: list[Future], spans: list[slice], holders: list[str | None],
        template: Future,
    ) -> None:  # fmt: skip
        self._tasks, self._blocks, self.spans, self._holders = tasks, blocks, spans, holders
        self.template, self.n_rows = template, spans[-1].stop

    def holder(self, row: int) -> str | None:
        return self._holders[int(np.searchsorted([span.stop for span in self.spans], row, "right"))]

    def send(self, wanted: WithDonors | HostArray) -> list[Future]:
        """Batches of the wanted rows: one from each worker, however many partitions it has."""
        held = defaultdict(list)
        for number, holder in enumerate(self._holders):
            held[holder].append(number)
        return [
            self._tasks.submit(
                pack,
                wanted,
                [self.spans[number] for number in numbers],
                *(self._blocks[number] for number in numbers),
                on=holder,
                rank=1,  # other workers wait for it
            )
            for holder, numbers in held.items()
        ]

    def all_from(self, row: int) -> tuple[Any, ...]:
        """Cuts that hold all rows, from this one round to the one before, and then their blocks."""
        later, *blocks = _overlap(self._lent, self.spans, slice(row, self.n_rows))
        earlier, *more = _overlap(self._lent, self.spans, slice(0, row))
        return later + earlier, *blocks, *more

    @cached_property
    def _lent(self) -> list[Future]:
        """Views of the partitions. Workers would keep copies of the user's own after the call."""
        return [
            self._tasks.submit(take, block, slice(0, span.stop - span.start), on=holder, rank=1)
            for block, span, holder in zip(self._blocks, self.spans, self._holders, strict=True)
        ]

    def local(self, rows: slice) -> list[Future]:
        """The batch of rows that are all in one partition, made where that is."""
        (cut,), block = _overlap(self._blocks, self.spans, rows)
        return [self._tasks.submit(_pack_slice, block, cut, on=self.holder(rows.start))]

    def stretches(self, size: int) -> list[slice]:
        """Each of at most `size` rows within one block, and taken from the workers in turn."""
        turns: dict[str | None, int] = {}
        found = []
        for span, holder in zip(self.spans, self._holders, strict=True):
            for start in range(span.start, span.stop, size):
                turns[holder] = turns.get(holder, 0) + 1
                found.append((turns[holder], start, min(start + size, span.stop)))
        return [slice(start, stop) for _, start, stop in sorted(found)]

    def most_held(self) -> int:
        """The rows of the worker that has most."""
        held: Counter[str | None] = Counter()
        for span, holder in zip(self.spans, self._holders, strict=True):
            held[holder] += span.stop - span.start
        return max(held.values())

    def mapped(self, function: Callable[..., Block], size: int, *arguments: Any) -> "Blocks":
        """Of `function(*arguments, template, cuts, *blocks)` for stretches of at most `size` rows.

        Each is made where its rows are.
        """
        spans: list[slice] = []
        for rows in sorted(self.stretches(size), key=lambda rows: rows.start):
            is_beside = spans and self.holder(spans[-1].start) == self.holder(rows.start)
            if is_beside and rows.stop - spans[-1].start <= size:
                rows = slice(spans.pop().start, rows.stop)
            spans.append(rows)
        submit, holders = self._tasks.submit, [self.holder(rows.start) for rows in spans]
        made = [
            submit(
                function,
                *arguments,
                self.template,
                *_overlap(self._blocks, self.spans, rows),
                on=on,
            )
            for rows, on in zip(spans, holders, strict=True)
        ]
        return Blocks(self._tasks, made, spans, holders, submit(take, made[0], np.arange(1)))


class Partitions:
    """X, y and the weights, cut at the same rows, after sampling and with no partition empty."""

    def __init__(self, tasks: Tasks, X: Any, y: Any, options: Options) -> None:
        self._tasks = tasks
        self._X, self._row_data, self.spans = self._align(X, y, options.sample_weight)
        self.n_rows = self.spans[-1].stop
        # A row of each partition, joined, has the dtypes and the categories of the whole.
        firsts = [tasks.submit(take, block, np.arange(1)) for block in self._X]
        template = tasks.submit(_template, *firsts)
        self.rows = sampled_rows(self.n_rows, options)
        if self.rows is not None:
            self._keep_only(self.rows)
            tasks.each(_count_rows, self._X)  # waits for them, and raises their errors
        self.X = Blocks(tasks, self._X, self.spans, self._find_holders(), template)
        self.sample = tasks.submit(
            unpack, template, *self.X.send(spread(self.n_rows, SAMPLED_ROWS))
        )

    def _align(self, X: Any, y: Any, weights: Any) -> tuple[list[Any], list[Any], list[slice]]:
        if not isinstance(X, da.Array) and not (is_dask_collection(X) and hasattr(X, "divisions")):
            raise TypeError(
                f"X must be a Dask array or data frame; got {type(X).__name__}. For data on one "
                "machine, use gpu_pfi.permutation_importance."
            )
        if y is None:
            raise TypeError("y is None. Pass the targets, or the name of a column of X.")
        submit = self._tasks.submit
        blocks, spans = self._compute(X, "X")
        check_enough_rows(spans[-1].stop if spans else 0)
        if isinstance(y, str) or (isinstance(y, int | tuple) and y in getattr(X, "columns", ())):
            targets = [submit(_target, block, y) for block in blocks]
            blocks = [submit(_without_target, block, y) for block in blocks]
            self._tasks.each(_count_rows, blocks)  # waits for them, and raises their errors
        else:
            targets = self._cut_like(spans, y, "y")
        shares = [None] * len(spans)
        if weights is not None:
            shares = self._cut_like(spans, weights, "sample_weight")
        row_data = [submit(_check, *each) for each in zip(targets, shares, spans, strict=True)]
        return blocks, row_data, spans

    def _compute(self, collection: Any, argument: str) -> tuple[list[Any], list[slice]]:
        """The partitions that have rows, and which rows those are."""
        if isinstance(collection, da.Array):
            if not collection.ndim:
                raise ValueError(f"{argument} is a single value. Pass one with a row for each row.")
            whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
            delayed = whole_rows.to_delayed().ravel().tolist()
        else:
            delayed = collection.to_delayed()
        blocks = self._tasks.compute(delayed)
        lengths = self._tasks.each(_count_rows, blocks)
        kept = [block for block, length in zip(blocks, lengths, strict=True) if length]
        return kept, _spans(lengths)

    def _cut_like(self, spans: Sequence[slice], values: Any, argument: str) -> list[Any]:
        if not is_dask_collection(values):
            values = to_host(as_vector(values, argument))
            check_length(values, spans[-1].stop, argument)
            return [self._tasks.submit(np.asarray, values[span]) for span in spans]
        blocks, own = self._compute(values, argument)
        check_length(range(own[-1].stop if own else 0), spans[-1].stop, argument)
        return [
            self._tasks.submit(_cut_vector, argument, *_overlap(blocks, own, span))
            for span in spans
        ]

    def _keep_only(self, rows: HostArray) -> None:
        submit = self._tasks.submit
        chosen = np.split(rows, np.searchsorted(rows, [span.start for span in self.spans[1:]]))
        kept = [
            (number, some - span.start)
            for number, (some, span) in enumerate(zip(chosen, self.spans, strict=True))
            if len(some)
        ]
        self._X = [submit(take, self._X[number], some) for number, some in kept]
        self._row_data = [submit(RowData.take, self._row_data[n], some) for n, some in kept]
        self.n_rows, self.spans = len(rows), _spans([len(some) for some in chosen])

    def _find_holders(self) -> list[str | None]:
        holders = self._tasks.client.who_has(self._X)
        return [min(holders.get(block.key, ()), default=None) for block in self._X]

    def row_data(self, rows: slice) -> Future:
        return self._tasks.submit(
            _cut_row_data, *_overlap(self._row_data, self.spans, rows), rank=1
        )

    @cached_property
    def by_label(self) -> RowData:
        return self._summarise(summaries.by_label)

    @cached_property
    def by_moments(self) -> RowData:
        return self._summarise(summaries.by_moments)

    def _summarise(self, summary: Callable[[RowData], RowData]) -> RowData:
        parts = self._tasks.each(summary, self._row_data)
        return summary(RowData.concat(parts).with_some_weight())


def _spans(lengths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(filter(None, lengths), initial=0))]


def _overlap(blocks: Sequence[Future], spans: Sequence[slice], rows: slice) -> tuple[Any, ...]:
    """Which rows to cut from each block that has some of `rows`, followed by those blocks."""
    found = [
        (slice(max(rows.start - span.start, 0), min(rows.stop, span.stop) - span.start), block)
        for block, span in zip(blocks, spans, strict=True)
        if span.start < rows.stop and rows.start < span.stop
    ]
    return [cut for cut, _ in found], *(block for _, block in found)


def _count_rows(block: Block) -> int:
    return int(block.shape[0])


def _template(*firsts: Block) -> Block:
    return take(join(firsts), np.arange(1))


def _pack_slice(block: Block, rows: slice) -> tuple[Block, HostArray]:
    return take(block, rows), np.arange(rows.stop - rows.start, dtype=np.uint32)


def _target(block: Block, name: Hashable) -> HostArray:
    return to_host(take_out_target(block, name)[1])


def _without_target(block: Block, name: Hashable) -> Block:
    table, _ = take_out_target(block, name)
    return table.view(slice(0, table.n_rows))


def _cut_vector(argument: str, cuts: Sequence[slice], *blocks: Any) -> HostArray:
    pairs = zip(blocks, cuts, strict=True)
    return np.concatenate([to_host(as_vector(block, argument)[cut]) for block, cut in pairs])


def _check(y: HostArray, weights: HostArray | None, span: slice) -> RowData:
    where = f"In the partition that starts at row {span.start:,}"
    try:
        row_data = RowData.checked(y, weights, span.stop - span.start)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    row_data.gaps = row_data.gaps and f"{where}: {row_data.gaps}"
    return row_data


def _cut_row_data(cuts: Sequence[slice], *parts: RowData) -> RowData:
    return RowData.concat([part.take(cut) for part, cut in zip(parts, cuts, strict=True)])
