"""A model's flat form, walked plainly and compared with the model."""

from functools import cache

import numpy as np

from gpu_pfi.models.forms import Linear
from gpu_pfi.models.readers import read
from tests.support.tree_cases import CASES


@cache
def fitted(name, seed=0):
    return CASES[name](seed)


def leaves_reached(forest, values, node):
    """The leaf of each row, from `node` down."""
    if forest.column[node] < 0 or not len(values):
        return np.full(len(values), node)
    tested = values[:, forest.column[node]]
    listed = forest.category_codes[forest.category_nodes == node]
    left = np.isin(tested, listed) if len(listed) else tested <= forest.threshold[node]
    left[np.isnan(tested)] = forest.missing_left[node]
    leaves = np.empty(len(values), int)
    leaves[left] = leaves_reached(forest, values[left], forest.left[node])
    leaves[~left] = leaves_reached(forest, values[~left], forest.right[node])
    return leaves


def margins_of(form, X):
    values = form.encode(X, np.arange(X.shape[1]))
    assert values.dtype in (np.float32, np.float64)
    values = values.astype(np.float64)
    if isinstance(form, Linear):
        return (values @ form.weights + form.base).astype(form.head.dtype)
    total = np.zeros((len(values), len(form.base)))
    for root, first in zip(form.roots, form.first_output, strict=True):
        leaves = form.leaf_values[leaves_reached(form, values, root)]
        total[:, first : first + leaves.shape[1]] += leaves
    return (form.base + total / form.divisor).astype(form.head.dtype)


def labels_of(head, margins, linked):
    scores, middle = (margins, 0) if head.label_rule == "margin" else (linked, 0.5)
    if scores.shape[1] > 1:
        return scores.argmax(axis=1)
    return (scores >= middle if head.second_class_at_zero else scores > middle)[:, 0].astype(int)


def assert_predicts_like(model, X):
    form = read(model)
    margins = margins_of(form, X)
    linked = form.head.link(margins.T[None].copy())[0].T
    tolerance = 1e-5 if form.head.dtype == np.float32 else 1e-11

    def assert_same(ours, theirs):
        assert ours.dtype == theirs.dtype
        theirs = theirs.reshape(len(ours), -1)
        if ours.shape[1] == 1 and theirs.shape[1] == 2 and hasattr(model, "classes_"):
            theirs = theirs[:, 1:]
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)

    if hasattr(model, "classes_") and len(model.classes_):
        labels = np.asarray(model.classes_)[labels_of(form.head, margins, linked)]
        np.testing.assert_array_equal(labels, model.predict(X).ravel())
        if getattr(model, "objective", None) == "binary:logitraw":  # its predict_proba varies
            assert_same(linked, model.predict(X, output_margin=True))
        elif hasattr(model, "predict_proba"):
            assert_same(linked, model.predict_proba(X))
        if hasattr(model, "decision_function"):
            assert_same(margins, model.decision_function(X))
    elif not hasattr(model, "inplace_predict"):
        assert_same(linked, model.predict(X))
    elif "multi:softmax" in model.save_config():
        labels = labels_of(form.head, margins, linked)
        np.testing.assert_array_equal(labels, model.inplace_predict(X))
    else:
        assert_same(linked, model.inplace_predict(X))
