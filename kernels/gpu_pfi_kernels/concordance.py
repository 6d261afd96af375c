"""The pairs of rows whose risks are in the order of their events, counted in n log n.

Rows are taken in order of risk, and each adds its weight to a Fenwick tree over the times. An event
then reads from the tree the weight of the rows that have a lower risk and outlived it.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable, wide
from gpu_pfi_kernels.ranking import skip


class Lives(NamedTuple):
    slots: Array
    """int32 (rows,): how many of the events' distinct times a row did not outlive."""

    events: Array
    """bool (rows,): whether its time is that of an event."""

    weights: Array
    """float64 (rows,). Empty means ones."""


@portable
def _weight(lives: Lives, row: Any) -> Any:
    return lives.weights[row] if len(lives.weights) else 1.0


@portable
def _insert(tree: Array, lives: Lives, order: Array, start: Any, stop: Any) -> None:
    for place in range(start, stop):
        row = np.uint64(order[np.uint64(place)])
        node, weight = wide(lives.slots[row]) + 1, _weight(lives, row)
        while node < len(tree):
            tree[np.uint64(node)] += weight
            node += node & -node


@portable
def _outlived(tree: Array, lives: Lives, order: Array, start: Any, stop: Any) -> Any:
    """The weight of the pairs of an event among these places and a later row in the tree."""
    total = 0.0
    for place in range(start, stop):
        row = np.uint64(order[np.uint64(place)])
        node, later = wide(lives.slots[row]) if lives.events[row] else wide(0), 0.0
        while node:
            later += tree[np.uint64(node)]
            node &= node - 1
        total += later * _weight(lives, row)
    return total


@portable
def _first_place(risks: Array, lane: Any, lanes: Any) -> Any:
    """Where a lane's stretch of the rows starts. No stretch divides tied rows."""
    place = wide(len(risks) * lane // lanes)
    return skip(risks, place, risks[np.uint64(place - 1)], True) if place else place


@kernel(lanes=32)
def sum_concordant(
    team: Team, risks: Array, orders: Array, lives: Lives, trees: Array, partial: Array
) -> None:
    """Write the weight of the concordant pairs, with ties as halves, to `partial[variant, lane]`.

    `risks` (variants, rows) is ascending, and `orders` has the row in each of its places. `trees`
    is float64 scratch of shape (teams, lanes, slots + 1).
    """
    ours = trees[team.number]
    tree = ours[team.lane]
    for variant in range(team.number, len(risks), team.size):
        own, order = risks[variant], orders[variant]
        start = _first_place(own, team.lane, team.lanes)
        stop = _first_place(own, team.lane + 1, team.lanes)
        # Trees add up, so each lane can start from the sum of those of all earlier stretches.
        for node in range(len(tree)):
            tree[np.uint64(node)] = 0.0
        if team.lane + 1 < team.lanes:
            _insert(tree, lives, order, start, stop)
        team.wait()
        for node in range(team.lane, len(tree), team.lanes):
            earlier = 0.0
            for lane in range(team.lanes):
                added = ours[lane, np.uint64(node)]
                ours[lane, np.uint64(node)] = earlier
                earlier += added
        team.wait()
        total = 0.0
        while start < stop:
            end = skip(own, start + 1, own[np.uint64(start)], True)
            lower = _outlived(tree, lives, order, start, end)
            _insert(tree, lives, order, start, end)
            through = _outlived(tree, lives, order, start, end) if end > start + 1 else lower
            total += 0.5 * (lower + through)
            start = end
        partial[variant, team.lane] = total
