"""Fitted models as flat forms. Each family is a module with a table of the classes it reads."""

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
from gpu_pfi.models.readers.identity import Reader, exact_name

_READERS: dict[str, Reader] = {
    **catboost.READERS,
    **lightgbm.READERS,
    **sklearn_histogram.READERS,
    **sklearn_linear.READERS,
    **sklearn_trees.READERS,
    **xgboost.READERS,
}


def read(model: object) -> Forest | Linear:
    """The flat form of a fitted model. Raises `Unsupported` for any that is not known exactly."""
    reader = _READERS.get(exact_name(model))
    if reader is None:
        raise Unsupported(f"{type(model).__name__} is not a class that a fast engine reads")
    form = reader(model)
    terms = form.leaf_values if isinstance(form, Forest) else form.weights
    if not (np.isfinite(terms).all() and np.isfinite(form.base).all()):
        raise Unsupported("the model holds values that are not finite")
    if isinstance(form, Forest) and _mixes_kinds_of_split(form):
        raise Unsupported("the model splits one column both by category and by threshold")
    return form


def _mixes_kinds_of_split(forest: Forest) -> bool:
    if not len(forest.category_nodes):
        return False
    by_category = np.zeros(len(forest.column), np.bool_)
    by_category[forest.category_nodes] = True
    return bool(np.isin(forest.column[~by_category], forest.column[by_category]).any())
