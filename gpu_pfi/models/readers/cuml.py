"""cuML's random forests and linear models, alone or behind the proxies of cuml.accel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, to_host
from gpu_pfi.data.conversion import as_array
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest, Form, Head, Linear
from gpu_pfi.models.readers import sklearn_linear, sklearn_trees
from gpu_pfi.models.readers.base import NO_PAIRS, Reader, require_fitted
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.recognition import exact_name, is_proxy

_LESS_OR_EQUAL = 3
"""Treelite's code for the comparison at a node."""


def _read_linear(model: Any, link: Callable[[Array], Array] = links.identity) -> Linear:
    require_fitted(model, "coef_")
    # They come in the container that the model was fitted on, which may have lost an axis.
    coefficients = to_host(as_array(model.coef_)).reshape(-1, model.n_features_in_)
    intercepts = to_host(as_array(model.intercept_)).ravel()
    dtype = coefficients.dtype.type  # cuML casts X to it.
    return Linear(
        weights=np.array(coefficients.T, np.float64, order="C"),
        base=np.broadcast_to(intercepts, len(coefficients)).astype(np.float64),
        head=Head(dtype, link, "margin"),
        encode=Encoding(dtype=dtype),
    )


def _read_logistic(model: Any) -> Linear:
    return _read_linear(model, links.sigmoid if _count_classes(model) == 2 else links.softmax)


def _read_linear_svc(model: Any) -> Linear:
    form = _read_linear(model)
    return replace(form, head=replace(form.head, second_class_at_zero=True))


def _count_classes(model: Any) -> int:
    require_fitted(model, "classes_")
    if len(model.classes_) < 2:
        raise Unsupported("the classifier knows one class only")
    return len(model.classes_)


def _read_forest(model: Any) -> Forest:
    """Read Treelite's arrays, since `as_sklearn` loses the dtype and refuses some criteria."""
    width = _count_classes(model) if hasattr(model, "classes_") else 1
    exported = model.as_treelite()
    header = exported.get_header_accessor().get_field
    if header("leaf_vector_shape").tolist() != [1, width]:
        raise Unsupported("the forest has several targets")
    is_mean = header("average_tree_output").all() and not header("base_scores").any()
    if not is_mean or header("postprocessor") not in ("identity", "identity_multiclass"):
        raise EngineFailure("the forest is not the mean of its trees")
    trees = [exported.get_tree_accessor(tree).get_field for tree in range(exported.num_tree)]

    def joined(field: str) -> HostArray:
        return np.concatenate([tree(field) for tree in trees])

    sizes = np.array([len(tree("cleft")) for tree in trees])
    if sizes.sum() >= 2**31:  # Nodes are numbered in int32.
        raise Unsupported("the forest has too many nodes")
    roots = (np.cumsum(sizes) - sizes).astype(np.int32)
    left, threshold = joined("cleft"), joined("threshold")
    is_leaf = left < 0
    if joined("has_categorical_split").any() or (joined("cmp")[~is_leaf] != _LESS_OR_EQUAL).any():
        raise EngineFailure("the forest has an unknown kind of split")
    values = np.zeros((len(left), width))
    values[is_leaf] = np.concatenate([_leaf_values(tree, width) for tree in trees])
    values = np.ascontiguousarray(values[:, 1:] if width == 2 else values)
    return Forest(
        roots=roots,
        first_output=np.zeros(len(trees), np.int32),
        column=np.where(is_leaf, -1, joined("split_index")).astype(np.int32),
        left=left + np.repeat(roots, sizes),
        right=joined("cright") + np.repeat(roots, sizes),
        threshold=threshold.astype(np.float64),
        missing_left=np.zeros(len(left), np.bool_),  # cuML refuses NaN.
        category_nodes=NO_PAIRS[0],
        category_codes=NO_PAIRS[1],
        leaf_values=values,
        base=np.zeros(values.shape[1]),
        divisor=float(len(trees)),
        head=Head(threshold.dtype.type, links.identity),
        encode=Encoding(dtype=threshold.dtype.type, absent=None),
    )


def _leaf_values(field: Callable[[str], HostArray], width: int) -> HostArray:
    """(leaves, width), for one tree."""
    is_leaf = field("cleft") < 0
    if width == 1:
        return field("leaf_value")[is_leaf, None]
    starts = field("leaf_vector_begin")[is_leaf, None].astype(np.intp)
    return np.asarray(field("leaf_vector")[starts + np.arange(width)])


def _read(reader: Reader, model: Any) -> Form:
    if is_proxy(model):
        if model._gpu is None:  # It has fallen back to scikit-learn's estimator.
            readers = sklearn_linear.READERS | sklearn_trees.READERS
            return readers[exact_name(model._cpu)](model._cpu)
        model = model._gpu
    if not is_instance(model, "cuml", "Base"):  # cuml.dask has classes of the same names.
        raise Unsupported(f"this {type(model).__name__} is not cuML's own for one GPU")
    return reader(model)


_REGRESSORS = "ElasticNet", "Lasso", "LinearRegression", "LinearSVR", "MBSGDRegressor", "Ridge"
_BY_CLASS: dict[str, Reader] = {
    **dict.fromkeys(_REGRESSORS, _read_linear),
    "LinearSVC": _read_linear_svc,
    "LogisticRegression": _read_logistic,
    "RandomForestClassifier": _read_forest,
    "RandomForestRegressor": _read_forest,
}
READERS: dict[str, Reader] = {
    f"cuml.{name}": partial(_read, reader) for name, reader in _BY_CLASS.items()
}
