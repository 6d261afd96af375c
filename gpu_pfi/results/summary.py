"""Importance as a difference, a ratio or a magnitude, and its summary over repeats."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import nearest_names

Kind: TypeAlias = Literal["difference", "ratio", "absolute"]

_OF_LABELS_OR_RANKS = re.compile(
    r"(^|_)(auc|accuracy|precision|recall|f1|jaccard|matthews|zero_one|per_class_error)(_|$)"
)
"""Our names and scikit-learn's for the metrics that cannot see how sure a right answer is."""


class Summary(NamedTuple):
    """One kind of importance for each feature of a result, which tables and plots are made from."""

    kind: Kind
    features: list[Hashable]

    repeats: HostArray
    """(features, repeats)."""

    interval: HostArray | None
    confidence: float | None
    exact: bool
    conditional: bool

    measure: str
    """What the numbers are, in words for an axis."""

    metric: str
    baseline: float

    caveat: str | None
    """What `perfect_baseline` says."""

    @property
    def mean(self) -> HostArray:
        return np.asarray(self.repeats.mean(axis=1))

    @property
    def origin(self) -> float:
        """The importance of a feature that the model ignores."""
        return 1.0 if self.kind == "ratio" else 0.0

    def pick(self, values: HostArray, wanted: Sequence[Hashable]) -> HostArray:
        """Take the rows of `values` for the wanted features, and NaN for one that is not here."""
        position = {feature: index for index, feature in enumerate(self.features)}
        padded = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
        return padded[[position.get(feature, -1) for feature in wanted]]


def check_kind(kind: object) -> None:
    if kind not in get_args(Kind):
        raise ValueError(f"kind={kind!r} is unknown. {nearest_names(kind, get_args(Kind))}")


def perfect_baseline(
    metric: str, baseline: float, best: float | None, importances: HostArray
) -> str | None:
    """Say so if a perfect baseline may be all that keeps some features' importances at 0."""
    is_perfect = abs(baseline - (1 if best is None else best)) < 1e-12
    unmoved = (abs(importances) < 1e-12).all(axis=1)
    if not (is_perfect and unmoved.any() and _OF_LABELS_OR_RANKS.search(metric)):
        return None
    shown = "nothing" if unmoved.all() else "only the shuffles that cause mistakes"
    return (
        f"The baseline is perfect, so {metric} shows {shown}. "
        'With probabilities, metric="logloss" shows more.'
    )


def spread(repeats: HostArray) -> HostArray:
    """Each row's standard deviation: 0 where all agree, else inf where one is infinite."""
    infinite = np.isinf(repeats)
    std = np.where(infinite.any(axis=1), np.inf, np.where(infinite, 0, repeats).std(axis=1))
    return np.where((repeats == repeats[:, :1]).all(axis=1), 0.0, std)


def scaled(values: HostArray) -> HostArray:
    """Values over the largest magnitude. Infinite ones count as equals and dwarf the rest."""
    if np.isinf(values).any():
        return np.where(np.isfinite(values), 0.0, np.sign(values))
    return np.asarray(values / (np.nanmax(np.abs(values), initial=0) or 1.0))


def shares(values: HostArray) -> HostArray:
    """Each magnitude over their sum; zeros if that is zero."""
    magnitudes = np.abs(scaled(values))
    return np.asarray(magnitudes / (np.nansum(magnitudes) or 1.0))


def largest_first(values: HostArray) -> HostArray:
    return np.argsort(-values, kind="stable")


def rank_features(summaries: Sequence[Summary]) -> list[Hashable]:
    """Order all the features, each by its mean scaled importance where it appears.

    Scaling first keeps the metric or the model with the largest numbers from deciding alone.
    """
    standings: dict[Hashable, list[float]] = {}
    for summary in summaries:
        effects = scaled(summary.mean - summary.origin)
        for feature, effect in zip(summary.features, effects.tolist(), strict=True):
            # A metric of the user's own may give NaN, which has no place in an order.
            standings.setdefault(feature, []).extend([] if math.isnan(effect) else [effect])
    means = {name: sum(own) / len(own) if own else -math.inf for name, own in standings.items()}
    return sorted(means, key=lambda name: -means[name])
