"""`tolerance` and `time_limit`: runs on growing random samples, which each feature leaves alone.

A round is an ordinary run with an interval, on the first rows of one random order. Its answer
replaces the last one for its features, so every engine and metric serves as it is. A round's size
is its shuffled rows for each feature: rows while there are more, then repeats of all rows.
"""

import math
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray, namespace, to_host
from gpu_pfi.backend.devices import Device, device_of
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import Unscorable
from gpu_pfi.execution.outcome import Outcome, Run
from gpu_pfi.execution.progress import Progress
from gpu_pfi.execution.record import recorded_options
from gpu_pfi.execution.setup import bind_metrics
from gpu_pfi.inference.evidence import Evidence
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.options import ROW_OPTIONS
from gpu_pfi.results import Result
from gpu_pfi.shuffles.choice import sampled_rows

FEWEST_ROWS = 5000
"""No feature stops sooner. These rows miss an effect in one row of 1,000 once in 150 runs."""

FIRST_TIMED_ROWS = 32
"""Under a time limit the first round is small, since it must end however slow the model is."""

GROWTH = 4
"""Of a round whose need is not known. The rounds before it then cost a third as much again."""

MARGIN = 1.25
"""More rows than the last interval asks for, so that the next is seldom just too wide."""

RARE_VALUE_ROWS = 12
"""The rows that a sample should expect of a rare value. It has none once in 160,000 runs."""

RAREST_VALUE = 1 / 2000
"""A long tail of rarer categories would take all rows to meet, so those ask for no more."""

FEW_VALUES = 64
"""A feature with more among its first thousand rows is no flag or small category."""


class _OutOfTime(Exception):
    pass


class _Deadline(Progress):
    """Ends a round between two tiles."""

    def __init__(self, shown: Progress, end: float) -> None:
        self._shown, self._end = shown, end

    def start(self, total: int) -> None:
        self._shown.start(total)

    def advance(self, done: int) -> None:
        self._shown.advance(done)
        if monotonic() > self._end:
            raise _OutOfTime


class _Latest:
    """One metric's importances, each from the last round that its feature was in."""

    def __init__(self, n_features: int) -> None:
        self._importances = np.zeros(n_features)
        self._interval, self._ratio_reach = np.zeros((2, n_features, 2))
        self._p_values = np.zeros(n_features)
        self._evidence = np.zeros((len(Evidence._fields), n_features))
        self._reasons: dict[int, str | None] = {}
        self._unchanged = np.zeros(n_features, bool)
        self._largest: tuple[Result, float] | None = None

    def record(self, features: HostArray, outcome: Outcome) -> None:
        result, loss = outcome.result(), outcome.loss
        assert result.interval is not None and result.interval_reasons is not None
        self._importances[features] = result.importances_mean
        self._interval[features] = result.interval
        self._p_values[features], self._evidence[:, features] = result.p_values, result._evidence
        ratios = result.ratio_interval
        self._ratio_reach[features] = result.interval if ratios is None else (ratios - 1) * loss
        for slot, (feature, name) in enumerate(
            zip(features.tolist(), result.features, strict=True)
        ):
            self._reasons[feature] = result.interval_reasons.get(name)
            self._unchanged[feature] = outcome.is_unchanged(slot)
        if self._largest is None or result.n_rows >= self._largest[0].n_rows:
            self._largest = result, loss

    def growth(self, tolerance: float) -> HostArray:
        """How many times its rows each feature needs; 0 where it has enough."""
        allowed, widths = (
            tolerance * abs(self._importances).max(),
            np.diff(self._interval)[:, 0] / 2,
        )
        with np.errstate(all="ignore"):
            needed = np.where(widths <= allowed, 0, MARGIN * (widths / allowed) ** 2)
        # Where no loss changed there is no interval to narrow. Elsewhere more rows may bring one.
        return np.where(np.isnan(widths), GROWTH * ~self._unchanged, needed)

    def result(self, data: Dataset, n_rows: HostArray) -> Result:
        """Scores and ratios are set against the best baseline, that of the largest round."""
        assert self._largest is not None
        result, loss = self._largest
        assert result.options is not None
        # The round has the scored rows' own values, but other repeats and features than the call.
        unset: dict[str, Any] = dict.fromkeys(ROW_OPTIONS)
        call = replace(data, options=replace(data.options, **unset))
        scored = {name: result.options[name] for name in ROW_OPTIONS}
        changes = -self._importances if result.greater_is_better else self._importances
        return replace(
            result,
            features=list(data.names),
            scores=result.baseline + changes[:, None],
            interval=self._interval,
            interval_reasons={data.names[at]: why for at, why in self._reasons.items() if why},
            ratio_interval=np.maximum(1 + self._ratio_reach / loss, 0) if loss > 0 else None,
            feature_rows=n_rows,
            _p_values=self._p_values,
            _evidence=self._evidence,
            options=recorded_options(call, result.metric) | scored,
        )


def run_in_rounds(run: Run, parsed: ParsedModel, data: Dataset, progress: Progress) -> list[Result]:
    """A result for each metric, once every feature has stopped or the time is up."""
    options, n_features = data.options, len(data.groups)
    end = monotonic() + (options.time_limit or math.inf)
    # Binding the metrics to all rows refuses a bad label that no sample may hold.
    latest = [_Latest(n_features) for _ in bind_metrics(parsed.model, data, Device())]
    most = data.n_rows * options.n_repeats
    fewest = np.full(n_features, most)
    if options.tolerance:
        with device_of(data.table.gpu_index).active():
            fewest = np.array([_fewest_rows(data, columns) for columns in data.groups])
    sizes, features = np.zeros(n_features, np.int64), np.arange(n_features)
    size = min(FIRST_TIMED_ROWS if options.time_limit else FEWEST_ROWS, data.n_rows)
    while True:
        start, watched = monotonic(), _Deadline(progress, end if sizes.all() else math.inf)
        try:
            outcomes = run(parsed, _round(data, features, size), watched)
        except _OutOfTime:
            break
        except Unscorable:  # A sample may lack a class, or any weight.
            if size >= data.n_rows:
                raise
            size = min(GROWTH * size, data.n_rows)
            continue
        for each, outcome in zip(latest, outcomes, strict=True):
            each.record(features, outcome)
        sizes[features], now = size, monotonic()
        # The next round aims at four fifths of the time left, since one that overruns is lost.
        affordable = 0.8 * (end - now) * size * len(features) / max(now - start, 1e-6)

        wanted = np.where(sizes < fewest, fewest, 0.0)
        if options.tolerance:
            growth = np.max([each.growth(options.tolerance) for each in latest], axis=0)
            wanted = np.maximum(wanted, sizes * growth)
        # Repeats narrow an interval less than rows do, so a need beyond the rows takes them all.
        wanted = np.where(wanted > data.n_rows, most, wanted)
        if options.time_limit:
            wanted = np.minimum(wanted, GROWTH * sizes)
        going = wanted > sizes
        if not going.any():
            break
        # Features of about the same need share a round, and so its baseline.
        features = np.flatnonzero(going & (wanted <= 2 * wanted[going].min()))
        size = _whole_size(min(math.ceil(wanted[features].max()), affordable / len(features)), data)
        features = features[sizes[features] < size]
        if not len(features):
            break
    return [each.result(data, np.minimum(sizes, data.n_rows)) for each in latest]


def _whole_size(size: float, data: Dataset) -> int:
    return int(size if size < data.n_rows else size // data.n_rows * data.n_rows)


def _round(data: Dataset, features: HostArray, size: int) -> Dataset:
    """One shuffle of many rows narrows an interval more than several shuffles of fewer."""
    given = data.options
    rows = sampled_rows(data.n_rows, replace(given, n_samples=size), data.row_data.within)
    if rows is not None:
        data = replace(data.take(rows), rows=rows if data.rows is None else data.rows[rows])
    return replace(
        data,
        options=replace(given, n_repeats=size // data.n_rows, confidence=given.confidence or 0.95),
        names=[data.names[feature] for feature in features.tolist()],
        groups=[data.groups[feature] for feature in features.tolist()],
    )


def _fewest_rows(data: Dataset, columns: HostArray) -> int:
    """Enough to meet a feature's rare values, which a sample cannot know that it lacks."""
    table, n_rows, needed = data.table, data.n_rows, 0.0
    if n_rows > FEWEST_ROWS and int(table.codes(columns, slice(0, 1000)).max()) < FEW_VALUES:
        codes = table.codes(columns, slice(0, n_rows))
        shares = to_host(namespace(codes).bincount(codes)) / n_rows
        if len(shares) > 1:
            needed = RARE_VALUE_ROWS / min(max(shares.min(), RAREST_VALUE), 1 - shares.max())
    return min(max(math.ceil(needed), FEWEST_ROWS), n_rows)
