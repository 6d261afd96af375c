"""For each row, the weight of its partners that have a lower risk, in n log n.

Rows are taken in order of risk. Each reads a sum from a Fenwick tree over the times, and then adds
its own weight to the tree. The caller numbers the times so that a row's partners come first.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable, wide
from gpu_pfi_kernels.ranking import skip


class Partners(NamedTuple):
    """Row j is a partner of row i if `nodes[j] <= reach[i]`."""

    nodes: Array
    reach: Array
    """int32 (rows,). Nodes count from 1, and one beyond the tree is nobody's partner."""

    weights: Array
    """float64 (rows,). Empty means ones."""


@portable
def _insert(tree: Array, partners: Partners, order: Array, start: Any, stop: Any) -> None:
    for place in range(start, stop):
        row = np.uint64(order[np.uint64(place)])
        node = wide(partners.nodes[row])
        weight = partners.weights[row] if len(partners.weights) else 1.0
        while node < len(tree):
            tree[np.uint64(node)] += weight
            node += node & -node


@portable
def _read(tree: Array, partners: Partners, row: Any) -> Any:
    node, total = wide(partners.reach[row]), 0.0
    while node:
        total += tree[np.uint64(node)]
        node &= node - 1
    return total


@portable
def _first_place(risks: Array, lane: Any, lanes: Any) -> Any:
    """Where a lane's stretch of the rows starts. No stretch divides tied rows."""
    place = wide(len(risks) * lane // lanes)
    return skip(risks, place, risks[np.uint64(place - 1)], True) if place else place


@kernel(lanes=32)
def weigh_lower_partners(
    team: Team, risks: Array, orders: Array, partners: Partners, trees: Array, lower: Array
) -> None:
    """Write the weights to `lower[variant, row]`. A partner of the same risk counts half.

    `risks` (variants, rows) is ascending, and `orders` has the row in each of its places. `trees`
    is float64 scratch of shape (teams, lanes, largest reach + 1).
    """
    ours = trees[team.number]
    tree = ours[team.lane]
    for variant in range(team.number, len(risks), team.size):
        own, order, found = risks[variant], orders[variant], lower[variant]
        start = _first_place(own, team.lane, team.lanes)
        stop = _first_place(own, team.lane + 1, team.lanes)
        # Trees add up, so each lane can start from the sum of those of all earlier stretches.
        for node in range(len(tree)):
            tree[np.uint64(node)] = 0.0
        if team.lane + 1 < team.lanes:
            _insert(tree, partners, order, start, stop)
        team.wait()
        for node in range(team.lane, len(tree), team.lanes):
            earlier = 0.0
            for lane in range(team.lanes):
                added = ours[lane, np.uint64(node)]
                ours[lane, np.uint64(node)] = earlier
                earlier += added
        team.wait()
        while start < stop:
            end = skip(own, start + 1, own[np.uint64(start)], True)
            for place in range(start, end):
                row = np.uint64(order[np.uint64(place)])
                found[row] = _read(tree, partners, row)
            _insert(tree, partners, order, start, end)
            for place in range(start, end if end > start + 1 else start):
                row = np.uint64(order[np.uint64(place)])
                found[row] = 0.5 * (found[row] + _read(tree, partners, row))
            start = end
