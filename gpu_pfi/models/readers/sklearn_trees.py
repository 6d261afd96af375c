"""scikit-learn's decision trees, and the forests and gradient boosting built of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest, Head
from gpu_pfi.models.readers.base import NO_PAIRS, Reader, member_pairs, require_fitted, set_bits
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.readers.sklearn_common import TreeEncoding, link_of, ordinal_encoding
from gpu_pfi.models.recognition import exact_name

_TREES = (
    "sklearn.DecisionTreeRegressor",
    "sklearn.DecisionTreeClassifier",
    "sklearn.ExtraTreeRegressor",
    "sklearn.ExtraTreeClassifier",
)
_FORESTS = (
    "sklearn.RandomForestRegressor",
    "sklearn.RandomForestClassifier",
    "sklearn.ExtraTreesRegressor",
    "sklearn.ExtraTreesClassifier",
)
_CONSTANT_STRATEGIES = ("prior", "most_frequent", "constant", "mean", "median", "quantile")
_NUMERIC, _BITSET, _HASH = 0, 1, 2
"""The values of a node's `split_kind`."""

_MOST_CATEGORY_TESTS = 2**25
"""Splits times categories. The pairs take about 6 bytes for each."""


def _read_tree(model: Any) -> Forest:
    require_fitted(model, "tree_")
    return _read_average(model, [model])


def _read_forest(model: Any) -> Forest:
    require_fitted(model, "estimators_")
    return _read_average(model, model.estimators_)


def _read_average(model: Any, estimators: Sequence[Any]) -> Forest:
    trees = _plain_trees(estimators)
    if not hasattr(model, "classes_"):
        values = [tree.value[:, :, 0] for tree in trees]
    elif model.n_outputs_ > 1:
        if any(len(own) != 2 or (own != model.classes_[0]).any() for own in model.classes_):
            raise Unsupported("the classifier has several targets, not all of the same two classes")
        values = [tree.value[:, :, 1] for tree in trees]
    elif len(model.classes_) < 2:
        raise Unsupported("the classifier knows one class only")
    else:
        first_class = 1 if len(model.classes_) == 2 else 0
        values = [tree.value[:, 0, first_class:] for tree in trees]
    if len({value.shape[1] for value in values}) > 1:
        raise Unsupported("the forest's trees differ in their outputs")

    rules = {"dtype": np.float32, "allows_nan": estimators[0]._support_missing_values(None)}
    encode: Encoding
    if getattr(model, "is_categorical_", None) is None:
        encode = TreeEncoding(**rules)
    else:
        encode = ordinal_encoding(model, model._categorical_encoder, **rules)
    return Forest(
        **splits_of(trees, encode),
        first_output=np.zeros(len(trees), np.int32),
        leaf_values=np.concatenate(values),
        base=np.zeros(values[0].shape[1]),
        divisor=float(len(trees)),
        head=Head(np.float64, links.identity, multilabel=model.n_outputs_ > 1),
        encode=encode,
    )


def _read_gradient_boosting(model: Any) -> Forest:
    require_fitted(model, "estimators_")
    if not isinstance(model.init_, str) and not (
        exact_name(model.init_) in ("sklearn.DummyRegressor", "sklearn.DummyClassifier")
        and model.init_.strategy in _CONSTANT_STRATEGIES
    ):
        raise Unsupported("the model's `init` is not a constant")
    trees = _plain_trees(model.estimators_.ravel())
    leaf_values = np.concatenate([tree.value[:, 0] for tree in trees])
    leaf_values *= model.learning_rate
    encode = TreeEncoding(dtype=np.float32)
    return Forest(
        **splits_of(trees, encode),
        first_output=np.arange(len(trees), dtype=np.int32) % model.estimators_.shape[1],
        leaf_values=leaf_values,
        base=model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0],
        divisor=1.0,
        head=Head(np.float64, link_of(model._loss), "margin", second_class_at_zero=True),
        encode=encode,
    )


def _plain_trees(estimators: Sequence[Any]) -> list[Any]:
    if not len(estimators) or any(exact_name(tree) not in _TREES for tree in estimators):
        raise Unsupported("the model holds something other than scikit-learn's own trees")
    return [estimator.tree_ for estimator in estimators]


def splits_of(trees: list[Any], encode: Encoding) -> dict[str, Any]:
    """The fields of a `Forest` that route rows, each written once, straight from the trees."""
    tables = [tree.__getstate__()["nodes"] for tree in trees]
    sizes = np.array([len(table) for table in tables])
    if sizes.sum() >= 2**31:  # Nodes are numbered in int32.
        raise Unsupported("the forest has too many nodes")
    roots = (np.cumsum(sizes) - sizes).astype(np.int32)
    column, left, right = (np.empty(sizes.sum(), np.int32) for _ in range(3))
    threshold, missing_left = np.empty(sizes.sum()), np.empty(sizes.sum(), np.bool_)
    for root, table in zip(roots.tolist(), tables, strict=True):
        span = slice(root, root + len(table))
        column[span] = table["feature"]
        left[span] = table["left_child"]
        right[span] = table["right_child"]
        threshold[span] = table["threshold"]
        missing_left[span] = table["missing_go_to_left"]
    np.putmask(column, left < 0, -1)
    offsets = np.repeat(roots, sizes)
    left += offsets
    right += offsets
    category_nodes, category_codes = _category_pairs(tables, column, encode.trained_codes)
    return {
        "roots": roots,
        "column": column,
        "left": left,
        "right": right,
        "threshold": threshold,
        "missing_left": missing_left,
        "category_nodes": category_nodes,
        "category_codes": category_codes,
    }


def _category_pairs(
    tables: list[HostArray], column: HostArray, trained_codes: dict[int, dict[Any, int]]
) -> tuple[HostArray, HostArray]:
    if not trained_codes:
        return NO_PAIRS
    nodes_on = {position: np.flatnonzero(column == position) for position in trained_codes}
    if sum(len(nodes_on[at]) * len(trained_codes[at]) for at in nodes_on) > _MOST_CATEGORY_TESTS:
        raise Unsupported("the model has too many splits on too many categories")
    splits = np.concatenate([table[np.isin(table["feature"], list(nodes_on))] for table in tables])
    pairs = [
        member_pairs(nodes, _goes_left(splits[splits["feature"] == at], len(trained_codes[at])))
        for at, nodes in nodes_on.items()
    ]
    nodes, codes = map(np.concatenate, zip(*pairs, strict=True))
    return nodes, codes


def _goes_left(splits: HostArray, n_codes: int) -> HostArray:
    """bool (splits, codes)."""
    kind, words = splits["split_kind"], splits["left_cat_bitset"]
    if not np.isin(kind, (_NUMERIC, _BITSET, _HASH)).all():
        raise EngineFailure("the model has an unknown kind of split")
    codes = np.arange(n_codes, dtype=np.uint32)
    goes_left: HostArray = codes <= splits["threshold"][:, None]
    # A node's bitset has 256 bits.
    goes_left[kind == _BITSET] = set_bits(words[kind == _BITSET])[:, codes % 256]
    goes_left[kind == _HASH] = _lowbias32(words[kind == _HASH, :1] ^ codes) & 1
    return goes_left


def _lowbias32(keys: HostArray) -> HostArray:
    """The integer hash with which extra trees divide categories at random."""
    mixed = (keys ^ (keys >> 16)) * np.uint32(0x7FEB352D)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x846CA68B)
    return np.asarray(mixed ^ (mixed >> 16))


READERS: dict[str, Reader] = {
    **dict.fromkeys(_TREES, _read_tree),
    **dict.fromkeys(_FORESTS, _read_forest),
    "sklearn.GradientBoostingRegressor": _read_gradient_boosting,
    "sklearn.GradientBoostingClassifier": _read_gradient_boosting,
}
