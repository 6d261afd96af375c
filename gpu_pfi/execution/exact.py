"""`n_repeats="exact"`: which donors give each row's loss, averaged over all rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpu_pfi.data.partition import strata_of
from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.stacked.engine import StackedEngine
from gpu_pfi.metrics.base import Scorer
from gpu_pfi.shuffles.donors import Donors, EveryRow, EveryShift, EveryValue
from gpu_pfi.shuffles.within import EveryMate

FEW_VALUES = 64
"""A feature with no more takes about as long as ordinary repeats, so it is never refused."""

SAY_INDEPENDENT = (
    "If each row is predicted independently, say so by passing batch_size, which serves features "
    "with few distinct values."
)


def has_closed_form(engine: Engine, scorers: Sequence[Scorer]) -> bool:
    return all(scorer.definition.loss for scorer in scorers) and engine.closed_form() is not None


def with_mates(job: Job) -> tuple[Job, EveryMate | None]:
    """Under `within`, "exact" is a number of whole shuffles, which an engine takes for repeats."""
    data = job.data
    strata = strata_of(data.row_data.within, job.device) if data.options.exact else None
    if strata is None:
        return job, None
    job.budget.reserve(64 * data.n_rows)
    mates = EveryMate(strata)
    options = replace(data.options, n_repeats=mates.n_repeats)
    return replace(job, data=replace(data, options=options)), mates


def exact_donors(
    engine: Engine, scorers: Sequence[Scorer], n_rows: int, mates: EveryMate | None = None
) -> Donors:
    if has_closed_form(engine, scorers):
        return EveryRow(n_rows)
    if mates is not None:
        pairs = len(engine.used) * mates.n_repeats * n_rows
        most = max(engine.most_pairs, StackedEngine.most_pairs)
        if mates.n_repeats > FEW_VALUES and pairs > most:
            raise ValueError(
                f'n_repeats="exact" with within would take {pairs:,} predictions on the '
                f"{engine.name} engine, where {most:,} is the most: it takes "
                f"{mates.n_repeats:,} shuffles for each row to meet all that share its label. Pass "
                "a number of repeats, or fewer rows with n_samples."
            )
        return mates
    if engine.repeats_rows:
        return every_value(engine, n_rows)
    pairs = len(engine.used) * n_rows**2
    if pairs > engine.most_pairs:
        faster = ""
        if not engine.job.batch_size:
            with suppress(ValueError):  # With many distinct values, batch_size would not help.
                every_value(engine, n_rows)
                faster = f" {SAY_INDEPENDENT}"
        raise ValueError(
            f'n_repeats="exact" would take {pairs:,} predictions, where {engine.most_pairs:,} is '
            "the most: a model that may look at other rows or the index gets one whole shuffle for "
            f"each row. Pass a number of repeats, or fewer rows with n_samples.{faster}"
        )
    return EveryShift(n_rows, engine.device)


def every_value(engine: Engine, n_rows: int) -> EveryValue:
    """Refuses, before any prediction, what would take time quadratic in the rows."""
    distinct, pairs = {}, 0
    for feature in engine.used.tolist():
        distinct[feature] = engine.distinct(feature)
        n_values = len(distinct[feature].rows)
        if n_values > FEW_VALUES and not engine.few_values(feature):
            pairs += n_values * n_rows
        if pairs > engine.most_pairs:
            raise ValueError(
                f'n_repeats="exact" would take at least {pairs:,} predictions on the {engine.name} '
                f"engine, where {engine.most_pairs:,} is the most: feature "
                f"{engine.job.names[feature]!r} has {n_values:,} distinct values to try on each of "
                f"{n_rows:,} rows. Pass a number of repeats, or fewer rows with n_samples."
            )
    return EveryValue(n_rows, distinct, engine.device)
