"""Importances on held-out folds, pooled into one result."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack, overload

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.cross_validation.fitting import Fitter
from gpu_pfi.cross_validation.pooled import pooled_result
from gpu_pfi.cross_validation.splits import checked_splits
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.loaders import is_loader
from gpu_pfi.data.targets import Unscorable
from gpu_pfi.evaluator import OneMetric, SeveralMetrics, by_metric, evaluator_of, prepare
from gpu_pfi.execution.setup import bind_metrics, metrics_of, parse_model
from gpu_pfi.metrics.selection import is_several
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.options import OptionKeywords, OptionsButMetric, checked_options
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.choice import sampled

__all__ = ["cv_importance"]

CONFIDENCE = 0.95


@overload
def cv_importance(
    estimator: Any,
    X: Any,
    y: Any,
    cv: Any = 5,
    *,
    metric: OneMetric = "auto",
    **options: Unpack[OptionsButMetric],
) -> Result: ...


@overload
def cv_importance(
    estimator: Any,
    X: Any,
    y: Any,
    cv: Any = 5,
    *,
    metric: SeveralMetrics,
    **options: Unpack[OptionsButMetric],
) -> Comparison: ...


def cv_importance(
    estimator: Any, X: Any, y: Any, cv: Any = 5, **options: Unpack[OptionKeywords]
) -> Result | Comparison:
    """Permutation importance on each fold's held-out rows, pooled into one result.

    Parameters
    ----------
    estimator
        A scikit-learn estimator, a clone of which is fitted for each fold. Its `fit`, or that of
        a pipeline's last step, gets the training rows' `sample_weight` and `offset`, and a
        ranker's gets `clusters` as its queries.

        Or a list of fitted models of any kind, one for each fold in order, which are not fitted
        again. `cv` must then give the very folds that they were fitted on.
    X, y
        As in `permutation_importance`, but X is no DataLoader.
    cv
        A scikit-learn splitter, or a list of (train, test) positions. Test rows may overlap, and
        need not cover X. A number gives scikit-learn's own folds: in order, and stratified for a
        classifier. It is refused where y or a feature follows the order of the rows. With
        `clusters` it gives group folds, a splitter gets the clusters as its `groups`, and a
        cluster on both sides of a split is refused.
    **options
        Those of `permutation_importance`. Unless given, `confidence` is 0.95 wherever the metrics
        and options bear an interval. `n_samples` and `tolerance` are for each fold's test rows.
        The folds share `time_limit`, which does not count the fits. `n_jobs` is for the shuffles;
        the estimator keeps its own.

    Returns
    -------
    Result, or a Comparison of them where `metric` is a list or a dict. Its scores are the folds'
    means, each fold counting by its rows' weight, and its interval is for the mean importance of
    the folds' models. `result.select(fdr=0.1)` chooses features. `result.folds` has each fold's
    own result, and lists in `skipped` any fold that cannot be scored.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> random = np.random.default_rng(0)
    >>> X = random.normal(size=(300, 6))
    >>> y = X[:, 1] - X[:, 4] + random.normal(size=300)
    >>> result = cv_importance(Ridge(), X, y, seed=0)
    >>> result.select(fdr=0.05), len(result.folds)
    ([1, 4], 5)
    """
    if is_loader(X):
        raise TypeError("X is a DataLoader, which cv_importance cannot split. Pass its tensors.")
    data = prepare(X, y, options)
    results, skipped = _run_folds(Fitter(estimator, data, X, y), data, cv, "confidence" in options)
    pooled = {
        key: pooled_result(
            Comparison({fold: each[key] for fold, each in results.items()}, skipped, "fold"), data
        )
        for key in metrics_of(data)
    }
    several = is_several(data.options.metric)
    return Comparison(pooled, by="metric") if several else pooled.popitem()[1]


def _run_folds(
    fitter: Fitter, data: Dataset, cv: Any, has_confidence: bool
) -> tuple[dict[int, dict[Hashable, Result]], dict[int, str]]:
    """Return each fold's result for each metric, and the reason for each fold that has none."""
    keys, splits, options = metrics_of(data), checked_splits(cv, data, fitter), data.options
    if options.time_limit:
        options = replace(options, time_limit=options.time_limit / len(splits))
    results: dict[int, dict[Hashable, Result]] = {}
    skipped, lack = {}, None
    for fold, (train, test) in enumerate(splits):
        try:
            held_out = sampled(data.take(test))
            parsed = parse_model(fitter.model(fold, train), held_out)
            if not has_confidence and not results:
                lack = _why_no_interval(parsed, held_out)
                options = replace(options, confidence=None if lack else CONFIDENCE)
            found = by_metric(evaluator_of(replace(held_out, options=options))(parsed))
            own = (replace(each, _no_interval=lack) for each in found.values())
            results[fold] = dict(zip(keys, _among_all(own, test), strict=True))
        except Unscorable as reason:
            skipped[fold] = str(reason)
    if not results:
        weighted = "" if data.row_data.weights is None else " under sample_weight"
        raise ValueError(f"No fold of cv can be scored{weighted}. The first: {skipped[0]}")
    _check_same_question(results)
    return results, skipped


def _among_all(results: Iterable[Result], test: HostArray) -> list[Result]:
    """With their rows as positions in X."""
    return [replace(each, rows=test if each.rows is None else test[each.rows]) for each in results]


def _why_no_interval(parsed: ParsedModel, data: Dataset) -> str | None:
    """None if the options and the metrics bear one. Other errors come again in the run."""
    try:
        asking = checked_options(vars(data.options) | {"confidence": CONFIDENCE})
        bind_metrics(parsed.model, replace(data, options=asking), Device())
    except ValueError as error:
        return f"Asking for one fails: {error}"
    return None


def _check_same_question(results: Mapping[int, Mapping[Hashable, Result]]) -> None:
    for key in next(iter(results.values())):
        asked = {fold: (each[key].metric, each[key].pos_label) for fold, each in results.items()}
        if len(set(asked.values())) > 1:
            raise ValueError(
                f"The folds' models have different metrics or positive classes: {asked}. Pass "
                "metric and pos_label, or a cv whose training rows all have every class."
            )
