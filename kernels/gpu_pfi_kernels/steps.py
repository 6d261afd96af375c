"""A forest's answers for shuffled rows, from the step function that it is of each single column.

It runs a program (see `program`) that is the same for every row, so rows are the CPU's vector
lanes, and none of them branches. The program leaves, for each bin of a column,
the jump in the row's answer from the bin before. A running sum makes that the step function, and a
variant is then one look-up.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable, wide
from gpu_pfi_kernels.program import (
    FIRST_BIN,
    JUMP,
    ONES,
    SELECT,
    SPARE,
    TOTAL,
    ZEROS,
)
from gpu_pfi_kernels.trees import Trees

ROWS = 96
"""More rows share each operation's cost, and fewer keep the tables in the cache."""

LEAST = -(2**31)


class Program(NamedTuple):
    """All int32."""

    operations: Array
    """(operations, 10), by channel."""

    channels: Array
    """(channels, 3): the first operation, one past the last, and the column of `Trees.values`."""

    tables: Array
    """(columns + 1,): the first slot of each column's jumps. A column left alone has none."""

    lookups: Array
    """(variants, 3): row of the result, column or -1 for the baseline, and row of the donors."""


@portable
def _start(slot: Any) -> Any:
    """Slots lie end to end in one vector, so that the compiler knows how far apart they are."""
    return np.uint64(np.uint32(slot)) * np.uint64(ROWS)


@portable
def _run(team: Team, trees: Trees, operations: Array, channel: Array, slots: Array) -> None:
    part = np.uint32(channel[2])
    for number in range(channel[0], channel[1]):
        operation = operations[np.uint32(number)]
        kind, out, tested = operation[0], _start(operation[1]), _start(operation[2])
        # `in_range` as a signed comparison, which is the only kind that vector units have.
        shift, limit = np.int32(LEAST - operation[3]), np.int32(LEAST + operation[4])
        first, second = _start(operation[5]), _start(operation[6])
        first_leaf = trees.values[np.uint32(operation[7]), part]
        second_leaf = trees.values[np.uint32(operation[8]), part]
        if kind == SELECT:
            for row in range(team.lane, ROWS, team.lanes):
                i = np.uint64(row)
                inside = np.int32(slots[first + i] + first_leaf)
                outside = np.int32(slots[second + i] + second_leaf)
                slots[out + i] = inside if np.int32(slots[tested + i] + shift) < limit else outside
        elif kind == JUMP:
            reached, leaves = _start(operation[9]), np.int32(first_leaf - second_leaf)
            for row in range(team.lane, ROWS, team.lanes):
                i = np.uint64(row)
                jump = np.int32(
                    (slots[first + i] - slots[second + i] + leaves) & slots[reached + i]
                )
                slots[out + i] += (
                    jump if np.int32(slots[tested + i] + shift) < limit else np.int32(0)
                )
        else:
            members = trees.sets[np.uint32(operation[3]) :]
            for row in range(team.lane, ROWS, team.lanes):
                slots[out + np.uint64(row)] = members[np.uint32(slots[tested + np.uint64(row)])]


@portable
def _clear(team: Team, slots: Array, first: Any, end: Any) -> None:
    for position in range(first * ROWS + team.lane, end * ROWS, team.lanes):
        slots[np.uint64(position)] = 0


@portable
def _look_up(
    team: Team, program: Program, slots: Array, bins: Array, donors: Array, first: Any, count: Any,
    sums: Array, channel: Any,
) -> None:  # fmt: skip
    """A column at a time, while its table is in the cache. It leaves the tables clear."""
    lookups, total, spare = program.lookups, _start(TOTAL), _start(SPARE)
    table = end = wide(0)
    for number in range(len(lookups)):
        column, source = wide(lookups[number, 1]), lookups[number, 2]
        out = sums[lookups[number, 0], channel, first:]
        if column < 0:
            for row in range(team.lane, count, team.lanes):
                out[np.uint64(row)] = slots[total + np.uint64(row)]
            continue
        if program.tables[column] != table:
            _clear(team, slots, table, end)
            table, end = wide(program.tables[column]), wide(program.tables[column + 1])
            for position in range((table + 1) * ROWS + team.lane, end * ROWS, team.lanes):
                slots[np.uint64(position)] += slots[np.uint64(position - ROWS)]
            own = _start(FIRST_BIN + column)
            for row in range(team.lane, count, team.lanes):
                i = np.uint64(row)
                slots[spare + i] = slots[total + i] - slots[_start(table + slots[own + i]) + i]
        if donors.shape[1] == 1:
            step = _start(table + bins[donors[source, 0], column])
            for row in range(team.lane, count, team.lanes):
                i = np.uint64(row)
                out[i] = slots[spare + i] + slots[step + i]
        else:
            mine = donors[source, first:]
            for row in range(team.lane, count, team.lanes):
                i = np.uint64(row)
                step = _start(table + bins[np.uint64(mine[i]), np.uint64(column)])
                out[i] = slots[spare + i] + slots[step + i]
    _clear(team, slots, table, end)


@kernel(lanes=ROWS)
def steps(
    team: Team, memory: Array, trees: Trees, program: Program, bins: Array, first_row: int,
    donors: Array, sums: Array,
) -> None:  # fmt: skip
    """Fill `sums[variant, channel, row]`; rows and donors are as for `walk`.

    `memory` is int32 (teams, slots x ROWS). A lane touches only its own rows, so none waits.
    Every column that has a table must have a look-up.
    """
    slots = memory[team.number]
    _, n_channels, n_rows = sums.shape
    _clear(team, slots, program.tables[0], program.tables[-1])
    for first in range(team.number * ROWS, n_rows, team.size * ROWS):
        count = min(ROWS, n_rows - first)
        for row in range(team.lane, ROWS, team.lanes):
            i = np.uint64(row)
            slots[_start(ZEROS) + i], slots[_start(ONES) + i] = 0, -1
            own = bins[first_row + first + min(row, count - 1)]
            for column in range(len(own)):
                slots[_start(FIRST_BIN + column) + i] = own[column]
        for channel in range(n_channels):
            _clear(team, slots, TOTAL, TOTAL + 1)
            _run(team, trees, program.operations, program.channels[channel], slots)
            _look_up(team, program, slots, bins, donors, first, count, sums, channel)
