"""Which rows each tree of a bag saw, and whether the rows given can be those that it was fitted on.

A forest can draw its samples again, but keeps no data. What it keeps is how many rows ended in each
leaf, and their targets' mean. The rows given must bring all trees to the same figures.
"""

from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.backend.threads import do_all
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import check_labels
from gpu_pfi.models.bags import Bag

WORTH_THREADS = 2000
"""In rows. With fewer, a tree's work is mostly Python's."""


def find_unseen(bag: Bag, data: Dataset) -> HostArray:
    """bool (rows, trees). Raises ValueError unless these can be the training rows, in order."""
    fitted, n_rows = bag.fitted, data.n_rows
    if n_rows != fitted._n_samples:
        raise _refusal(f"X has {n_rows:,} rows, and forest was fitted on {fitted._n_samples:,}")
    samples = fitted.estimators_samples_
    if len(samples) != len(fitted.estimators_):
        raise ValueError(
            "forest was grown with warm_start, and has forgotten which rows its earlier trees saw. "
            "Fit it in one call."
        )
    inputs, targets = bag.inputs(data.table_on_host().view(slice(0, n_rows))), _targets(bag, data)
    unseen = np.empty((len(samples), n_rows), np.bool_)

    def check_tree(number: int) -> None:
        counts = np.bincount(samples[number], minlength=n_rows)
        unseen[number] = counts == 0
        rows = np.flatnonzero(~unseen[number])
        estimator, leaves = fitted.estimators_[number], bag.leaves(number, inputs, rows)
        if not _holds_rows(estimator.tree_, leaves):
            fault = f"X does not fill the leaves of tree {number} as its training rows did"
            if np.isnan(inputs.sum()):
                fault += ", which scikit-learn before 1.8 also miscounts where values are missing"
            raise _refusal(fault)
        if not _holds_targets(estimator, leaves, counts[rows], targets[rows]):
            raise _refusal(f"X and y do not give tree {number} the values that it was fitted to")

    n_threads = data.options.n_threads if n_rows > WORTH_THREADS else 1
    do_all(check_tree, range(len(samples)), Device(), n_threads)
    if not unseen.any():
        raise ValueError(
            "Every tree of forest saw every row, so none is out of bag. Fit it with "
            "bootstrap=True, or pass held-out rows to permutation_importance."
        )
    return unseen.T


def _refusal(fault: str) -> ValueError:
    return ValueError(
        f"{fault}. oob_importance needs the very X and y that forest was fitted on, in the same "
        "order; n_samples scores fewer of them. For other rows, use permutation_importance."
    )


def _targets(bag: Bag, data: Dataset) -> HostArray:
    """(rows, targets): float64 values, or the positions of classes."""
    classes = getattr(bag.fitted, "classes_", None)
    data.row_data.check_complete()
    if classes is not None:
        check_labels(data.labels(), classes)
    targets = to_host(data.targets(classes, Device()).truth).T
    if targets.shape[1] != (n_outputs := bag.fitted.estimators_[0].n_outputs_):
        raise _refusal(f"y has {targets.shape[1]} column(s), and forest was fitted on {n_outputs}")
    return targets


def _holds_rows(tree: Any, leaves: HostArray) -> bool:
    """A tree counts each of its rows once, and those of weight 0 not at all."""
    lacking = tree.n_node_samples - np.bincount(leaves, minlength=tree.node_count)
    return not lacking[tree.children_left < 0].max() > 0


def _holds_targets(estimator: Any, leaves: HostArray, counts: HostArray, y: HostArray) -> bool:
    """`counts` says how often each of a tree's rows was drawn."""
    tree, classifies = estimator.tree_, hasattr(estimator, "classes_")
    drawn = np.bincount(leaves, counts)[leaves]
    is_unweighted = np.array_equal(drawn, tree.weighted_n_node_samples[leaves])
    rounding = 4 * counts.sum() * np.finfo(float).eps * (1 if classifies else abs(y).max(axis=0))
    if is_unweighted and tree.node_count > 1 and estimator.criterion != "absolute_error":
        # Each tree weighs the rows in its own way, so the roots' means together show any change.
        n_classes = tree.value.shape[2]
        sums = np.bincount(y[:, 0], counts, n_classes) if classifies else counts @ y
        return bool((abs(sums / counts.sum() - tree.value[0].ravel()) <= rounding).all())
    if estimator.monotonic_cst is not None:  # It moves the leaves' values.
        return True
    # Under any weights, and as a median, a leaf's value lies among its rows' targets.
    is_leaf = tree.children_left < 0
    if classifies:
        present = np.zeros(tree.value[:, 0].shape, np.bool_)
        present[leaves, y[:, 0]] = True
        return not (tree.value[:, 0] * ~present)[is_leaf].any()
    errors = y - tree.value[leaves, :, 0]
    return all(
        np.bincount(leaves[side], minlength=tree.node_count)[is_leaf].all()
        for sides in (errors <= rounding, errors >= -rounding)
        for side in sides.T
    )
