"""CatBoost's regressors and classifiers."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Encoder, Forest, Form, Head
from gpu_pfi.models.readers.base import Reader
from gpu_pfi.models.readers.catboost.binary import Feature, StoredModel, parse
from gpu_pfi.models.readers.catboost.counters import CounterTrees, SymmetricTrees, tests_and_tables
from gpu_pfi.models.readers.catboost.encoding import BinsAndHashes, NumericEncoding, locate

_CLASSIFIER_LINKS: dict[str, Callable[[Array], Array]] = {
    "Logloss": links.sigmoid,
    "CrossEntropy": links.sigmoid,
    "MultiClass": links.softmax,
    "MultiClassOneVsAll": links.sigmoid,
}
_REGRESSOR_LINKS: dict[str, Callable[[Array], Array]] = {
    "RawFormulaVal": links.identity,
    "Exponent": links.exponential,
}


def head_of(model: Any) -> Head:
    """The plain class and the ranker predict their margins, unless they have classes."""
    if is_instance(model, "catboost", "CatBoostRegressor"):
        prediction_type = model._get_default_prediction_type()
        if prediction_type not in _REGRESSOR_LINKS:
            raise Unsupported(f"the model predicts {prediction_type}")
        return Head(np.float64, _REGRESSOR_LINKS[prediction_type], "margin")
    if not len(model.classes_):
        return Head(np.float64, links.identity)
    parameters = json.loads(model.get_metadata().get("params", "{}"))
    loss = parameters.get("loss_function", {}).get("type")
    if loss not in _CLASSIFIER_LINKS:
        raise Unsupported(f"the loss is {loss}")
    if not loss.startswith("Multi") and model._object._get_binclass_probability_threshold() != 0.5:
        raise Unsupported("the classifier has its own probability threshold")
    return Head(np.float64, _CLASSIFIER_LINKS[loss], "margin")


def _read_regressor(model: Any) -> Form:
    return _read(model, _stored(model))


def _read_classifier(model: Any) -> Form:
    stored = _stored(model)
    form = _read(model, stored)
    if len(model.classes_) != max(stored.leaves.shape[1], 2):
        raise Unsupported("the classifier's outputs are not its classes")
    return form


def _stored(model: Any) -> StoredModel:
    if not model.is_fitted():
        raise Unsupported(f"the {type(model).__name__} is not fitted")
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise Unsupported("the model has text or embedding features")
    stored = parse(model._serialize_model())
    if not len(stored.sizes):
        raise Unsupported("the model has no trees")
    for borders in (each.borders for each in stored.floats):
        if borders is not None and not (borders == np.sort(borders)).all():
            raise Unsupported("the model has borders that are NaN or out of order")
    return stored


def _read(model: Any, stored: StoredModel) -> Form:
    head, (scale, bias) = head_of(model), model.get_scale_and_bias()
    stored = stored._replace(leaves=stored.leaves * scale)
    base = np.broadcast_to(bias or 0, stored.leaves.shape[1]).astype(np.float64)
    if not (np.isfinite(stored.leaves).all() and np.isfinite(base).all()):
        raise Unsupported("the model holds values that are not finite")
    every = stored.floats + stored.categories
    features = [feature for feature in every if feature.is_used] or every[:1]
    tests, tables = tests_and_tables(stored, features)
    if not stored.categories:
        return _on_borders(_forest(stored, tests, base, head, _numeric(features)), features)
    encode = BinsAndHashes(features, frozenset(each.position for each in stored.categories))
    if len(stored.steps):
        return CounterTrees(_forest(stored, tests, base, head, encode), tables, base, head, encode)
    trees = SymmetricTrees(tests[stored.splits], stored.sizes.copy(), stored.leaves)
    return CounterTrees(trees, tables, base, head, encode)


def _numeric(features: list[Feature]) -> Encoder:
    return NumericEncoding(
        dtype=np.float32, allows_nan=True, allows_infinity=True, locate=partial(locate, features)
    )


def _forest(
    stored: StoredModel, tests: HostArray, base: HostArray, head: Head, encode: Encoder
) -> Forest:
    """The trees, on bins and hashes. A row that passes a test goes to the second child."""
    roots, split, first, second, leaf = (_nodes if len(stored.steps) else _heaps)(stored)
    # A last, unused test gives the leaves something to point at.
    column, low, high = np.vstack([tests, [-1, 0, 1]]).T[:, split]
    is_one_hot = (low == high) & (column >= 0)
    leaf_values = np.zeros((len(split), len(base)))
    leaf_values[split < 0] = stored.leaves[leaf]
    return Forest(
        roots=roots.astype(np.int32),
        first_output=np.zeros(len(roots), np.int32),
        column=column.astype(np.int32),
        left=np.where(is_one_hot, second, first).astype(np.int32),
        right=np.where(is_one_hot, first, second).astype(np.int32),
        threshold=low - 1.0,
        missing_left=np.zeros(len(split), np.bool_),
        category_nodes=np.flatnonzero(is_one_hot).astype(np.int32),
        category_codes=low[is_one_hot].astype(np.int64),
        leaf_values=leaf_values,
        base=base,
        divisor=1.0,
        head=head,
        encode=encode,
    )


def _heaps(stored: StoredModel) -> tuple[HostArray, ...]:
    """The roots, each node's split (-1 for a leaf) and children, and the leaves' numbers.

    Each symmetric tree becomes a heap. Its root tests the last split, the highest bit of a leaf's
    number, so that the leaves lie in the order of their numbers.
    """
    depths = stored.sizes.astype(np.int64)
    sizes = 2 ** (depths + 1) - 1
    roots = np.cumsum(sizes) - sizes
    offsets = np.repeat(roots, sizes)
    in_tree = np.arange(sizes.sum()) - offsets
    level = np.frexp(in_tree + 1)[1] - 1
    is_leaf = level == np.repeat(depths, sizes)
    place = np.where(is_leaf, -1, np.repeat(np.cumsum(depths), sizes) - 1 - level)
    first = offsets + 2 * in_tree + 1
    return roots, np.append(stored.splits, -1)[place], first, first + 1, np.arange(is_leaf.sum())


def _nodes(stored: StoredModel) -> tuple[HostArray, ...]:
    """The same for other trees. A split's own leaf becomes a further node."""
    steps = stored.steps
    is_leaf = ~steps.any(axis=1)
    has_leaf = ~is_leaf & ~steps.all(axis=1)
    further = len(steps) + np.cumsum(has_leaf) - 1
    children = np.where(steps > 0, np.arange(len(steps))[:, None] + steps, further[:, None])
    inner = np.column_stack([np.where(is_leaf, -1, stored.splits), children])
    split, first, second = np.vstack([inner, np.full((has_leaf.sum(), 3), -1)]).T
    leaf = np.concatenate([stored.leaf_of_node[is_leaf], stored.leaf_of_node[has_leaf]])
    return np.cumsum(stored.sizes) - stored.sizes, split, first, second, leaf


def _on_borders(forest: Forest, features: list[Feature]) -> Forest:
    """With no categories, the trees can test the user's numbers themselves."""
    borders = [feature.borders for feature in features if feature.borders is not None]
    starts = np.cumsum([0, *map(len, borders)])
    at = np.where(forest.column < 0, -1, starts[forest.column] + forest.threshold.astype(np.int64))
    threshold = np.concatenate([*borders, [0]])[at].astype(np.float64)
    # CatBoost takes NaN for an infinity.
    nan_is_high = np.array([feature.nan_is_high for feature in features])[forest.column]
    return replace(forest, threshold=threshold, missing_left=~nan_is_high | (threshold == np.inf))


READERS: dict[str, Reader] = {
    "catboost.CatBoostRegressor": _read_regressor,
    "catboost.CatBoostRanker": _read_regressor,
    "catboost.CatBoostClassifier": _read_classifier,
}
