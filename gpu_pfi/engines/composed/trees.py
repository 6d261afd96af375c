"""Bags and AdaBoost of single trees, read as one forest.

An engine, a copy of X and a check for each of fifty small trees would cost more than the trees do.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, on_gpu
from gpu_pfi.backend.devices import device_of
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest, Head
from gpu_pfi.models.readers import read
from gpu_pfi.models.readers.sklearn_common import TreeEncoding
from gpu_pfi.models.recognition import exact_class
from gpu_pfi_kernels.median import Leaves, weighted_median

_TREES = {
    f"{kind}Tree{task}" for kind in ("Decision", "Extra") for task in ("Regressor", "Classifier")
}

WORD_BITS = 30
"""The forest engine adds whole numbers below 2 ** 30 exactly, in one int32."""


def as_one_forest(model: Any) -> Forest | None:
    """None unless it is such an ensemble. Raises `Unsupported` as a reader does."""
    name = exact_class(model) or ""
    if not name.startswith(("Bagging", "AdaBoost")):
        return None
    estimators = model.estimators_
    if not all(exact_class(each) in _TREES and each.n_outputs_ == 1 for each in estimators):
        return None
    classes = getattr(model, "classes_", ())
    if any(len(getattr(each, "classes_", ())) != len(classes) for each in estimators):
        return None
    trees: list[Any] = [read(each) for each in estimators]
    if any(type(tree.encode) is not TreeEncoding for tree in trees):
        return None
    if name.startswith("Bagging"):
        trees = [
            replace(tree, column=np.where(tree.column < 0, -1, own[tree.column]).astype(np.int32))
            for tree, own in zip(trees, model.estimators_features_, strict=True)
        ]
        return replace(_joined(trees), divisor=float(model.n_estimators))
    forest = replace(_joined(trees), encode=TreeEncoding(dtype=np.float32))  # It refuses NaN.
    return _votes(model, forest) if len(classes) else _median(model, forest)


def _joined(trees: list[Forest]) -> Forest:
    sizes = [len(tree.column) for tree in trees]
    roots = (np.cumsum(sizes) - sizes).astype(np.int32)
    fields = "column", "left", "right", "threshold", "missing_left", "first_output", "leaf_values"
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(tree, name) for tree in trees]) for name in fields
    }
    for side in "left", "right":
        arrays[side] += np.repeat(roots, sizes)
    return replace(trees[0], roots=roots, **arrays)


def _tree_of_nodes(forest: Forest) -> HostArray:
    sizes = np.diff(forest.roots, append=len(forest.column))
    return np.repeat(np.arange(len(sizes)), sizes)


def _votes(model: Any, forest: Forest) -> Forest:
    """Each tree adds its weight to its class, and takes as much from the others together."""
    n_classes = len(model.classes_)
    labels = np.concatenate([each.tree_.value[:, 0].argmax(axis=1) for each in model.estimators_])
    votes = np.where(labels[:, None] == np.arange(n_classes), 1.0, -1 / (n_classes - 1))
    link = links.scaled(links.softmax, 1 / (n_classes - 1))
    if n_classes == 2:
        votes, link = votes[:, 1:] - votes[:, :1], links.sigmoid
    return replace(
        forest,
        leaf_values=votes * model.estimator_weights_[_tree_of_nodes(forest), None],
        divisor=float(model.estimator_weights_.sum()),
        head=Head(np.float64, link, "margin"),
    )


def _median(model: Any, forest: Forest) -> Forest | None:
    """A median is no sum. But each tree can add its leaf's number to a few bits of its own in a
    margin, from which the link finds the leaves again."""
    n_trees, tree, is_leaf = len(forest.roots), _tree_of_nodes(forest), forest.column < 0
    weights = model.estimator_weights_[:n_trees]
    if not weights.sum() > 0 or weights.min() < 0:
        return None
    counts = np.bincount(tree[is_leaf])
    bits = max(int(counts.max() - 1).bit_length(), 1)
    word, field = np.divmod(np.arange(n_trees), WORD_BITS // bits)
    firsts = np.cumsum(counts) - counts
    numbers = np.where(is_leaf, np.cumsum(is_leaf) - 1 - firsts[tree], 0)
    # Whole weights give the same sums in any order.
    whole = np.rint(weights / weights.sum() * 2.0**60).astype(np.int64)
    values = forest.leaf_values[is_leaf, 0]
    order = np.argsort(values)
    fields = np.stack([word[tree], bits * field[tree], numbers, whole[tree]], axis=1)[is_leaf]
    arrays = values[order], fields[order], np.argsort(order), firsts
    sizes = (int(whole.sum()) + 1) // 2, bits, WORD_BITS // bits

    def link(margins: Array) -> Array:
        device = device_of(margins.device.id if on_gpu(margins) else None)
        n_variants, _, n_rows = margins.shape
        medians = device.xp.empty((n_variants, 1, n_rows))
        leaves = Leaves._make([*map(device.put, arrays), *sizes])
        device.run_threads(weighted_median, n_rows, leaves, device.put(margins), medians)
        return medians

    return replace(
        forest,
        first_output=word.astype(np.int32),
        leaf_values=(numbers << (bits * field)[tree]).astype(np.float64)[:, None],
        base=np.zeros(word[-1] + 1),
        head=Head(np.float64, link),
    )
