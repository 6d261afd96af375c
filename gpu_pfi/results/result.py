"""The importances of one model, on one set of rows, under one metric."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.pickling import Pickled
from gpu_pfi.results import display, summary as kinds
from gpu_pfi.results.summary import Kind

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(Pickled):
    """Permutation importances, and how they were measured. Holds host data only, and pickles.

    Importance is how much worse the metric gets, so larger means more important for errors and
    scores alike. Arrays are in the order of `features`; tables and plots put the largest first.
    """

    features: list[Hashable]
    metric: str
    greater_is_better: bool

    best: float | None
    """The metric's best value, from which losses are measured; None where it is not known."""

    baseline: float
    """The metric with nothing shuffled."""

    scores: HostArray
    """(features, repeats): the metric with that feature shuffled. One column if `exact`."""

    exact: bool
    n_rows: int

    rows: HostArray | None = None
    """The positions of the rows sampled; None if all were used."""

    interval: HostArray | None = None
    """(features, 2): bounds on the mean importance, at the level `confidence`. They are NaN where
    the rows cannot bear an interval."""

    interval_reasons: dict[Hashable, str] | None = None
    """With an interval: why, for each feature whose bounds are NaN."""

    ratio_interval: HostArray | None = None
    """(features, 2): bounds on the mean ratio of shuffled to baseline loss, if there is a loss."""

    confidence: float | None = None

    row_importances: HostArray | None = None
    """(rows, features), if `per_row` was asked for."""

    pos_label: Hashable = None
    conditional: bool = False

    seed: int
    """Passing it again repeats the run."""

    device: str
    engine: str

    engine_reason: str | None = None
    """Why no fast engine ran."""

    @property
    def importances(self) -> HostArray:
        """(features, repeats): how much worse than the baseline each score is."""
        if self.greater_is_better:
            return self.baseline - self.scores + 0.0  # adding zero turns -0.0 into 0.0
        return self.scores - self.baseline + 0.0

    @property
    def importances_mean(self) -> HostArray:
        return np.asarray(self.importances.mean(axis=1))

    @property
    def importances_std(self) -> HostArray:
        """The spread over repeats (ddof 0). It is shuffle noise, not a confidence interval."""
        return kinds.spread(self.importances)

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

        summary = kinds.summarise(self, kind)
        effects = summary.mean - kinds.no_effect(kind)
        columns = {
            "importance": summary.mean,
            "std": summary.std,
            "scaled": kinds.scaled(effects),
            "percentage": 100 * kinds.shares(effects),
        }
        if summary.interval is not None:
            columns["lower"], columns["upper"] = summary.interval.T
        frame = pd.DataFrame(columns, index=display.index(self.features, "feature"))
        return frame.take(kinds.largest_first(summary.mean))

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
                "Scaled Importance": kinds.scaled(runs[0]),
                "Percentage": kinds.shares(runs[0]),
            }
        else:
            columns = {f"Run {number}": run for number, run in enumerate(runs, start=1)}
        frame = pd.DataFrame(columns, index=display.index(self.features, "Variable"))
        return frame.take(kinds.largest_first(runs[0]))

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
        from gpu_pfi.results import plots

        return plots.draw_result(self, style=style, kind=kind, top=top, ax=ax)

    def __repr__(self) -> str:
        return display.as_text(display.describe(self), self.to_frame())

    def _repr_html_(self) -> str:
        return display.as_html(display.describe(self), self.to_frame())
