"""Fitted models as flat forms. Each family is a module with a table of the classes it reads."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.readers import (
    catboost,
    lightgbm,
    sklearn_histogram,
    sklearn_linear,
    sklearn_trees,
    xgboost,
)
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.readers.identity import Reader, exact_name
from gpu_pfi.models.readers.naming import last_step_names, placed

_READERS: dict[str, Reader] = {
    **catboost.READERS,
    **lightgbm.READERS,
    **sklearn_histogram.READERS,
    **sklearn_linear.READERS,
    **sklearn_trees.READERS,
    **xgboost.READERS,
}


def read(
    model: object, whole: object = None, names: Sequence[Hashable] = range(0)
) -> Forest | Linear:
    """The flat form of a fitted model. Raises `Unsupported` for any that is not known exactly.

    `whole` is the model itself or the pipeline that ends in it, and `names` are those of the
    columns that `whole` is given, or a range for an array.
    """
    reader = _READERS.get(exact_name(model))
    if reader is None:
        raise Unsupported(f"{type(model).__name__} is not a class that a fast engine reads")
    form = reader(model)
    terms = form.leaf_values if isinstance(form, Forest) else form.weights
    if not (np.isfinite(terms).all() and np.isfinite(form.base).all()):
        raise Unsupported("the model holds values that are not finite")
    if isinstance(form, Linear):
        return form
    if _mixes_kinds_of_split(form):
        raise Unsupported("the model splits one column both by category and by threshold")
    if isinstance(form.encode, Encoding) and form.encode.locate is not None:
        form = placed(form, form.encode, last_step_names(whole, names))
    return _without_nan_thresholds(form)


def _without_nan_thresholds(forest: Forest) -> Forest:
    """No value is <= NaN, but bins need an order. All are <= infinity, so the sides swap."""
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
