"""The importances of one model, on one set of rows, under one metric."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.pickling import Pickled
from gpu_pfi.results import display, plots
from gpu_pfi.results.discoveries import benjamini_hochberg, check_fdr
from gpu_pfi.results.keys import logger_keys
from gpu_pfi.results.summary import (
    Kind,
    Summary,
    check_kind,
    largest_first,
    perfect_baseline,
    scaled,
    shares,
    spread,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

ROUNDING = 1e-13
"""This is a few hundred float64 roundings, and less than one row of any sample in memory."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(Pickled):
    """Permutation importances, and how they were measured. It holds host data only, and pickles.

    Importance is how much worse the metric gets, so larger means more important for errors and
    scores alike. Arrays are in the order of `features`; tables and plots put the largest first.

    Attributes
    ----------
    features
        The names of the features or groups. An array's columns are named by their positions.
    importances
        (features, repeats): how much worse than `baseline` each of the `scores` is.
    importances_mean, importances_std
        (features,): their mean and standard deviation over repeats. The deviation is the noise of
        the shuffles, not a confidence interval.
    baseline
        The metric with nothing shuffled.
    scores
        (features, repeats): the metric with that feature shuffled. It has one column if `exact`,
        or under `tolerance` or `time_limit`.
    metric, greater_is_better
        The metric's name, and whether it is a score or an error.
    best
        The metric's best value, from which losses are measured. None if it is not known.
    pos_label
        The class that the metric scored against the rest, or None.
    confidence
        The level of the intervals. It and the next four are None unless it was passed.
    interval
        (features, 2): the lower and upper bound of each mean importance. They are NaN where the
        rows cannot bear an interval.
    interval_reasons
        A dict of each feature whose bounds are NaN to the reason.
    ratio_interval
        (features, 2): the bounds of the ratio of shuffled to baseline loss, if that is above 0.
    p_values
        (features,): one-sided, for an importance above 0. One is below `a / 2` just when the
        interval at `1 - a` is above 0. It is 1 for an unused feature, and NaN with no interval.
    folds
        From `cv_importance`, a `Comparison` of each fold's number to its result. Otherwise None.
    row_importances
        (rows, features): each row's part, if `per_row=True` was passed. Its weighted mean over the
        rows is `importances_mean`.
    n_rows, rows
        How many rows were scored, and their positions in X. `rows` is None if all were used.
    feature_rows
        (features,): under `tolerance` or `time_limit`, on how many of those rows each feature was
        scored, with a baseline of the same rows. Otherwise None.
    exact, conditional
        Whether `n_repeats="exact"` was passed, and whether the shuffles were conditional.
    seed
        Passing it again repeats the run.
    device, engine
        Where and how the shuffled rows were predicted.
    engine_reason
        Why no fast engine ran, or None.
    version
        The release of gpu_pfi that made it. It and `options` are None in older releases' pickles.
    options
        A dict of every option of the call, with `metric` as its name and `features` as groups.
        `sample_weight`, `offset`, `within` and `clusters` are read-only copies for the scored rows,
        the last two with labels as whole numbers. Weights that stayed on Dask's workers are True.

    Methods
    -------
    select(fdr=0.1)
        The features whose importance is above 0, at this false discovery rate.
    to_frame(kind="difference")
        A pandas table of the importances, as a "difference", "ratio" or "absolute" difference.
    to_dict(prefix="")
        The mean importances as floats under text keys, as loggers take them.
    varimp()
        The same in the layout of H2O's table.
    plot(style="bar", kind="difference", top=20, ax=None)
        Bars or boxes, drawn with matplotlib.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_pfi import permutation_importance
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> def model(X):
    ...     return X[:, 0] + 3 * X[:, 2]
    >>> result = permutation_importance(model, X, model(X), metric="mse", n_repeats=4, seed=0)
    >>> result.features, result.baseline, result.importances.shape
    ([0, 1, 2], 0.0, (3, 4))
    >>> result.to_frame().index.tolist()
    [2, 0, 1]
    """

    features: list[Hashable]
    metric: str
    greater_is_better: bool
    best: float | None
    baseline: float
    scores: HostArray
    exact: bool
    n_rows: int
    rows: HostArray | None = None
    feature_rows: HostArray | None = None
    interval: HostArray | None = None
    interval_reasons: dict[Hashable, str] | None = None
    ratio_interval: HostArray | None = None
    confidence: float | None = None
    row_importances: HostArray | None = None
    pos_label: Hashable = None
    conditional: bool = False
    seed: int
    device: str
    engine: str
    engine_reason: str | None = None
    version: str | None = None
    options: dict[str, Any] | None = None
    folds: Any = None
    _p_values: HostArray | None = None

    _no_interval: str | None = None
    """Why `cv_importance` could not give the interval that it gives by default."""

    _evidence: HostArray | None = None
    """What `cv_importance` pools. No pickle holds it, so its layout is free to change."""

    @property
    def importances(self) -> HostArray:
        """(features, repeats): how much worse than the baseline each score is."""
        if self.greater_is_better:
            return self.baseline - self.scores + 0.0  # Adding zero turns -0.0 into 0.0.
        return self.scores - self.baseline + 0.0

    @property
    def importances_mean(self) -> HostArray:
        """(features,): the mean over repeats."""
        return np.asarray(self.importances.mean(axis=1))

    @property
    def importances_std(self) -> HostArray:
        """The spread over repeats (ddof 0). It is shuffle noise, not a confidence interval."""
        return spread(self.importances)

    @property
    def p_values(self) -> HostArray | None:
        """(features,): one-sided p-values for an importance above 0; None without an interval."""
        if self.interval is not None and self._p_values is None:
            raise ValueError(
                "This result was pickled by a release of gpu_pfi that made no p-values, and its "
                "intervals alone do not give them. Run the call again, or keep the features whose "
                "interval[:, 0] is above 0."
            )
        return self._p_values

    def select(self, fdr: float = 0.1) -> list[Hashable]:
        """The features that the Benjamini-Hochberg procedure keeps, in the order of `features`.

        Of these, a share of at most `fdr` is expected to have no importance. An unused feature or
        one with no interval is never selected. The rows must be held out: on its training rows a
        model relies on noise too.
        """
        check_fdr(fdr)
        if (p_values := self.p_values) is None:
            advice = self._no_interval or "Run the call again with confidence=0.95."
            raise ValueError(f"select needs an interval, and this result has none. {advice}")
        kept = benjamini_hochberg(p_values, fdr) & (self.importances_mean > 0)
        return list(compress(self.features, kept))

    def to_frame(self, kind: Kind = "difference") -> "pd.DataFrame":
        """A pandas table indexed by feature, largest first.

        `kind` is what each repeat gives: the "difference" from the baseline, the "ratio" of
        shuffled to baseline loss, or the "absolute" difference. With no baseline loss a ratio is
        1 if nothing changed, else inf.

        The columns are `importance` and `std` over repeats, `scaled` (over the largest magnitude)
        and `percentage` (of the summed magnitudes, 0 to 100); for a ratio these two measure its
        distance from 1. With an interval, `lower` and `upper` follow. They are NaN for the features
        in `interval_reasons`, and for a used feature's ratio to a baseline loss of 0.
        """
        import pandas as pd

        summary = summarise(self, kind)
        effects = summary.mean - summary.origin
        columns = {
            "importance": summary.mean,
            "std": spread(summary.repeats),
            "scaled": scaled(effects),
            "percentage": 100 * shares(effects),
        }
        if summary.interval is not None:
            columns["lower"], columns["upper"] = summary.interval.T
        frame = pd.DataFrame(columns, index=display.index(self.features, "feature"))
        return frame.take(largest_first(summary.mean))

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """The mean importances in the order of `features`, for TensorBoard, MLflow and the like.

        A key is `prefix` and the feature's name, with only letters, digits, "_", "-" and ".":
        `"key[column]"` becomes `"key.column"`, and other signs "_". Names that would then be alike
        are told apart by "_2", "_3" and so on.
        """
        keys = logger_keys(self.features, prefix)
        return dict(zip(keys, self.importances_mean.tolist(), strict=True))

    def varimp(self) -> "pd.DataFrame":
        """H2O's table of absolute differences, indexed by `Variable`.

        One repeat gives `Relative Importance`, `Scaled Importance` and `Percentage` (which sums
        to 1); more give `Run 1` to `Run k`. As in H2O, the first run decides the order.
        """
        import pandas as pd

        runs = np.abs(self.importances).T
        if len(runs) == 1:
            columns = {
                "Relative Importance": runs[0],
                "Scaled Importance": scaled(runs[0]),
                "Percentage": shares(runs[0]),
            }
        else:
            columns = {f"Run {number}": run for number, run in enumerate(runs, start=1)}
        frame = pd.DataFrame(columns, index=display.index(self.features, "Variable"))
        return frame.take(largest_first(runs[0]))

    def plot(
        self,
        style: Literal["bar", "box"] = "bar",
        *,
        kind: Kind = "difference",
        top: int | None = 20,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw the `top` features (None for all) on `ax` or a new figure, and return the axes.

        Bars carry the confidence interval if there is one, else one standard deviation over
        repeats. Boxes show the repeats themselves. `kind` is as in `to_frame`.
        """
        return plots.draw_result(summarise(self, kind), style=style, top=top, ax=ax)

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_evidence"}

    def __repr__(self) -> str:
        return display.as_text(_describe(self), self.to_frame())

    def _repr_html_(self) -> str:
        return display.as_html(_describe(self), self.to_frame())


def summarise(result: Result, kind: Kind) -> Summary:
    check_kind(kind)
    repeats, interval = result.importances, result.interval
    if kind == "ratio":
        repeats, interval = _ratios(result)
    elif kind == "absolute":
        repeats = np.abs(repeats)
        if interval is not None:
            lower, upper = interval.T
            # Shuffle noise lifts a mean of magnitudes above the magnitude of the mean.
            reach = np.maximum.reduce([-lower, upper, repeats.mean(axis=1)])
            interval = np.column_stack([np.maximum(lower, -upper).clip(min=0) + 0.0, reach])
    run = result.confidence, result.exact, result.conditional
    baseline = result.metric, result.baseline
    caveat = perfect_baseline(*baseline, result.best, result.importances)
    return Summary(
        kind, result.features, repeats, interval, *run, _measure(result, kind), *baseline, caveat
    )


def _ratios(result: Result) -> tuple[HostArray, HostArray | None]:
    """Return each repeat's ratio of shuffled to baseline loss, and the intervals of their means."""
    if result.best is None:
        raise ValueError(
            f"kind='ratio' divides losses, and the score {result.metric!r} has no known best "
            "value to measure a loss from. Use kind='difference', or a metric that is an error."
        )
    sign = -1 if result.greater_is_better else 1
    baseline_loss = sign * (result.baseline - result.best)
    losses = sign * (result.scores - result.best)
    least = np.fmin.reduce(losses, axis=None, initial=baseline_loss)
    # A perfect score, such as an AUC under weights, may miss its best value by rounding.
    rounding = ROUNDING * abs(result.best)
    if least < -rounding:
        raise ValueError(
            f"kind='ratio' divides losses, and {result.metric!r} has the negative loss {least:g} "
            "here, so a ratio would not grow with the error. Use kind='difference'."
        )
    interval = result.interval
    if baseline_loss <= rounding:
        ratios = np.where(losses > rounding, np.inf, np.where(np.isnan(losses), np.nan, 1.0))
        if interval is not None:  # Other rows may have a loss, of which these say nothing.
            interval = np.where(interval.any(axis=1, keepdims=True), np.nan, np.ones_like(interval))
        return ratios, interval
    if result.ratio_interval is not None:
        interval = result.ratio_interval
    elif interval is not None:  # An older pickle has no `ratio_interval`.
        interval = (1 + interval / baseline_loss).clip(min=0)
    return losses.clip(min=0) / baseline_loss, interval


def _measure(result: Result, kind: Kind) -> str:
    (metric,) = display.short_names([result.metric])
    if kind == "absolute":
        return f"Absolute change in {metric} when shuffled"
    if kind == "difference":
        return f"{'Fall' if result.greater_is_better else 'Rise'} in {metric} when shuffled"
    if result.best == 0:
        loss = f"-{metric}" if result.greater_is_better else metric
    elif result.greater_is_better:
        loss = f"({result.best:g} - {metric})"
    else:
        loss = f"({metric} - {result.best:g})"
    return f"Ratio of {loss} when shuffled to its baseline"


def _describe(result: Result) -> list[str]:
    """The lines above a result's table."""
    title = "Conditional permutation" if result.conditional else "Permutation"
    change = "fall" if result.greater_is_better else "rise"
    lines = [f"{title} importance: the {change} in {result.metric}", describe_run(result)]
    folds = [each.options for each in (result.folds or {}).values()]
    lines += display.describe_labels(result.options or {}, folds)
    if caveat := summarise(result, "difference").caveat:
        lines.append(caveat)
    if result.confidence is not None:
        lines.append(f"lower and upper bound a {100 * result.confidence:g}% confidence interval")
    by_reason: dict[str, list[Hashable]] = {}
    for feature, reason in (result.interval_reasons or {}).items():
        by_reason.setdefault(reason, []).append(feature)
    for reason, features in by_reason.items():
        lines.append(f"No interval for {display.some_names(features)}: {reason}")
    for fold, reason in ({} if result.folds is None else result.folds.skipped).items():
        lines.append(f"Skipped fold {fold}: {reason}")
    if result.engine_reason:
        lines.append(f"No fast engine: {result.engine_reason}")
    return lines


def describe_run(result: Result) -> str:
    repeats = "exact" if result.exact else display.count(result.scores.shape[1], "repeat")
    if result.feature_rows is not None:
        repeats = f"features stopped early from {result.feature_rows.min():,} rows"
    rows = display.count(result.n_rows, "row" if result.rows is None else "sampled row")
    if result.folds is not None:
        folds = display.count(len(result.folds), "fold")
        rows = f"{display.count(result.n_rows, 'held-out row')} in {folds}"
    positive = "" if result.pos_label is None else f", positive class {result.pos_label}"
    return (
        f"baseline {result.baseline:.6g}{positive}, {rows}, {repeats}, "
        f"{result.engine} engine on {result.device}, seed {result.seed}"
    )
