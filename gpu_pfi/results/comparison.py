"""Several results side by side."""

from collections.abc import Hashable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from gpu_pfi.errors import nearest_names
from gpu_pfi.pickling import Pickled
from gpu_pfi.results import display, summary as kinds
from gpu_pfi.results.summary import Kind
from gpu_pfi.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

By: TypeAlias = Literal["metric", "model", "subgroup", "step"]


class Comparison(Pickled, Mapping[Any, Result]):
    """A read-only mapping of label to `Result`. It pickles, and may be empty.

    `by` says what the labels name. With `per_metric`, each key is `(label, metric)`.
    """

    def __init__(
        self,
        results: Mapping[Any, Result],
        skipped: Mapping[Any, str] = MappingProxyType({}),
        by: By = "model",
        per_metric: bool = False,
    ) -> None:
        self._results: dict[Hashable, Result] = dict(results)
        self._skipped = dict(skipped)
        self._by = by
        self._per_metric = per_metric

    @property
    def skipped(self) -> Mapping[Any, str]:
        """The reason for each subgroup that could not be scored."""
        return MappingProxyType(self._skipped)

    @property
    def by(self) -> By:
        return self._by

    @property
    def per_metric(self) -> bool:
        return self._per_metric

    def __getitem__(self, key: Hashable) -> Result:
        if key in self._results:
            return self._results[key]
        if key in self._skipped:
            raise KeyError(f"{key!r} was skipped: {self._skipped[key]}")
        hint = nearest_names(key, self._results) if self._results else "There are none yet."
        raise KeyError(f"{key!r} is not among the results. {hint}")

    def __contains__(self, key: object) -> bool:
        return key in self._results

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def to_frame(self, kind: Kind = "difference") -> "pd.DataFrame":
        """Mean importances as a pandas table of features x labels, the most important first.

        A feature that a member lacks is NaN there. `kind` is as in `Result.to_frame`.
        """
        import pandas as pd

        kinds.check_kind(kind)
        features = kinds.rank_features(list(self.values()), kind)
        means = np.empty((len(features), len(self)))
        for column, result in enumerate(self.values()):
            means[:, column] = kinds.pick(
                kinds.summarise(result, kind).mean, result.features, features
            )
        if self.per_metric:
            labels = display.index([label for label, _ in self], self.by)
            metrics = display.index([metric for _, metric in self], "metric")
            columns = pd.MultiIndex.from_arrays([labels, metrics])
        else:
            columns = display.index(list(self), self.by)
        return pd.DataFrame(means, index=display.index(features, "feature"), columns=columns)

    def plot(
        self, *, kind: Kind = "difference", top: int | None = 10, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the `top` features (None for all) as grouped bars, or as lines over steps.

        Metrics differ in their units, so each gets a panel of its own within the space of `ax`
        or of a new figure. Returns the first panel's axes; `.figure` holds them all.
        """
        from gpu_pfi.results import plots

        if not self:
            raise ValueError("There is nothing to plot: this comparison holds no results.")
        return plots.draw_comparison(self._by_metric(), by=self.by, kind=kind, top=top, ax=ax)

    def _by_metric(self) -> dict[Hashable, dict[Hashable, Result]]:
        panels: dict[Hashable, dict[Hashable, Result]] = {}
        for key, result in self.items():
            if self.per_metric:
                label, metric = key
            else:
                label, metric = key, key if self.by == "metric" else result.metric
            panels.setdefault(metric, {})[label] = result
        return panels

    def __repr__(self) -> str:
        return display.as_text(display.describe_comparison(self), self.to_frame())

    def _repr_html_(self) -> str:
        return display.as_html(display.describe_comparison(self), self.to_frame())
