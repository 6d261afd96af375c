"""One result from those of the folds."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.devices import device_of
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.execution.record import recorded_options
from gpu_pfi.inference.evidence import Evidence
from gpu_pfi.inference.intervals import intervals_of
from gpu_pfi.inference.pooling import overlap, pooled_evidence
from gpu_pfi.inference.sample_size import FEWEST_ROWS
from gpu_pfi.results import Comparison, Result


def pooled_result(folds: Comparison, data: Dataset) -> Result:
    """Each fold counts by its rows' weight, so a mean loss is that of all held-out predictions."""
    results, given = list(folds.values()), data.row_data.weights
    weights = np.ones(data.n_rows) if given is None else to_host(given)
    tested = [np.asarray(each.rows) for each in results]
    shares = np.array([weights[own].sum() for own in tested])
    shares /= shares.sum()
    rows = np.unique(np.concatenate(tested))

    def mean(values: list[Any]) -> Any:
        return sum(share * value for share, value in zip(shares, values, strict=True))

    def distinct(field: str) -> str:
        return ", ".join(dict.fromkeys(filter(None, (getattr(each, field) for each in results))))

    first, baseline = results[0], float(mean([each.baseline for each in results]))
    scored = data  # Several metrics then share one record of the rows' options.
    if len(rows) < data.n_rows:
        with device_of(data.table.gpu_index).active():
            scored = replace(data, row_data=data.row_data.take(rows), n_rows=len(rows))
    result = replace(
        first,
        baseline=baseline,
        # A feature that no fold uses must keep exactly the baseline's score.
        scores=baseline + mean([each.scores - each.baseline for each in results]),
        n_rows=len(rows),
        rows=None if len(rows) == data.n_rows else rows,
        device=distinct("device"),
        engine=distinct("engine"),
        engine_reason=distinct("engine_reason") or None,
        options=recorded_options(scored, first.metric) | {"confidence": first.confidence},
        folds=folds,
    )
    if first.feature_rows is not None:
        counts = np.sum([np.asarray(each.feature_rows) for each in results], axis=0)
        result = replace(result, feature_rows=np.minimum(counts, len(rows)))
    if first.row_importances is not None:
        parts = np.zeros((len(rows), len(first.features)))
        for each, own in zip(results, tested, strict=True):
            parts[np.searchsorted(rows, own)] += np.asarray(each.row_importances)
        parts *= weights[rows].sum() / sum(weights[own].sum() for own in tested)
        result = replace(result, row_importances=parts)
    if first.confidence is None:
        return result
    clusters = data.row_data.clusters
    units = tested if clusters is None else [clusters[own] for own in tested]
    repeats = overlap(units, [weights[own] for own in tested])
    return _with_intervals(result, first.confidence, shares, repeats)


def _with_intervals(result: Result, confidence: float, shares: HostArray, repeats: float) -> Result:
    folds = {fold: Evidence(*each._evidence) for fold, each in result.folds.items()}
    evidence, withheld = pooled_evidence(list(folds.values()), shares, repeats), {}
    scarce = (evidence.used > 0) & (np.round(evidence.rows) < FEWEST_ROWS)
    for at in np.flatnonzero(np.isnan(evidence.error) | scarce).tolist():
        withheld[at] = _why_withheld(result, at, folds)
    loss = 0.0 if result.best is None else result.baseline - result.best
    found = intervals_of(
        evidence,
        result.importances_mean,
        -loss if result.greater_is_better else loss,
        confidence,
        withheld,
    )
    return replace(result, **found.as_fields(result.features))


def _why_withheld(result: Result, feature: int, folds: dict[int, Evidence]) -> str:
    for fold, own in folds.items():
        if np.isnan(own.error[feature]):
            reason = result.folds[fold].interval_reasons[result.features[feature]]
            return f"In fold {fold}: {reason} Or pass fewer, larger folds."
    return (
        f"The folds' rows or clusters count as fewer than {FEWEST_ROWS} of equal weight, which an "
        "interval needs. Pass more of them."
    )
