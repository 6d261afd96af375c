"""Fitted models as the flat forms that the fast engines run.

To add a family of models, write one module in this folder and put its name in `_FAMILIES`. The
module holds a table from each class to a function that returns a `Forest` or a `Linear`, both
described in `models/forms.py`. A class goes by its top-level package alone, as `sklearn.Ridge`::

    def _read(model: Any) -> Linear:
        require_fitted(model, "slopes_")
        head = Head(np.float64, links.identity)
        return Linear(model.slopes_[:, None], np.zeros(1), head, Encoding(dtype=np.float64))

    READERS: dict[str, Reader] = {"library.LineRegressor": _read}

A reader does not import its library, and raises `Unsupported` for any setting that it does not
know. Nothing else changes: the model is called through its `predict`, `predict_proba` or
`decision_function`, and each run checks the form against those.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.data.conversion import Names
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models.forms import Forest, Form, Linear
from gpu_pfi.models.pipelines.known import steps_of
from gpu_pfi.models.readers.base import Reader
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.recognition import exact_name

_FAMILIES = (
    "catboost",
    "cuml",
    "lightgbm",
    "sklearn_histogram",
    "sklearn_kernels",
    "sklearn_linear",
    "sklearn_networks",
    "sklearn_trees",
    "sksurv",
    "xgboost",
)
_READERS: dict[str, Reader] = {
    name: reader
    for family in _FAMILIES
    for name, reader in import_module(f"{__name__}.{family}").READERS.items()
}


def read(model: object, whole: object = None, names: Sequence[Hashable] = range(0)) -> Form:
    """The flat form of a fitted model. Raises `Unsupported` for any that is not known exactly.

    `whole` is the model itself or the pipeline that ends in it, and `names` are those of the
    columns that `whole` is given, or a range for an array.
    """
    reader = _READERS.get(exact_name(model))
    if reader is None:
        if is_instance(model, "sklearn.pipeline", "Pipeline"):
            raise Unsupported(f"{exact_name(model)} may run its steps in its own way")
        raise Unsupported(f"{type(model).__name__} is not a class that a fast engine reads")
    form = reader(model)
    if not isinstance(form, Forest | Linear):
        return form
    terms = form.leaf_values if isinstance(form, Forest) else form.weights
    if not (np.isfinite(terms).all() and np.isfinite(form.base).all()):
        raise Unsupported("the model holds values that are not finite")
    if isinstance(form, Linear):
        if form.weights.shape[1:] != form.base.shape:
            raise EngineFailure(f"its weights have shape {terms.shape}, not (columns, outputs)")
        return form
    if _mixes_kinds_of_split(form):
        raise Unsupported("the model splits one column both by category and by threshold")
    if isinstance(form.encode, Encoding) and form.encode.locate is not None:
        form = _with_columns_located(form, form.encode, _last_step_names(whole, names))
    return _without_nan_thresholds(form)


def _without_nan_thresholds(forest: Forest) -> Forest:
    """Replace NaN thresholds, which cannot be sorted into bins.

    No value is <= NaN and every value is <= infinity, so infinity serves with the sides swapped.
    """
    swapped = np.isnan(forest.threshold) & (forest.column >= 0)
    swapped[forest.category_nodes] = False
    if not swapped.any():
        return forest
    return replace(
        forest,
        left=np.where(swapped, forest.right, forest.left),
        right=np.where(swapped, forest.left, forest.right),
        threshold=np.where(swapped, np.inf, forest.threshold),
        missing_left=forest.missing_left ^ swapped,
    )


def _mixes_kinds_of_split(forest: Forest) -> bool:
    if not len(forest.category_nodes):
        return False
    by_category = np.zeros(len(forest.column), np.bool_)
    by_category[forest.category_nodes] = True
    return bool(np.isin(forest.column[~by_category], forest.column[by_category]).any())


def _last_step_names(model: Any, names: Sequence[Hashable]) -> Names:
    """The names of the columns that a model's last step should get, if X has these."""
    for _, step in reversed(steps_of(model)[:-1]):
        if hasattr(step, "get_feature_names_out"):
            return list(step.get_feature_names_out())
    return None if isinstance(names, range) else names


def _with_columns_located(forest: Forest, encode: Encoding, names: Names) -> Forest:
    """The forest with each split on the column of X in which the model finds its feature.

    `names` are what the model should get. The encoder refuses rows whose columns lie elsewhere.
    """
    assert encode.locate is not None
    try:
        positions = encode.locate(names)
    except Unsupported:  # A step can name its columns and still hand on an array.
        positions = encode.locate(None)
    column = np.where(forest.column < 0, -1, positions[forest.column]).astype(np.int32)
    return replace(forest, column=column, encode=replace(encode, positions=positions))
