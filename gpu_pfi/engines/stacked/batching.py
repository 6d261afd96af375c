"""Which rows a model may be given in one call, and the trials that earn it more freedom."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from gpu_pfi.backend.arrays import namespace
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data import Rows
from gpu_pfi.engines.agreement import agree
from gpu_pfi.engines.base import Predictions

PredictRows = Callable[[Rows], Predictions]
"""Unshuffled rows to arrays of shape (rows, outputs)."""


class Batching(IntEnum):
    WHOLE = 0
    """All rows, in order, with the user's index and one whole shuffle, as in a plain loop."""

    CONTROLLED = 1
    """Several whole shuffles of an array, around the unshuffled rows. If those do not come back
    as they did alone, the calls are made again as `WHOLE`."""

    BLOCKS = 2
    """A stretch of the rows, with their own index."""

    ANY = 3
    """Any rows, any number of times each, with a new index."""


def blockings_agree(predict: PredictRows, n_rows: int, size: int) -> bool:
    """Whether every row is predicted alike in a block of `size`, and among half of its rows."""

    def agrees(block: slice) -> bool:
        starts = range(block.start, min(block.start + 2, block.stop))
        whole, halves = predict(block), [predict(slice(start, block.stop, 2)) for start in starts]
        return all(
            agree(
                namespace(values).concatenate([values[::2], values[1::2]]),
                namespace(values).concatenate([half[output] for half in halves]),
            )
            for output, values in whole.items()
        )

    return all(map(agrees, even_blocks(n_rows, size)))


def ignores_index(predict: PredictRows, n_rows: int, size: int) -> bool:
    """Whether every row is predicted alike under its own label and under another."""

    def agrees(block: slice) -> bool:
        own, renumbered = predict(block), predict(np.arange(block.start, block.stop)[::-1])
        return all(agree(values, renumbered[output][::-1]) for output, values in own.items())

    return all(map(agrees, even_blocks(n_rows, size)))


def even_blocks(n_rows: int, most: int) -> list[slice]:
    """No block is a short remainder, whose few predictions would have no spread to judge by."""
    return blocks(n_rows, -(-n_rows // -(-n_rows // most)))
