"""Finds the rows with each column's lowest and highest value, on which an engine is checked."""

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel


@kernel(lanes=128)
def find_extremes(team: Team, values: Array, extremes: Array, rows: Array) -> None:
    """Write each column's lowest value and minus its highest to `extremes[team, 0 or 1, column]`.

    Each team covers its own rows, and `rows` gets where the values are. The two arrays must start
    as infinity and 0. NaN is passed over.
    """
    lowest, highest = extremes[team.number, 0], extremes[team.number, 1]
    lowest_row, highest_row = rows[team.number, 0], rows[team.number, 1]
    for row in range(team.number, len(values), team.size):
        own, is_new = values[row], False
        # Few rows hold a new extreme, so a loop that vectorises first asks whether this one does.
        for column in range(team.lane, len(own), team.lanes):
            at = np.uint64(column)
            is_new |= (own[at] < lowest[at]) | (-own[at] < highest[at])
        for column in range(team.lane, len(own) if is_new else 0, team.lanes):
            at = np.uint64(column)
            if own[at] < lowest[at]:
                lowest[at], lowest_row[at] = own[at], row
            if -own[at] < highest[at]:
                highest[at], highest_row[at] = -own[at], row
