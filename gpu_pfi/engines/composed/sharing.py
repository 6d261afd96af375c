"""Threads for a fast part of a wrapper whose unknown code keeps the run in the caller's thread."""

import math
import threading

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.threads import blocks, do_all
from gpu_pfi.engines.base import Engine, Predict, Predictions, Tile
from gpu_pfi.shuffles.donors import Donors

FEWEST_VARIANTS = 4
"""A smaller tile comes of too little memory, of which threads would need more."""


def _divided(part: Engine, tile: Tile) -> tuple[int, int]:
    """The number of threads, and the rows in each block."""
    is_free = part.device.kind == "cpu" and "stacked" not in part.name.split("+")
    if not is_free or tile.variants < FEWEST_VARIANTS:
        return 0, tile.rows
    threads, good = part.threads(tile.variants * tile.rows), part.good_rows
    return threads, math.ceil(tile.rows / (4 * max(threads, 1) * good)) * good


def shared_bytes(part: Engine, tile: Tile, donors: Donors) -> int:
    threads, size = _divided(part, tile)
    alone = part.tile_bytes(tile, donors)
    if threads < 2:
        return alone
    joined = tile.variants * tile.rows * (part.row_bytes + 4) * len(part.job.outputs)
    return max(alone, joined + threads * part.tile_bytes(Tile(tile.variants, size), donors))


def shared(
    part: Engine, predict: Predict, n_variants: int, rows: slice, donors: HostArray
) -> Predictions:
    """What `predict(rows, donors)` gives."""
    n_rows = rows.stop - rows.start
    threads, size = _divided(part, Tile(n_variants, n_rows))
    if threads < 2:
        return predict(rows, donors)
    made: Predictions = {}
    lock = threading.Lock()

    def keep(some: slice) -> None:
        own = donors if donors.shape[1] == 1 else np.ascontiguousarray(donors[:, some])
        found = predict(slice(rows.start + some.start, rows.start + some.stop), own)
        for output, values in found.items():
            with lock:
                if output not in made:
                    made[output] = np.empty((*values.shape[:2], n_rows), values.dtype)
            made[output][:, :, some] = values

    with part.running(threads):
        do_all(keep, blocks(n_rows, size), part.device, threads)
    return made
