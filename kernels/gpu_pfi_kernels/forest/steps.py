"""A forest's sums for shuffled rows, from its step function of each single column. CPU only.

It runs a program (see `program`) that is the same for every row, so rows are the CPU's vector
lanes, and none of them branches. The program leaves, for each bin of a column, the jump in the
row's answer from the bin before. A running sum makes that the step function, and a variant is then
one look-up. The work for a row grows with the nodes, so it suits shallow trees.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.forest import program as op
from gpu_pfi_kernels.forest.program import FIRST_BIN, ONES, SPARE, TOTAL
from gpu_pfi_kernels.forest.trees import Trees
from gpu_pfi_kernels.kernel import Array, Integer, host_function, portable, wide
from gpu_pfi_kernels.simd import INT32_MIN, WIDTH, filled, if_less, load, prefetch, store

ROWS = 64
"""More rows share each operation's cost, and fewer keep the tables in the cache."""

PREFETCH_DISTANCE = 16
"""Scattered data is fetched this many operations or look-ups early, to hide the wait for it."""


class Program(NamedTuple):
    """A compiled forest and the variants to look up. All arrays are int32."""

    operations: Array
    """(operations, fields), by channel."""

    channels: Array
    """(channels, 3): the first operation, one past the last, and the column of `Trees.values`."""

    tables: Array
    """(columns + 1,): the first slot of each column's jumps. A column left alone has none."""

    lookups: Array
    """(variants, 3): the row of the result, the column or -1 for the baseline, and the source."""


@portable
def _start(slot: Integer) -> Integer:
    """The position of a slot's first row."""
    return np.uint64(np.uint32(slot)) * np.uint64(ROWS)


@portable
def _test(operation: Array, field: int) -> tuple[Any, Any, Any]:
    """Prepare `in_range` as a signed comparison, the only kind that all vector units have."""
    low, span = operation[field + 1], operation[field + 2]
    return _start(operation[field]), filled(INT32_MIN - low), filled(INT32_MIN + span)


@portable
def _choose(
    slots: Array, test: tuple[Any, Any, Any], row: Integer, inside: Any, outside: Any
) -> Any:
    tested, shift, limit = test
    return if_less(load(slots, tested + row) + shift, limit, inside, outside)


@portable
def _operate(
    slots: Array, operation: Array, leaves: Array, part: Integer, selects: bool, jumps: bool
) -> None:
    """Run a SELECT, a JUMP or both. The flags are constants, so each gets a loop of its own."""
    out, table = _start(operation[op.OUT]), _start(operation[op.TABLE])
    first, second = _start(operation[op.FIRST]), _start(operation[op.SECOND])
    first_leaf = filled(leaves[np.uint32(operation[op.FIRST + 1]), part])
    second_leaf = filled(leaves[np.uint32(operation[op.SECOND + 1]), part])
    test, guard = _test(operation, op.TEST), _test(operation, op.GUARD)
    reached = _start(operation[op.REACHED])
    for row in range(0, ROWS, WIDTH):
        inside = load(slots, first + row) + first_leaf
        outside = load(slots, second + row) + second_leaf
        if selects:
            store(slots, out + row, _choose(slots, test, row, inside, outside))
        if jumps:
            jump = (inside - outside) & load(slots, reached + row)
            jump = _choose(slots, guard, row, jump, filled(0))
            store(slots, table + row, load(slots, table + row) + jump)


@portable
def _run(trees: Trees, operations: Array, channel: Array, slots: Array) -> None:
    """Run one channel's operations on a block of rows."""
    end, part = wide(channel[1]), np.uint32(channel[2])
    for number in range(channel[0], end):
        operation = operations[np.uint32(number)]
        kind = operation[op.KIND]
        if kind == op.NODE:
            _operate(slots, operation, trees.values, part, True, True)
        elif kind == op.REACH:
            out, reached = _start(operation[op.OUT]), _start(operation[op.REACHED])
            guard = _test(operation, op.GUARD)
            for row in range(0, ROWS, WIDTH):
                arrives = _choose(slots, guard, row, load(slots, reached + row), filled(0))
                store(slots, out + row, arrives)
        elif kind == op.SELECT:
            _operate(slots, operation, trees.values, part, True, False)
        elif kind == op.JUMP:
            _operate(slots, operation, trees.values, part, False, True)
        else:
            out, tested = _start(operation[op.OUT]), _start(operation[op.TEST])
            members = trees.sets[np.uint32(operation[op.TEST + 1]) :]
            for row in range(ROWS):
                slots[out + np.uint64(row)] = members[np.uint32(slots[tested + np.uint64(row)])]
        later = _start(operations[np.uint32(min(number + PREFETCH_DISTANCE, end - 1)), op.TABLE])
        for row in range(0, ROWS, WIDTH):
            prefetch(slots, later + row)


@portable
def _fill(slots: Array, first: Integer, end: Integer, value: int) -> None:
    for position in range(wide(first) * ROWS, wide(end) * ROWS, WIDTH):
        store(slots, position, filled(value))


@portable
def _look_up(
    program: Program, slots: Array, bins: Array, donors: Array, first: Integer, count: Integer,
    sums: Array, channel: Integer,
) -> None:  # fmt: skip
    """Turn each column's jumps into its step function, and read each variant's sum from it.

    It takes a column at a time. The function goes to the slots after the tables, which stay in the
    cache, and the same pass clears the jumps.
    """
    lookups, total, spare = program.lookups, _start(TOTAL), _start(SPARE)
    table, jumps = wide(program.tables[-1]), wide(0)
    for number in range(len(lookups)):
        column, source = wide(lookups[number, 1]), lookups[number, 2]
        out = sums[lookups[number, 0], channel, first:]
        if column < 0:
            for row in range(count):
                out[np.uint64(row)] = slots[total + np.uint64(row)]
            continue
        if program.tables[column] != jumps:
            jumps = wide(program.tables[column])
            _fill(slots, table, table + 1, 0)  # No jump leads to the first bin.
            for position in range((jumps + 1) * ROWS, program.tables[column + 1] * ROWS, WIDTH):
                to = position + (table - jumps) * ROWS
                store(slots, to, load(slots, position) + load(slots, to - ROWS))
                store(slots, position, filled(0))
                prefetch(slots, position + PREFETCH_DISTANCE * ROWS)
            # The function must equal the row's total at its own bin. SPARE gets that offset.
            own = _start(FIRST_BIN + column)
            for row in range(count):
                i = np.uint64(row)
                slots[spare + i] = slots[total + i] - slots[_start(table + slots[own + i]) + i]
        if donors.shape[1] == 1:
            step = _start(table + bins[donors[source, 0], column])
            for row in range(0, count - WIDTH + 1, WIDTH):
                store(out, row, load(slots, spare + row) + load(slots, step + row))
            for row in range(count - count % WIDTH, count):
                i = np.uint64(row)
                out[i] = slots[spare + i] + slots[step + i]
            later = lookups[min(number + PREFETCH_DISTANCE, len(lookups) - 1)]
            prefetch(bins, donors[later[2], 0] * bins.shape[1] + later[1])
        else:
            mine = donors[source, first:]
            # Once in each cache line of the donors' bins, the next one is fetched.
            for row in range(0 if column % WIDTH else count):
                prefetch(bins, mine[np.uint64(row)] * bins.shape[1] + column + 2 * WIDTH - 1)
            for row in range(count):
                i = np.uint64(row)
                step = _start(table + bins[np.uint64(mine[i]), np.uint64(column)])
                out[i] = slots[spare + i] + slots[step + i]


@host_function
def steps(
    slots: Array, trees: Trees, program: Program, bins: Array, first_row: int, donors: Array,
    sums: Array,
) -> None:  # fmt: skip
    """Fill `sums[variant, channel, i]` for the rows `bins[first_row + i]`.

    `slots` has ROWS int32 for each slot, all 0, with room for the largest table after the tables.
    Every column that has a table must have a look-up.
    """
    _, n_channels, n_rows = sums.shape
    _fill(slots, ONES, ONES + 1, -1)
    for first in range(0, n_rows, ROWS):
        count = min(ROWS, n_rows - first)
        for row in range(ROWS):
            own = bins[first_row + first + min(row, count - 1)]
            for column in range(len(own)):
                slots[_start(FIRST_BIN + column) + np.uint64(row)] = own[column]
        for channel in range(n_channels):
            _fill(slots, TOTAL, TOTAL + 1, 0)
            _run(trees, program.operations, program.channels[channel], slots)
            _look_up(program, slots, bins, donors, first, count, sums, channel)
