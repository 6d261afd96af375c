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
"""Some rows to arrays of shape (rows, outputs)."""


class Batching(IntEnum):
    WHOLE = 0
    """All rows, in order, with the user's index and one whole shuffle, as in a plain loop.

    Not even arrays are stacked. Unshuffled rows in a stack can come back as they did alone while
    its shuffled copies spoil each other, as when it is scaled by extremes that the former hold.
    """

    BLOCKS = 1
    """A stretch of the rows, with their own index."""

    ANY = 2
    """Any rows, any number of times each, with a new index."""


def blockings_agree(predict: PredictRows, n_rows: int, size: int) -> bool:
    """Whether every row is predicted alike among its neighbours, and among rows from all over.

    The two blockings differ in size too, and have at most `size` rows in a block.
    """
    near = [predict(block) for block in even_blocks(n_rows, min(size, -(-n_rows // 2)))]
    step = min(len(near) + 1, n_rows)
    far = [predict(slice(start, n_rows, step)) for start in range(step)]
    for output, first in near[0].items():
        xp = namespace(first)
        in_order = xp.concatenate([each[output] for each in near])
        strided = xp.concatenate([in_order[start::step] for start in range(step)])
        if not agree(strided, xp.concatenate([each[output] for each in far])):
            return False
    return True


def ignores_index(predict: PredictRows, n_rows: int, size: int) -> bool:
    """Whether every row is predicted alike under its own label and under another."""

    def agrees(block: slice) -> bool:
        own, renumbered = predict(block), predict(np.arange(block.start, block.stop)[::-1])
        return all(agree(values, renumbered[output][::-1]) for output, values in own.items())

    return all(map(agrees, even_blocks(n_rows, size)))


def even_blocks(n_rows: int, most: int) -> list[slice]:
    """No block is a short remainder, whose few predictions would have no spread to judge by."""
    return blocks(n_rows, -(-n_rows // -(-n_rows // most)))
