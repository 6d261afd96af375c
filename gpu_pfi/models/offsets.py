"""A booster's margins with an offset for each row, as its own library has them in training.

XGBoost's `base_margin` takes the place of the model's intercept. LightGBM's `init_score` and
CatBoost's `baseline` are added to all that the model has. Each comes before the link.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, to_host
from gpu_pfi.data.conversion import frame_library, without_tensor
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.adapters import adapt
from gpu_pfi.models.adapters.declared import Declared
from gpu_pfi.models.adapters.xgboost import XGBoostModel
from gpu_pfi.models.base import Model
from gpu_pfi.models.forms import Head, Linear
from gpu_pfi.models.pipelines import Transform, transform_of
from gpu_pfi.models.pipelines.known import Step, steps_of
from gpu_pfi.models.readers import catboost, lightgbm, xgboost
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.recognition import predicts_as_shipped

Margins: TypeAlias = Callable[[Any, HostArray | None], Array]
"""`margins(X, offset)`, of shape (rows, outputs) or (rows,). With None they are the model's own."""


class Booster(NamedTuple):
    """A model that takes an offset. It predicts `head` of `margins(transform(X), offset)`."""

    transform: Transform
    last: Model
    margins: Margins
    head: Head
    n_outputs: int


def as_booster(model: Model) -> Booster:
    """Raises ValueError for a model that takes no offset."""
    *steps, (_, fitted) = steps_of(model.original) or [Step("", model.original)]
    last = model if fitted is model.original else adapt(fitted)
    try:
        margins, head, n_outputs = _of_library(last.inner if isinstance(last, Declared) else last)
        # A `Predictor` may give the margins another link.
        bare = Linear(np.empty((0, n_outputs)), np.zeros(n_outputs), head, Encoding(dtype=float))
        head = last.complete_form(bare).head
    except Unsupported as reason:
        raise refusal(str(reason)) from None
    return Booster(transform_of(steps, copies=False), last, margins, head, n_outputs)


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"offset cannot be given to this model: {reason}. Make the offset a column of X instead, "
        "pass a gpu_pfi.Predictor whose function applies it, and leave that column out of features."
    )


def check_offset(model: Model, offset: Array) -> None:
    *_, head, n_outputs = as_booster(model)
    if offset.shape[1] != n_outputs:
        each = "one number for each row" if n_outputs == 1 else "a column for each class or target"
        raise ValueError(
            f"offset has {offset.shape[1]} column(s), but the model has {n_outputs} margin(s) for "
            f"each row. Pass {each}, as in training."
        )
    ends = np.column_stack([to_host(offset.min(axis=0)), to_host(offset.max(axis=0))])
    with np.errstate(all="ignore"):
        overflows = not np.isfinite(head.link(ends[None].astype(head.dtype))).all()
    if overflows:
        raise ValueError(
            f"offset reaches {abs(ends).max():g}, which makes the model predict infinity. It is a "
            "margin, which comes before the link: for an exposure, pass its logarithm."
        )


def _of_library(model: Model) -> tuple[Margins, Head, int]:
    fitted = model.original
    is_xgboost = is_instance(fitted, "xgboost", "Booster", "XGBModel")
    is_lightgbm = is_instance(fitted, "lightgbm", "Booster", "LGBMModel")
    if not (is_xgboost or is_lightgbm or is_instance(fitted, "catboost", "CatBoost")):
        raise Unsupported(
            "only the models of XGBoost, LightGBM and CatBoost take one, alone or at the end of a "
            f"pipeline, and this is a {type(fitted).__name__}"
        )
    if not predicts_as_shipped(fitted):
        raise Unsupported(f"this {type(fitted).__name__} predicts in its own way")
    if is_xgboost:
        return _of_xgboost(model)
    if is_lightgbm:
        return partial(_added, _lightgbm_margins, fitted), *lightgbm.head_for_offset(fitted)
    n_outputs = len(fitted.get_leaf_values()) // max(int(fitted.get_tree_leaf_counts().sum()), 1)
    return partial(_added, _catboost_margins, fitted), catboost.head_of(fitted), n_outputs


def _of_xgboost(model: Model) -> tuple[Margins, Head, int]:
    fitted = model.original
    booster = fitted.get_booster() if is_instance(fitted, "xgboost", "XGBModel") else fitted
    saved = json.loads(booster.save_config())
    objective, sizes = saved["learner"]["objective"], saved["learner"]["learner_model_param"]
    n_outputs = max(int(sizes["num_class"]), int(sizes["num_target"]))
    head = xgboost.head_of(objective["name"], n_outputs, tuple(saved["version"]))
    head = replace(head, multilabel=model.multilabel)
    if isinstance(model, XGBoostModel):
        return model.margins, head, n_outputs
    return partial(_without_qid, XGBoostModel(fitted).margins), head, n_outputs


def _without_qid(margins: Margins, X: Any, offset: HostArray | None) -> Array:
    """A ranker drops this column of a frame."""
    has_qid = frame_library(X) in ("pandas", "cudf") and "qid" in X.columns
    return margins(X.drop(columns="qid") if has_qid else X, offset)


def _added(own: Callable[[Any, Any], Any], fitted: Any, X: Any, offset: HostArray | None) -> Array:
    margins = np.asarray(own(fitted, without_tensor(X)))
    return margins if offset is None else margins.reshape(offset.shape) + offset


def _lightgbm_margins(fitted: Any, X: Any) -> Any:
    return fitted.predict(X, raw_score=True)


def _catboost_margins(fitted: Any, X: Any) -> Any:
    X = X.view() if isinstance(X, np.ndarray) else X  # It would leave some arrays read-only.
    return sys.modules["catboost"].CatBoost.predict(fitted, X, "RawFormulaVal")
