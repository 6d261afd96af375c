"""Importance on a forest's own training rows."""

from dataclasses import replace
from typing import Any, Unpack, cast, overload

import numpy as np

from gpu_pfi.evaluator import OneMetric, SeveralMetrics, evaluator_of, prepare
from gpu_pfi.execution.setup import parse_model
from gpu_pfi.models import adapt
from gpu_pfi.models.bags import checked_bag
from gpu_pfi.models.training_rows import find_unseen
from gpu_pfi.options import OptionKeywords, OptionsButMetric
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.choice import sampled


@overload
def oob_importance(
    forest: Any, X: Any, y: Any, *, metric: OneMetric = "auto", **options: Unpack[OptionsButMetric]
) -> Result: ...


@overload
def oob_importance(
    forest: Any, X: Any, y: Any, *, metric: SeveralMetrics, **options: Unpack[OptionsButMetric]
) -> Comparison: ...


def oob_importance(
    forest: Any, X: Any, y: Any, *, metric: Any = "auto", **options: Any
) -> Result | Comparison:
    """Importance on the training rows, each predicted by the trees that did not see it.

    It needs no held-out rows. In a forest of few trees, some rows were seen by all. Those are left
    out, and `result.rows` lists the others; `oob_score_` counts them as predictions of 0.

    Parameters
    ----------
    forest
        A fitted RandomForest, ExtraTrees or Bagging of trees from scikit-learn, or a pipeline or
        search that ends in one. Its trees must be fitted on samples of the rows, as with
        `bootstrap=True`. It need not have `oob_score=True`.
    X, y
        The rows that it was fitted on, in the same order. They are checked against what each tree
        records of its training, and any others are refused.
    metric
        As in `permutation_importance`, but not a scorer that calls the model. "auto" is that of
        the forest's `oob_score_`, which is then the baseline: "r2" or "accuracy".
    **options
        Those of `permutation_importance`, except `offset` and `clusters`. Rows count equally, as in
        `oob_score_`, unless `sample_weight` is given here too. With several rows for each customer
        or the like, use `cv_importance`: a tree that missed one row has seen the others.

    Returns
    -------
    Result, or a Comparison where `metric` is a list or a dict.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> forest = RandomForestRegressor(40, oob_score=True, random_state=0).fit(X, X[:, 1])
    >>> result = oob_importance(forest, X, X[:, 1], seed=0)
    >>> bool(np.isclose(result.baseline, forest.oob_score_)), int(result.importances_mean.argmax())
    (True, 1)
    """
    model = adapt(forest)
    bag = checked_bag(model)
    if options.get("offset") is not None:
        raise ValueError("offset does not go with oob_importance: forests take none. Leave it out.")
    if options.get("clusters") is not None:
        raise ValueError(
            "clusters does not go with oob_importance: a tree that did not see a row has seen "
            "others of its cluster, so any feature that tells clusters apart would seem to matter. "
            "Use cv_importance, whose folds keep clusters whole."
        )
    if isinstance(metric, str) and metric.lower() == "auto" and options.get("pos_label") is None:
        if callable(bag.fitted.oob_score):
            raise ValueError(
                "metric='auto' cannot tell whether more is better for forest's own oob_score. Pass "
                "metric=gpu_pfi.Metric(forest.oob_score, greater_is_better=...), or a name."
            )
        metric = "r2" if model.classes is None else "accuracy"
    data = prepare(X, y, cast(OptionKeywords, options | {"metric": metric}))
    parsed, unseen = parse_model(model, data), find_unseen(bag, data)
    data = replace(data, row_data=replace(data.row_data, unseen=unseen))
    kept = np.flatnonzero(unseen.any(axis=1))
    if len(kept) == data.n_rows:
        return evaluator_of(sampled(data))(parsed)
    data = sampled(data.take(kept))
    return evaluator_of(replace(data, rows=kept if data.rows is None else kept[data.rows]))(parsed)
