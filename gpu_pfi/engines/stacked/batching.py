"""Which rows a model may be given in one call, and the trials that earn it more freedom."""

import sys
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from gpu_pfi.backend.arrays import namespace
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data import Rows, Table
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.engines.agreement import agree
from gpu_pfi.engines.base import Predictions

PredictRows = Callable[[Rows], Predictions]
"""Some rows to arrays of shape (rows, outputs)."""

STACK_ROWS = {"host": 1 << 14, "gpu": 1 << 20}
STACK_BYTES = {"host": 1 << 24, "gpu": 1 << 29}
"""Larger stacks leave the CPU's cache, and fill a GPU no better."""

ACTIVATION_BYTES = {"host": 1 << 21, "gpu": 1 << 28}
"""For a network's largest array. Beyond this, each of a CPU's cores waits for main memory."""

FIXED_BATCH = 4096
"""A `batch_size` up to this may be all that the model takes, so even a small job keeps to it."""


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


def stack_rows(table: Table) -> int:
    """The rows in a call that suit the input."""
    side = "host" if table.gpu_index is None else "gpu"
    return min(STACK_ROWS[side], max(STACK_BYTES[side] // max(table.row_bytes, 1), 256))


def fixed_rows(data: Dataset) -> int | None:
    """Under `batch_size`, the rows in every call of code that we do not know.

    Short calls are filled up, since such code may compile itself for each shape that it meets.
    """
    options = data.options
    if not options.batch_size:
        return None
    n_predictions = data.n_rows * (
        1 + len(data.groups) * (10 if options.exact else options.n_repeats)
    )
    if options.stops_early:  # Its rounds differ in size, and must not differ in shape.
        n_predictions = options.batch_size
    # Those who pass a large one have a model whose calls are dear.
    most = max(min(n_predictions, 4 * stack_rows(data.table)), FIXED_BATCH)
    if options.memory_limit:  # A call holds three copies of its rows, in under half of the limit.
        most = min(most, max(options.memory_limit // (8 * (data.table.row_bytes + 64)), 1))
    return int(min(options.batch_size, most))


def rows_that_fill(size: int, n_rows: int) -> int:
    """The rows in a block whose copies leave the least room unused in calls of `size` rows."""

    def calls(block: int) -> float:
        whole, rest = divmod(n_rows, block)
        return whole / (size // block) + (rest and 1 / (size // rest))

    candidates = [min(max(size // copies, 1), n_rows) for copies in range(1, 9)]
    # Each block has its own stack and donors, so a smaller one must save more than a little.
    fewest = min(map(calls, candidates))
    return next(block for block in candidates if calls(block) <= 1.125 * fewest)


def keep_freed_memory() -> None:
    """Spare a network the page faults of fresh memory at each call, which can double its time.

    glibc hands large blocks back to the system until it has seen a larger one freed, up to 32 MiB.
    This block is never touched, so it takes no memory.
    """
    torch = sys.modules["torch"]
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")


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
