"""The packed form of a forest, which both forest kernels read.

Nodes are in preorder, so a left child follows its parent. A node is four int32:

- COLUMN: the column of the bin table that it tests; -1 for a leaf.
- RIGHT: its right child; for a leaf, its row of `Trees.values`.
- LOW, SPAN: bins in [LOW, LOW + SPAN) go right, which covers the missing bin too. For a category
  node SPAN is -1, and a bin goes right if `sets[LOW + bin]` is set.

Leaf values are int32, so sums do not depend on their order. They may wrap on the way; totals fit.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, host_function, kernel, portable

COLUMN, RIGHT, LOW, SPAN = range(4)


class Trees(NamedTuple):
    nodes: Array
    """int64 (nodes, 2): a node's four int32, to be fetched in two loads."""

    sets: Array
    """uint8."""

    roots: Array
    """int32 (trees + 1,): the last entry is the number of nodes."""

    first_channel: Array
    """int32 (trees,), ascending. A channel is one int32 sum; an output has one, or two for more precision."""

    values: Array
    """int32 (leaves + 1, channels of one tree). Row 0 is zero."""


@portable
def read_node(trees: Trees, node: Any) -> tuple[Any, Any, Any, Any]:
    link, test = trees.nodes[np.uint32(node), 0], trees.nodes[np.uint32(node), 1]
    return np.int32(link), np.int32(link >> 32), np.int32(test), np.int32(test >> 32)


@portable
def in_range(value: Any, low: Any, span: Any) -> Any:
    """One unsigned comparison. The complement of a range is a range too, that wraps round."""
    return np.uint32(value - low) < np.uint32(span)


@portable
def goes_right(sets: Array, low: Any, span: Any, bin_: Any) -> Any:
    if span < 0:
        return sets[np.uint32(low + bin_)] != 0
    return in_range(bin_, low, span)


@host_function
def preorder(
    roots: Array, left: Array, right: Array, column: Array, stack: Array, order: Array, tree: Array
) -> int:
    """Fill `order` with the reachable nodes and `tree` with their trees; returns their count."""
    count = 0
    for number in range(len(roots)):
        stack[0], depth = roots[number], 1
        while depth:
            depth -= 1
            node = stack[depth]
            order[count], tree[count] = node, number
            count += 1
            if column[node] >= 0:
                stack[depth], stack[depth + 1] = right[node], left[node]
                depth += 2
    return count


MARGIN_ROWS = 256
MARGIN_VARIANTS = 32


@kernel(lanes=MARGIN_ROWS)
def to_margins(team: Team, sums: Array, scales: Array, divisor: float, margins: Array) -> None:
    """int32 (variants, channels, rows) to floats (variants, outputs, rows).

    `scales[output]` holds the unit of its first channel, that of its second or 0, and its base.
    `sums` may be stored row by row: an item is small enough to be turned round in the cache.
    """
    n_variants, n_outputs, n_rows = margins.shape
    per_output = sums.shape[1] // n_outputs
    n_sets = (n_variants + MARGIN_VARIANTS - 1) // MARGIN_VARIANTS
    for item in range(team.number, n_sets * ((n_rows - 1) // MARGIN_ROWS + 1), team.size):
        first, start = item // n_sets * MARGIN_ROWS, item % n_sets * MARGIN_VARIANTS
        count = min(MARGIN_ROWS, n_rows - first)
        for output in range(n_outputs):
            coarse, fine, offset = scales[output, 0], scales[output, 1], scales[output, 2]
            for variant in range(start, min(start + MARGIN_VARIANTS, n_variants)):
                out = margins[np.uint32(variant), output]
                high = sums[np.uint32(variant), np.uint32(output * per_output)]
                low = sums[np.uint32(variant), np.uint32((output + 1) * per_output - 1)]
                if per_output == 1 and divisor == 1:
                    for row in range(team.lane, count, team.lanes):
                        at = np.uint64(first + row)
                        out[at] = high[at] * coarse + offset
                else:
                    for row in range(team.lane, count, team.lanes):
                        at = np.uint64(first + row)
                        out[at] = (high[at] * coarse + low[at] * fine) / divisor + offset
