"""Calling a model, or a scorer that calls one, on private copies of shuffled rows."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data import Rows, Stack, Swap, Table
from gpu_pfi.engines.agreement import agree
from gpu_pfi.shuffles.donors import Donors

CALLS_IN_A_SHARE = 32
"""Enough that checking a reused copy, or sending the model to a process, costs little each."""

Keep: TypeAlias = Callable[[int, Any], object]
"""Takes a call's number and its answer. A call that is made again replaces its answer."""


class Call(NamedTuple):
    """The input of one call: some rows, `copies` times over, with these swaps."""

    rows: Rows
    swaps: Sequence[Swap] = ()
    copies: int = 1

    size: int | None = None
    """In place of `copies`: the rows are repeated up to exactly this many."""

    def stack(self, table: Table) -> Stack:
        if self.size is None:
            return table.stack(self.rows, self.copies)
        own = self.rows
        if isinstance(own, slice):
            copies, rest = divmod(self.size, own.stop - own.start)
            if not rest:
                return table.stack(own, copies)
            own = np.arange(own.start, own.stop)
        return table.stack(np.resize(own, self.size))

    def beside(self, inputs: HostArray | None) -> tuple[HostArray, ...]:
        """The further arguments of the call: its receiving rows of `inputs`, if there are any."""
        if inputs is None:
            return ()
        own = self.rows
        own = np.arange(own.start, own.stop) if isinstance(own, slice) else own
        return (inputs[np.resize(own, self.size or len(own) * self.copies) % len(inputs)],)


class _LastStack(threading.local):
    key: tuple[object, ...] | None = None
    stack: Stack | None = None


class Caller:
    """Calls `function(X)`, in the calling thread or in `n_processes` processes.

    With `inputs`, which has a row for each of the table's, it calls `function(X, X's inputs)`.

    A fresh copy for each call costs more than a cheap model does, so calls on the same rows share
    one. Unless the function is known to leave its input alone, that copy is inspected afterwards.
    If it has changed, the calls are made again, each on its own copy.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        table: Table,
        n_processes: int = 1,
        leaves_input: bool = False,
        inputs: HostArray | None = None,
    ) -> None:
        self._function, self._table, self._leaves_input = function, table, leaves_input
        self.n_processes, self._inputs = n_processes, inputs
        self._last = _LastStack()
        self._writes_to_input = self._inspected = self._processes_agree = False

    def alone(self, call: Call) -> Any:
        with call.stack(self._table).swapped(call.swaps) as X:
            return self._function(X, *call.beside(self._inputs))

    def run(self, calls: Sequence[Call], keep: Keep) -> None:
        if self.n_processes > 1 and len(calls) > 1:
            if answers := self._in_processes(calls):
                for number, answer in enumerate(answers):
                    keep(number, answer)
                return
            self.n_processes = 1
        for key, group in groupby(enumerate(calls), lambda each: _stack_key(each[1])):
            numbered = list(group)
            shares = key is not None and (self._leaves_input or len(numbered) > 1)
            if self._writes_to_input or not shares or not self._on_one_stack(numbered, keep):
                for number, call in numbered:
                    keep(number, self.alone(call))

    def forget_stacks(self) -> None:
        self._last = _LastStack()

    def _on_one_stack(self, numbered: list[tuple[int, Call]], keep: Keep) -> bool:
        """Returns whether the answers stand."""
        last, first = self._last, numbered[0][1]
        stack = last.stack if last.key == _stack_key(first) else None
        last.stack = None  # A call that raises may leave it in any state.
        stack = stack or first.stack(self._table)
        for number, call in numbered:
            with stack.swapped(call.swaps) as X:
                keep(number, self._function(X, *call.beside(self._inputs)))
            # Two writes may cancel, as a change of sign does, so the first call is inspected too.
            if not self._inspected and not self._is_intact(stack, call):
                return False
        if not self._is_intact(stack, first._replace(swaps=())):
            return False
        last.key, last.stack = _stack_key(first), stack
        return True

    def _is_intact(self, stack: Stack, call: Call) -> bool:
        if not self._leaves_input:
            fresh = call.stack(self._table)
            with stack.swapped(call.swaps) as X, fresh.swapped(call.swaps) as untouched:
                self._writes_to_input = not self._table.same(X, untouched)
        self._inspected = True
        return not self._writes_to_input

    def _in_processes(self, calls: Sequence[Call]) -> list[Any] | None:
        """None if the function does not pickle, or needs state that another process lacks."""
        from sklearn.utils.parallel import Parallel, delayed  # These pass on its settings.

        def answers_to(shares: list[Sequence[Call]]) -> list[Any]:
            given = self._function, self._table, self._inputs
            tasks = (delayed(_answers)(*given, share) for share in shares)
            # Inside another joblib task the default is threads, which would share the model.
            found = Parallel(self.n_processes, backend="loky")(tasks)
            return [answer for share in found for answer in share]

        expected = None if self._processes_agree else self.alone(calls[0])
        try:
            if not self._processes_agree and not _is_same(expected, *answers_to([calls[:1]])):
                return None
            self._processes_agree = True
            size = math.ceil(len(calls) / self.n_processes)
            return answers_to([calls[part] for part in blocks(len(calls), size)])
        except Exception:  # An error of the model's own comes again in this process.
            return None


def _stack_key(call: Call) -> tuple[object, ...] | None:
    return (call.rows, call.copies, call.size) if isinstance(call.rows, slice) else None


def _answers(
    function: Callable[..., Any], table: Table, inputs: HostArray | None, calls: Sequence[Call]
) -> list[Any]:
    answers: list[Any] = [None] * len(calls)
    Caller(function, table, inputs=inputs).run(calls, answers.__setitem__)
    return answers


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_is_same(value, second[key]) for key, value in first.items())
    first, second = np.asarray(first), np.asarray(second)
    # A score has no spread to judge it by, and may come from float32 predictions.
    return agree(first, second) if first.ndim > 1 else np.allclose(first, second, 1e-7, 0, True)


def answer_shuffles(
    caller: Caller, groups: Sequence[HostArray], donors: Donors, fitting: float = math.inf
) -> Iterator[list[Any]]:
    """The answers on all rows, for each repeat of each group in turn, at most `fitting` at a
    time."""
    rows, variants = slice(0, donors.n_rows), donors.variants(np.arange(len(groups)))[1:]
    for at in blocks(len(variants), int(min(CALLS_IN_A_SHARE * caller.n_processes, fitting))):
        draw = donors.draw(variants[at])
        given = draw.donors(rows)
        calls = [
            Call(rows, [Swap(rows, groups[feature], given[source])])
            for feature, source in zip(variants.feature[at], draw.sources.tolist(), strict=True)
        ]
        answers: list[Any] = [None] * len(calls)
        caller.run(calls, answers.__setitem__)
        yield answers
