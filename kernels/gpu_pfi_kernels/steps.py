"""A forest's answers for shuffled rows, from the step function that it is of each single column.

It runs a program (see `program`) that is the same for every row, so rows are vector lanes on the
CPU and threads on CUDA, and none of them branches. The program leaves, for each bin of a column,
the jump in the row's answer from the bin before. A running sum makes that the step function, and a
variant is then one look-up.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable
from gpu_pfi_kernels.program import (
    FIRST_BIN,
    JUMP,
    ONES,
    SELECT,
    SPARE,
    TOTAL,
    ZEROS,
)
from gpu_pfi_kernels.trees import Trees, in_range

ROWS = 128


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
def _run(team: Team, trees: Trees, operations: Array, channel: Array, slots: Array) -> None:
    part = np.uint32(channel[2])
    for number in range(channel[0], channel[1]):
        operation = operations[np.uint32(number)]
        kind, out, tested = operation[0], np.uint32(operation[1]), np.uint32(operation[2])
        low, span = operation[3], operation[4]
        first, second = np.uint32(operation[5]), np.uint32(operation[6])
        first_leaf = trees.values[np.uint32(operation[7]), part]
        second_leaf = trees.values[np.uint32(operation[8]), part]
        if kind == SELECT:
            for row in range(team.lane, ROWS, team.lanes):
                i = np.uint32(row)
                inside = np.int32(slots[first, i] + first_leaf)
                outside = np.int32(slots[second, i] + second_leaf)
                slots[out, i] = inside if in_range(slots[tested, i], low, span) else outside
        elif kind == JUMP:
            reached, leaves = np.uint32(operation[9]), np.int32(first_leaf - second_leaf)
            for row in range(team.lane, ROWS, team.lanes):
                i = np.uint32(row)
                jump = np.int32(slots[first, i] - slots[second, i] + leaves) & slots[reached, i]
                jump = np.int32(jump) if in_range(slots[tested, i], low, span) else np.int32(0)
                team.add(slots, (out, i), jump)
        else:
            for row in range(team.lane, ROWS, team.lanes):
                i = np.uint32(row)
                slots[out, i] = trees.sets[np.uint32(low + slots[tested, i])]


@portable
def _look_up(
    team: Team, program: Program, slots: Array, bins: Array, donors: Array, first: Any, count: Any,
    sums: Array, channel: Any,
) -> None:  # fmt: skip
    summed, table = -2, 0
    for number in range(len(program.lookups)):
        variant, column = program.lookups[number, 0], np.int64(program.lookups[number, 1])
        source, out = program.lookups[number, 2], sums[variant, channel]
        if column < 0:
            for row in range(team.lane, count, team.lanes):
                out[np.uint64(first + row)] = slots[TOTAL, np.uint32(row)]
            continue
        if column != summed:  # look-ups come by column, so its table is still in the cache
            summed, table = column, np.int64(program.tables[column])
            for slot in range(table + 1, program.tables[column + 1]):
                here, before = slots[np.uint32(slot)], slots[np.uint32(slot - 1)]
                for row in range(team.lane, ROWS, team.lanes):
                    here[np.uint32(row)] += before[np.uint32(row)]
            for row in range(team.lane, count, team.lanes):
                i = np.uint32(row)
                own = table + slots[np.uint32(FIRST_BIN + column), i]
                slots[SPARE, i] = slots[TOTAL, i] - slots[np.uint32(own), i]
        if donors.shape[1] == 1:
            step = slots[table + bins[donors[source, 0], column]]
            for row in range(team.lane, count, team.lanes):
                out[np.uint64(first + row)] = slots[SPARE, np.uint32(row)] + step[np.uint32(row)]
        else:
            mine = donors[source]
            for row in range(team.lane, count, team.lanes):
                i, position = np.uint32(row), np.uint64(first + row)
                at = table + bins[np.uint64(mine[position]), np.uint64(column)]
                out[position] = slots[SPARE, i] + slots[np.uint32(at), i]


@kernel(lanes=ROWS)
def steps(
    team: Team, memory: Array, trees: Trees, program: Program, bins: Array, first_row: int,
    donors: Array, sums: Array,
) -> None:  # fmt: skip
    """Fill `sums[variant, channel, row]`; rows and donors are as for `walk`.

    `memory` is int32 (teams, slots, ROWS). A lane touches only its own rows, so none waits.
    """
    slots = memory[team.number]
    _, n_channels, n_rows = sums.shape
    for first in range(team.number * ROWS, n_rows, team.size * ROWS):
        count = min(ROWS, n_rows - first)
        for row in range(team.lane, ROWS, team.lanes):
            slots[ZEROS, row], slots[ONES, row] = 0, -1
            own = bins[first_row + first + min(row, count - 1)]
            for column in range(len(own)):
                slots[FIRST_BIN + column, np.uint32(row)] = own[column]
        for channel in range(n_channels):
            for slot in range(program.tables[0], program.tables[-1]):
                for row in range(team.lane, ROWS, team.lanes):
                    slots[np.uint32(slot), np.uint32(row)] = 0
            for row in range(team.lane, ROWS, team.lanes):
                slots[TOTAL, np.uint32(row)] = 0
            _run(team, trees, program.operations, program.channels[channel], slots)
            _look_up(team, program, slots, bins, donors, first, count, sums, channel)
