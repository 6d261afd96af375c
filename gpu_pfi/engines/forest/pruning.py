"""Cuts a forest down to the nodes through which some columns can change a prediction."""

from dataclasses import replace

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest.trees import COLUMN, RIGHT, as_words

NODE_BYTES = 64
"""What pruning takes for each node, beside the forest that it returns."""


def pruned(packed: Packed, columns: HostArray) -> Packed:
    """The splits on these columns, with all that is above and below them. Any other subtree
    becomes a leaf of 0.

    A row that gets to such a subtree does so whatever its bins in these columns. So changing those
    bins moves its sums by the very same integers here as in the whole forest.
    """
    nodes, trees = packed.nodes, packed.trees
    tests, is_split = np.isin(nodes[:, COLUMN], columns), nodes[:, COLUMN] >= 0
    # In preorder a subtree is one stretch, which ends at the leaf that right children lead to.
    last = np.where(is_split, nodes[:, RIGHT], np.arange(len(nodes), dtype=np.int32))
    for _ in range(packed.depth.bit_length()):
        last = last[last]
    so_far = np.cumsum(tests, dtype=np.int32)
    is_below = np.maximum.accumulate(np.where(tests, last, -1)) >= np.arange(len(nodes))
    matters = is_below | (so_far[last] > so_far)

    kept, parents = matters.copy(), np.flatnonzero(matters & is_split)
    kept[parents + 1] = kept[nodes[parents, RIGHT]] = True
    # The kernels expect a tree for each channel.
    kept[trees.roots[np.unique(trees.first_channel, return_index=True)[1]]] = True
    place = np.cumsum(kept, dtype=np.int32) - 1
    small = nodes[kept]
    small[place[parents], RIGHT] = place[nodes[parents, RIGHT]]
    small[~matters[kept]] = -1, 0, 0, 0
    has_tree = kept[trees.roots[:-1]]
    trees = trees._replace(
        nodes=as_words(small),
        roots=np.append(place[trees.roots[:-1][has_tree]], np.int32(len(small))),
        first_channel=trees.first_channel[has_tree],
    )
    return replace(packed, trees=trees, nodes=small, cache={})
