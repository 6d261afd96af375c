"""From what a run found to what the user gets."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from gpu_pfi.backend.devices import Device
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.execution.outcome import Outcome
from gpu_pfi.inference.intervals import confidence_intervals
from gpu_pfi.metrics.selection import is_several
from gpu_pfi.results import Comparison, Result


def check_results_fit(data: Dataset, n_metrics: int) -> None:
    options = data.options
    repeats = 1 if options.exact else options.n_repeats
    cells = 16 * repeats + data.table.n_rows * options.per_row
    size = 8 * cells * len(data.groups) * n_metrics
    if size > 1 << 26 and size > (free := Device().free_memory()):
        raise ValueError(
            f"The result would take {size:,} bytes, and {free:,} are free. Pass fewer features "
            "or n_repeats, or leave out per_row."
        )


def make_result(
    outcome: Outcome, data: Dataset, device: str, engine: str, reason: str | None
) -> Result:
    scorer, options = outcome.scorer, data.options
    result = Result(
        features=list(data.names),
        metric=scorer.definition.name,
        greater_is_better=scorer.definition.greater_is_better,
        best=scorer.definition.best,
        baseline=outcome.baseline,
        scores=outcome.scores,
        exact=options.exact,
        n_rows=data.n_rows,
        rows=None if data.rows is None else data.rows.copy(),
        confidence=options.confidence,
        row_importances=outcome.row_importances,
        pos_label=None if scorer.positive is None else scorer.targets.classes[scorer.positive],
        conditional=options.conditional,
        seed=options.seed,
        device=device,
        engine=engine,
        engine_reason=reason,
    )
    if options.confidence is None or outcome.influences is None:
        return result
    found = confidence_intervals(
        scorer, result.importances_mean, outcome.influences, outcome.loss, options.confidence
    )
    reasons = {result.features[feature]: why for feature, why in found.reasons.items()}
    return replace(
        result, interval=found.difference, ratio_interval=found.ratio, interval_reasons=reasons
    )


def as_asked(results: Mapping[Hashable, Result], metric: object) -> Result | Comparison:
    """The one result, or all of them where `metric` is a list or a dict."""
    return Comparison(results, by="metric") if is_several(metric) else next(iter(results.values()))
