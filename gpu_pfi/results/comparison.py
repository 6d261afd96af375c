"""Several results side by side."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from gpu_pfi.errors import nearest_names
from gpu_pfi.pickling import Pickled
from gpu_pfi.results import display, plots
from gpu_pfi.results.keys import logger_keys
from gpu_pfi.results.result import Result, describe_run, summarise
from gpu_pfi.results.summary import Kind, Summary, check_kind, rank_features

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

By: TypeAlias = Literal["metric", "model", "subgroup", "class", "target", "fold", "step"]


class Comparison(Pickled, Mapping[Any, Result]):
    """Several results side by side, as a read-only mapping of label to `Result`.

    `compare_models`, `compare_subgroups`, `compare_outputs` and a call with several metrics return
    one, and the training callbacks keep one.

    Use it as a dict: `comparison[label]`, `in`, `len`, `keys()`,
    `values()`, `items()` and `get()`. It pickles, and may be empty.

    To make your own, pass a dict of labels to results, as in `Comparison(results, by="step")`. Each
    may also be the comparison that a call with several metrics returns.

    Attributes
    ----------
    by
        What the labels name: a "metric", "model", "subgroup", "class", "target", "fold" or training
        "step".
    per_metric
        True if each label has several metrics. A key is then `(label, metric)`.
    skipped
        A mapping of each subgroup, class, target or fold that could not be scored to the reason.

    Methods
    -------
    to_frame(kind="difference")
        A pandas table of mean importances, with a row for each feature and a column for each key.
    to_dict(prefix="")
        The same as floats under the text keys "label/feature", as loggers take them.
    plot(kind="difference", top=10, ax=None)
        Grouped bars, a grid of colours for many results, or lines over steps.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_pfi import compare_models
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> models = {"both": lambda X: X[:, 0] + X[:, 1], "first": lambda X: X[:, 0]}
    >>> comparison = compare_models(models, X, X[:, 0] + X[:, 1], metric="mse", seed=0)
    >>> comparison.by, list(comparison), comparison["both"].baseline
    ('model', ['both', 'first'], 0.0)
    >>> float(comparison.to_frame().loc[1, "first"])
    0.0
    """

    def __init__(
        self,
        results: "Mapping[Any, Result | Comparison]",
        skipped: Mapping[Any, str] = MappingProxyType({}),
        by: By = "model",
        per_metric: bool = False,
    ) -> None:
        self._results = _flattened(results)
        self._skipped = dict(skipped)
        self._by = by
        self._per_metric = per_metric or any(isinstance(r, Comparison) for r in results.values())

    @property
    def skipped(self) -> Mapping[Any, str]:
        """The reason for each subgroup or fold that could not be scored."""
        return MappingProxyType(self._skipped)

    @property
    def by(self) -> By:
        """What the labels name."""
        return self._by

    @property
    def per_metric(self) -> bool:
        """Whether each key is `(label, metric)`."""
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

        check_kind(kind)
        summaries = [summarise(result, kind) for result in self.values()]
        features = rank_features(summaries)
        means = np.empty((len(features), len(self)))
        for column, summary in enumerate(summaries):
            means[:, column] = summary.pick(summary.mean, features)
        if self.per_metric:
            labels = display.index([label for label, _ in self], self.by)
            metrics = display.index([metric for _, metric in self], "metric")
            columns = pd.MultiIndex.from_arrays([labels, metrics])
        else:
            columns = display.index(list(self), self.by)
        return pd.DataFrame(means, index=display.index(features, "feature"), columns=columns)

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """Each result's `to_dict`, with its label and a "/" after `prefix`."""
        labelled = zip(logger_keys(list(self), prefix), self.values(), strict=True)
        each = (result.to_dict(f"{label}/") for label, result in labelled)
        return {key: value for values in each for key, value in values.items()}

    def plot(
        self, *, kind: Kind = "difference", top: int | None = 10, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the `top` features (None for all) as grouped bars, or as lines over steps.

        More than 8 results are a grid of colours, which shows no intervals.

        Metrics differ in their units, so each gets a panel of its own within the space of `ax`
        or of a new figure. Returns the first panel's axes; `.figure` holds them all.
        """
        if not self:
            raise ValueError("There is nothing to plot: this comparison holds no results.")
        panels: dict[Hashable, dict[Hashable, Summary]] = {}
        for key, result in self.items():
            if self.per_metric:
                label, metric = key
            else:
                label, metric = key, key if self.by == "metric" else result.metric
            panels.setdefault(metric, {})[label] = summarise(result, kind)
        return plots.draw_comparison(list(panels.values()), by=self.by, top=top, ax=ax)

    def _describe(self) -> list[str]:
        """The lines above the table."""
        members = [f"{key}: {_describe_member(result)}" for key, result in self.items()]
        skipped = [f"Skipped {key}: {reason}" for key, reason in self.skipped.items()]
        title = f"Permutation importance by {self.by}: {display.count(len(self), 'result')}"
        caveats = filter(None, (summarise(each, "difference").caveat for each in self.values()))
        lines = [title, *display.first_and_last(members), *display.first_and_last(skipped)]
        return lines + [
            f"In {count:,} of {len(self):,}: {caveat}" for caveat, count in Counter(caveats).items()
        ]

    def __repr__(self) -> str:
        return display.as_text(self._describe(), self.to_frame())

    def _repr_html_(self) -> str:
        return display.as_html(self._describe(), self.to_frame())


def _flattened(results: Mapping[Any, Any]) -> dict[Hashable, Result]:
    """With a key of `(label, metric)` where each label has a comparison of metrics."""
    if isinstance(results, Mapping):
        if all(isinstance(each, Result) for each in results.values()):
            return dict(results)
        if all(isinstance(each, Comparison) and each.by == "metric" for each in results.values()):
            return {(label, key): each[key] for label, each in results.items() for key in each}
    raise TypeError(
        "results must be a dict of each label to a Result, or of each label to the Comparison of "
        "a call with several metrics. For a list, pass dict(enumerate(results))."
    )


def _describe_member(result: Result) -> str:
    line = f"{result.metric}, {'conditional, ' * result.conditional}{describe_run(result)}"
    if result.interval_reasons:
        line += f", no interval for {display.count(len(result.interval_reasons), 'feature')}"
    return line
