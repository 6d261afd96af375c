"""The packed form of a forest, which all three forest kernels read.

Nodes are in preorder, so a left child follows its parent. A node is four int32:

- COLUMN: the column of the bin table that it tests; -1 for a leaf.
- RIGHT: its right child; for a leaf, its row of `Trees.values`.
- LOW, SPAN: bins in [LOW, LOW + SPAN) go right, which covers the missing bin too. For a category
  node SPAN is -1, and a bin goes right if `sets[LOW + bin]` is set.

Leaf values are int32, so sums do not depend on their order. They may wrap on the way; totals fit.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, host_function, portable

COLUMN, RIGHT, LOW, SPAN = range(4)


class Trees(NamedTuple):
    nodes: Array
    """int64 (nodes, 1 or 2), from `as_words`."""

    sets: Array
    """uint8: for each category node, a 1 for each bin that goes right."""

    roots: Array
    """int32 (trees + 1,): the last entry is the number of nodes."""

    first_channel: Array
    """int32 (trees,), ascending. A channel is one int32 sum; an output has one or two."""

    values: Array
    """int32 (leaves + 1, channels of one tree). Row 0 is zero."""


def as_words(nodes: Array) -> Array:
    """int32 (nodes, 4) as two int64 a node; or as one, of four int16, where all fit.

    `trace` is bound by fetching nodes. In the short form RIGHT counts from the node itself, and a
    leaf's row takes the place of LOW and SPAN.
    """
    leaves = nodes[:, COLUMN] < 0
    short = nodes.copy()
    short[:, RIGHT] = (nodes[:, RIGHT] - np.arange(len(nodes), dtype=np.int32)) * ~leaves
    if short.max() >= 1 << 15:
        return nodes.view(np.int64)
    short = short.astype(np.int16)
    short.view(np.int32)[:, 1] += nodes[:, RIGHT] * leaves
    return short.view(np.int64)


@portable
def read_node(trees: Trees, node: Any) -> tuple[Any, Any, Any, Any]:
    """A node's COLUMN, RIGHT, LOW and SPAN, from either form of `as_words`."""
    if trees.nodes.shape[1] == 1:
        word = trees.nodes[np.uint32(node), 0]
        column, upper = np.int32(np.int16(word)), np.int32(word >> 32)
        right = np.int32(node + (np.int32(word) >> 16)) if column >= 0 else upper
        return column, right, np.int32(np.int16(upper)), np.int32(upper >> 16)
    link, test = trees.nodes[np.uint32(node), 0], trees.nodes[np.uint32(node), 1]
    return np.int32(link), np.int32(link >> 32), np.int32(test), np.int32(test >> 32)


@portable
def in_range(value: Any, low: Any, span: Any) -> Any:
    """Whether `value` is in [low, low + span). A negative span wraps, to the complement."""
    return np.uint32(value - low) < np.uint32(span)


@portable
def goes_right(sets: Array, low: Any, span: Any, bin_: Any) -> Any:
    if span < 0:
        return sets[np.uint32(low + bin_)] != 0
    return in_range(bin_, low, span)


@host_function
def preorder(
    roots: Array, left: Array, right: Array, column: Array, stack: Array, order: Array, tree: Array
) -> tuple[int, int]:
    """Fill `order` with the reachable nodes and `tree` with their trees.

    It returns their count, and the most nodes on a path. `stack` has rows of a node and its level.
    """
    count = deepest = 0
    for number in range(len(roots)):
        stack[0, 0], stack[0, 1], size = roots[number], 1, 1
        while size:
            size -= 1
            node, level = stack[size, 0], stack[size, 1]
            order[count], tree[count], deepest = node, number, max(deepest, level)
            count += 1
            if column[node] >= 0:
                stack[size, 0], stack[size + 1, 0] = right[node], left[node]
                stack[size, 1] = stack[size + 1, 1] = level + 1
                size += 2
    return count, deepest
