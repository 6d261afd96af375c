"""Importance as a difference, a ratio or a magnitude, and its summary over repeats."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import nearest_names

if TYPE_CHECKING:
    from gpu_pfi.results.result import Result

Kind: TypeAlias = Literal["difference", "ratio", "absolute"]

ROUNDING = 1e-13
"""A few hundred float64 roundings: less than one row in any sample that fits in memory."""


class Summary(NamedTuple):
    """One kind of importance, for each feature of a result in the result's order."""

    repeats: HostArray
    mean: HostArray
    std: HostArray
    interval: HostArray | None


def check_kind(kind: object) -> None:
    if kind not in get_args(Kind):
        raise ValueError(f"kind={kind!r} is unknown. {nearest_names(kind, get_args(Kind))}")


def no_effect(kind: Kind) -> float:
    """The importance of a feature that the model ignores."""
    return 1.0 if kind == "ratio" else 0.0


def summarise(result: "Result", kind: Kind) -> Summary:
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
    return Summary(repeats, repeats.mean(axis=1), spread(repeats), interval)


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


def rank_features(results: Sequence["Result"], kind: Kind) -> list[Hashable]:
    """Every feature of these results, by its mean scaled importance where it appears.

    Scaling first keeps the metric or the model with the largest numbers from deciding alone.
    """
    standings: dict[Hashable, list[float]] = {}
    for result in results:
        effects = scaled(summarise(result, kind).mean - no_effect(kind))
        for feature, effect in zip(result.features, effects.tolist(), strict=True):
            # A metric of the user's own may give NaN, which has no place in an order.
            standings.setdefault(feature, []).extend([] if math.isnan(effect) else [effect])
    means = {name: sum(own) / len(own) if own else -math.inf for name, own in standings.items()}
    return sorted(means, key=lambda name: -means[name])


def pick(values: HostArray, features: Sequence[Hashable], wanted: Sequence[Hashable]) -> HostArray:
    """The rows of `values` for the wanted features; NaN for one that is not among `features`."""
    position = {feature: index for index, feature in enumerate(features)}
    padded = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
    return padded[[position.get(feature, -1) for feature in wanted]]


def _ratios(result: "Result") -> tuple[HostArray, HostArray | None]:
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
        if interval is not None:  # other rows may have a loss, of which these say nothing
            interval = np.where(interval.any(axis=1, keepdims=True), np.nan, np.ones_like(interval))
        return ratios, interval
    if result.ratio_interval is not None:
        interval = result.ratio_interval
    elif interval is not None:  # a stored result may lack it
        interval = (1 + interval / baseline_loss).clip(min=0)
    return losses.clip(min=0) / baseline_loss, interval
