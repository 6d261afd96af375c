"""A line through some knots, as `numpy.interp` gives it, with a grid that shortens the search.

A search mispredicts a branch at each step. Few of the grid's cells hold a knot, so few need one.
"""

from typing import NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel


class Line(NamedTuple):
    pieces: Array
    """float64 (knots, 3): each knot, its height, and the slope from there on."""

    grid: Array
    """int32 (cells + 1, 2): the first and the last piece that a value of each cell may be on."""

    low: float
    high: float
    scale: float
    """The first knot, the last, and the number of cells for each unit between them."""


@kernel()
def interpolate(team: Team, line: Line, values: Array, heights: Array) -> None:
    """Both arrays are flat."""
    pieces, grid = line.pieces, line.grid
    for at in range(first_thread(team), len(values), all_threads(team)):
        given = np.float64(values[np.uint64(at)])
        value = min(given, line.high) if given > line.low else line.low
        cell = np.uint64(np.int64((value - line.low) * line.scale))
        first, last = np.int64(grid[cell, 0]), np.int64(grid[cell, 1])
        while first < last:
            middle = (first + last + 1) // 2
            if pieces[middle, 0] <= value:
                first = middle
            else:
                last = middle - 1
        piece = np.uint64(first)
        height = pieces[piece, 1] + pieces[piece, 2] * (value - pieces[piece, 0])
        heights[np.uint64(at)] = height if given == given else given
