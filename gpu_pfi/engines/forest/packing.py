"""Packs a flat forest for the kernels: thresholds become bins, and leaves become integers."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest
from gpu_pfi_kernels.forest.trees import COLUMN, LOW, RIGHT, SPAN, Trees, as_words, preorder


@dataclass(eq=False)
class Packed:
    """A forest as the kernels read it, on the host. Only its `cache` changes once it is made."""

    trees: Trees
    nodes: HostArray
    """int32 (nodes, 4): the same nodes, field by field."""

    columns: HostArray
    """The columns of X that the forest tests: those of the bin table."""

    cuts: HostArray
    first_cut: HostArray
    """As `search_trees` takes them."""

    scales: HostArray
    """As `to_margins` takes them."""

    n_channels: int

    depth: int
    """The most nodes on any path."""

    cache: dict[Any, Any] = field(default_factory=dict)
    """Its copies on devices and its compiled program, which later calls on other rows reuse."""

    @cached_property
    def category_jumps(self) -> int:
        """About how often category nodes change sides from one bin to the next."""
        return int(np.count_nonzero(self.trees.sets[1:] != self.trees.sets[:-1]))

    @cached_property
    def splits_on(self) -> HostArray:
        """How many nodes test each column."""
        return np.bincount(self.nodes[:, COLUMN] + 1, minlength=len(self.columns) + 1)[1:]

    @cached_property
    def category_columns(self) -> HostArray:
        return np.unique(self.nodes[self.nodes[:, SPAN] < 0, COLUMN])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.trees, self.nodes, self.cuts))


def pack(forest: Forest) -> Packed:
    """Order the trees by output and their nodes in preorder, then convert tests and leaves."""
    by_output = np.argsort(forest.first_output, kind="stable")
    forest = replace(
        forest, roots=forest.roots[by_output], first_output=forest.first_output[by_output]
    )
    order, tree, depth = _reachable(forest)
    column = forest.column[order]
    splits, leaves = np.flatnonzero(column >= 0), np.flatnonzero(column < 0)
    position = np.empty(len(forest.column), np.int32)
    position[order] = np.arange(len(order), dtype=np.int32)
    tested = np.bincount(column[splits], minlength=1) > 0
    tested[0] |= not len(splits)  # The kernels need a column even for a forest of bare leaves.

    nodes = np.zeros((len(order), 4), np.int32)
    nodes[:, COLUMN] = np.where(column < 0, -1, (np.cumsum(tested) - 1)[column])
    nodes[splits, RIGHT] = position[forest.right[order[splits]]]
    nodes[leaves, RIGHT] = np.arange(1, len(leaves) + 1)
    is_reachable = np.zeros(len(forest.column), bool)
    is_reachable[order] = True
    listed = is_reachable[forest.category_nodes]
    members = position[forest.category_nodes[listed]], forest.category_codes[listed]
    cuts, first_cut, sets = _bin_tests(forest, order, nodes, splits, members, int(tested.sum()))

    values, scales = _to_fixed_point(forest, forest.leaf_values[order[leaves]], tree[leaves])
    per_output = values.shape[1] // forest.leaf_values.shape[1]
    roots = np.append(position[forest.roots], np.int32(len(order)))
    first_channel = (forest.first_output * per_output).astype(np.int32)
    trees = Trees(as_words(nodes), sets, roots, first_channel, values)
    n_channels = len(scales) * per_output
    return Packed(trees, nodes, np.flatnonzero(tested), cuts, first_cut, scales, n_channels, depth)


def _reachable(forest: Forest) -> tuple[HostArray, HostArray, int]:
    """The nodes that a row can get to, in preorder; the tree of each; and the greatest depth."""
    if not len(forest.roots):
        raise Unsupported("it has no trees")
    if len(forest.column) >= 2**29:  # The nodes' four fields are numbered in int32.
        raise Unsupported("it has too many nodes")
    roots, left, right, column = (
        np.require(array, np.int32, ["C", "W"])  # One type needs only one compilation.
        for array in (forest.roots, forest.left, forest.right, forest.column)
    )
    order, tree = np.empty((2, len(column) + 1), np.int32)
    stack = np.empty((len(column) // 2 + 2, 2), np.int32)
    count, depth = preorder(roots, left, right, column, stack, order, tree)
    return order[:count], tree[:count], depth


def _bin_tests(
    forest: Forest,
    order: HostArray,
    nodes: HostArray,
    splits: HostArray,
    members: tuple[HostArray, HostArray],
    n_columns: int,
) -> tuple[HostArray, HostArray, HostArray]:
    """Write each split's LOW and SPAN to `nodes`, and return `cuts`, `first_cut` and the sets.

    `members` pairs each category node with each code that it sends left.
    """
    member_nodes, codes = members
    is_set = np.zeros(len(nodes), bool)
    is_set[member_nodes] = True
    ranges, set_nodes = splits[~is_set[splits]], np.flatnonzero(is_set)
    # Cuts on both sides of each listed category give it a bin of its own.
    columns = nodes[np.concatenate([ranges, member_nodes, member_nodes]), COLUMN]
    values = np.concatenate([forest.threshold[order[ranges]], codes - 0.5, codes + 0.5])
    if not len(splits):
        columns, values = np.zeros(1, np.int32), np.zeros(1)
    cuts, first_cut, cut = _distinct_by_column(columns, values, n_columns)
    n_bins = np.diff(first_cut) + 2  # The last bin is for missing values.

    low = cut[: len(ranges)] + 1
    nodes[ranges, LOW] = low
    nodes[ranges, SPAN] = n_bins[nodes[ranges, COLUMN]] - low - forest.missing_left[order[ranges]]

    ends = np.cumsum(n_bins[nodes[set_nodes, COLUMN]])
    if len(ends) and ends[-1] >= 2**31:
        raise Unsupported("its category splits are too many and too wide")
    sets = np.ones(ends[-1] if len(ends) else 1, np.uint8)
    nodes[set_nodes, LOW], nodes[set_nodes, SPAN] = ends - n_bins[nodes[set_nodes, COLUMN]], -1
    sets[nodes[member_nodes, LOW] + cut[len(ranges) + len(codes) :][: len(codes)]] = 0
    sets[ends - 1] = ~forest.missing_left[order[set_nodes]]
    return cuts, first_cut, sets


def _distinct_by_column(
    columns: HostArray, values: HostArray, n_columns: int
) -> tuple[HostArray, HostArray, HostArray]:
    """Each column's distinct values in order, where they start, and each value's place there."""
    order = np.argsort(values)
    order = order[np.argsort(columns[order].astype(np.min_scalar_type(n_columns)), kind="stable")]
    columns, values = columns[order], values[order]
    new = np.append(True, (columns[1:] != columns[:-1]) | (values[1:] != values[:-1]))
    first = np.searchsorted(columns[new], np.arange(n_columns + 1))
    place = np.empty(len(order), np.int64)
    place[order] = np.cumsum(new) - 1 - first[columns]
    return values[new], first, place


def _to_fixed_point(
    forest: Forest, leaves: HostArray, tree: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the leaves as int32, and each output's `scales`.

    An output's unit is the least power of two with which no sum over the trees can overflow. A
    second int32 holds the remainder in a finer unit, unless the first is exact or as precise as a
    float32 model's own margins. A forest is refused if even both would blur most of its leaves.
    """
    n_outputs, width = len(forest.base), leaves.shape[1]
    starts = np.searchsorted(tree, np.arange(len(forest.roots)))
    outputs = forest.first_output[:, None] + np.arange(width)

    def by_output(of_trees: HostArray) -> HostArray:
        return np.bincount(outputs.ravel(), of_trees.ravel(), n_outputs)

    sizes = np.abs(leaves)
    bound = by_output(np.maximum.reduceat(sizes, starts))
    if not np.isfinite(bound).all():
        raise Unsupported("its leaves are not finite")
    n_trees = len(forest.roots)
    # Rounding may add up to one unit for each tree.
    unit = np.ldexp(1.0, np.frexp(bound / (2**31 - 1 - n_trees))[1])
    scaled = leaves / unit[outputs][tree]
    parts = [np.rint(scaled)]
    fine = 0.0

    precise_enough = np.array_equal(scaled, parts[0])
    if forest.head.dtype == np.float32 and not precise_enough:
        # With the geometric mean, a few huge leaves do not pass for the size of all.
        logs = np.add.reduceat(np.log(np.maximum(sizes, 1e-30)), starts)
        usual = np.exp(logs / np.diff(starts, append=len(leaves))[:, None])
        margin = np.maximum(np.sqrt(by_output(usual**2)), np.abs(forest.base * forest.divisor))
        if forest.head.link in (links.sigmoid, links.softmax, links.exponential):
            margin = np.maximum(margin, forest.divisor)  # These links round a small margin away.
        precise_enough = bool((unit <= margin * np.finfo(np.float32).eps).all())
    if not precise_enough:
        fine = 2.0 ** (math.ceil(math.log2(n_trees)) - 31)
        parts.append(np.rint((scaled - parts[0]) / fine))
        # Each output needs its base, or most leaves of some tree, to keep 22 bits, which is
        # about the precision of a float32.
        coarse = (scaled != 0) & (np.abs(scaled) < 2**22 * fine)
        if coarse.any():
            votes = np.add.reduceat((scaled != 0) - 2 * coarse.astype(np.int32), starts)
            by_base = np.abs(forest.base * forest.divisor) >= 2**22 * fine * unit
            if not ((by_output(votes > 0) > 0) | by_base | (bound == 0)).all():
                raise Unsupported("a few of its leaves dwarf the others")

    values = np.zeros((len(leaves) + 1, width, len(parts)), np.int32)
    for number, part in enumerate(parts):
        values[1:, :, number] = part
    return values.reshape(len(values), -1), np.stack([unit, unit * fine, forest.base], axis=1)
