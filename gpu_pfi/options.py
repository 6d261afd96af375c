"""The options of a call, checked before any work is done."""

import copy
import math
import re
import secrets
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import numpy as np

from gpu_pfi.backend.cgroups import cores_within_limits
from gpu_pfi.errors import nearest_names

EngineName: TypeAlias = Literal[
    "auto", "forest", "linear", "network", "kernel", "neighbours", "stacked"
]


class OptionsButMetric(TypedDict, total=False):
    """For overloads, in which `metric` decides the type of the answer."""

    n_repeats: int | Literal["exact"]
    n_samples: float | None
    features: Iterable[Hashable] | Mapping[Any, Any] | None
    feature_names: Iterable[Hashable] | None
    axis: int
    sample_weight: Any
    within: Any
    clusters: Any
    offset: Any
    pos_label: Hashable
    conditional: bool
    confidence: float | None
    per_row: bool
    tolerance: float | None
    time_limit: float | None
    seed: int | None
    device: str
    engine: EngineName
    batch_size: int | None
    n_jobs: int | None
    memory_limit: float | None
    progress: bool | Literal["auto"]


class OptionKeywords(OptionsButMetric, total=False):
    """The options, for entry points that pass them on. `permutation_importance` describes them."""

    metric: Any


@dataclass(frozen=True, kw_only=True)
class Options:
    metric: Any = "auto"
    n_repeats: Any = 10
    n_samples: Any = None
    features: Any = None
    feature_names: Any = None
    axis: int = -1
    sample_weight: Any = None
    within: Any = None
    clusters: Any = None
    offset: Any = None
    pos_label: Hashable = None
    conditional: bool = False
    confidence: float | None = None
    per_row: bool = False
    tolerance: float | None = None
    time_limit: float | None = None
    seed: Any = None
    device: str = "auto"
    engine: str = "auto"
    batch_size: int | None = None
    n_jobs: int | None = None
    memory_limit: Any = None
    progress: Any = "auto"

    @property
    def exact(self) -> bool:
        return isinstance(self.n_repeats, str)

    @property
    def stops_early(self) -> bool:
        return self.tolerance is not None or self.time_limit is not None

    @property
    def interval_option(self) -> str | None:
        """The option that asks for intervals, for errors to name."""
        names = "tolerance", "time_limit", "confidence"
        return next((name for name in names if getattr(self, name)), None)

    @property
    def by_row(self) -> bool:
        """Whether each row's part in an importance is needed."""
        return self.confidence is not None or bool(self.per_row)

    @property
    def n_threads(self) -> int:
        n_jobs = int(self.n_jobs or -1)
        return n_jobs if n_jobs > 0 else max(1, count_cores() + 1 + n_jobs)

    @property
    def n_processes(self) -> int:
        return 1 if self.n_jobs is None else self.n_threads


OPTION_NAMES = [field.name for field in fields(Options)]

ROW_OPTIONS = "sample_weight", "within", "clusters", "offset"
"""Those that hold a value for each row."""


def require(holds: bool, argument: str, value: object, allowed: str) -> None:
    if not holds:
        raise ValueError(f"{argument}={value!r} is not allowed. Pass {allowed}.")


def is_whole(value: object, least: float = -math.inf) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_real(value: object, above: float, below: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and above < float(value) < below


def _is_one_of(value: object, *allowed: object) -> bool:
    return isinstance(value, str | bool | np.bool_) and value in allowed


def checked_seed(seed: Any) -> int:
    require(seed is None or is_whole(seed, -1), "seed", seed, "a whole number from 0 up, or None")
    return secrets.randbits(32) if seed is None or seed == -1 else int(seed)


def nearest_option(name: str, known: Sequence[str]) -> str:
    """The sentence that ends an error about an unknown option, which may be another library's."""
    ours = {"random_state": "seed", "scoring": "metric"}
    ours |= dict.fromkeys(("groups", "group", "group_id", "qid"), "clusters")
    ours |= dict.fromkeys(("base_margin", "init_score", "baseline"), "offset")
    is_known = ours.get(name) in known
    return f"Did you mean {ours[name]!r}?" if is_known else nearest_names(name, known)


def checked_options(keywords: Mapping[str, Any]) -> Options:
    """With the seed drawn."""
    for name in keywords.keys() - OPTION_NAMES:
        raise TypeError(f"{name!r} is not an option. {nearest_option(name, OPTION_NAMES)}")
    given = Options(**keywords)
    samples, device = given.n_samples, given.device
    rules = {
        "n_repeats": (
            is_whole(given.n_repeats, 1) or _is_one_of(given.n_repeats, "exact"),
            'a whole number from 1 up, or "exact"',
        ),
        "n_samples": (
            samples is None
            or (is_whole(samples, -1) and samples not in (0, 1))
            or (not is_whole(samples) and _is_real(samples, 0, math.nextafter(1, 2))),
            "a number of rows from 2 up, a fraction up to 1.0, or None for all rows",
        ),
        "confidence": (
            given.confidence is None or _is_real(given.confidence, 0, 1),
            "a level between 0 and 1, such as 0.95, or None",
        ),
        "device": (
            isinstance(device, str) and bool(re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device)),
            '"auto", "cpu", "cuda", or a GPU by number, such as "cuda:1"',
        ),
        "engine": (
            _is_one_of(given.engine, *get_args(EngineName)),
            "one of " + ", ".join(f'"{name}"' for name in get_args(EngineName)),
        ),
        "tolerance": (
            given.tolerance is None or _is_real(given.tolerance, 0, 1),
            "a share of the largest importance between 0 and 1, such as 0.02, or None",
        ),
        "time_limit": (
            given.time_limit is None or _is_real(given.time_limit, 0, math.inf),
            "a number of seconds above 0, or None",
        ),
        "batch_size": (
            given.batch_size is None or is_whole(given.batch_size, 1),
            "a number of rows from 1 up, or None",
        ),
        "n_jobs": (
            given.n_jobs is None or (is_whole(given.n_jobs) and given.n_jobs != 0),
            "a count, -1 for all cores, or None",
        ),
        "memory_limit": (
            given.memory_limit is None or _is_real(given.memory_limit, 0, math.inf),
            "a number of bytes, such as 2**30, or None",
        ),
        "axis": (is_whole(given.axis), "the number of the axis of X that holds the features"),
        "pos_label": (isinstance(given.pos_label, Hashable), "one of the model's classes"),
        "conditional": (_is_one_of(given.conditional, True, False), "True or False"),
        "per_row": (_is_one_of(given.per_row, True, False), "True or False"),
        "progress": (_is_one_of(given.progress, True, False, "auto"), 'True, False or "auto"'),
    }
    for argument, (holds, allowed) in rules.items():
        require(holds, argument, getattr(given, argument), allowed)
    if given.conditional and given.exact:
        raise ValueError('conditional=True does not go with n_repeats="exact". Pass a number.')
    if given.conditional and given.within is not None:
        raise ValueError(
            "within does not go with conditional=True, which chooses its own sets of rows to "
            "shuffle among. Leave out one of them, or condition on each label's rows in turn with "
            "compare_subgroups."
        )
    if given.conditional and given.confidence:
        raise ValueError(
            "confidence does not go with conditional=True: the strata are fitted to the same rows, "
            "so an interval would hold the truth too seldom. Leave out one of them, or shuffle "
            "related features together with features=correlated_groups(X)."
        )
    whole = {
        'n_repeats="exact"': given.exact,
        "per_row": given.per_row,
        "conditional": given.conditional,
    }
    for other, is_given in whole.items():
        if given.stops_early and is_given:
            raise ValueError(
                f"{given.interval_option} does not go with {other}, which needs the same rows for "
                "every feature. Leave out one of them; n_samples also makes a run shorter."
            )
    if given.confidence and given.n_repeats == 1 and not given.stops_early:
        raise ValueError('confidence needs n_repeats of 2 or more, or "exact".')
    n_repeats = given.n_repeats if given.exact else int(given.n_repeats)
    given = replace(given, feature_names=_checked_names(given.feature_names))
    return replace(given, seed=checked_seed(given.seed), n_repeats=n_repeats)


def _checked_names(given: Any) -> list[Hashable] | None:
    if given is None:
        return None
    allowed = "a list with a name for each column of X, in order"
    ordered = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set | frozenset)
    require(ordered, "feature_names", given, allowed)
    names = list(given.tolist() if hasattr(given, "tolist") else given)
    require(all(isinstance(name, Hashable) for name in names), "feature_names", given, allowed)
    return names


@cache
def count_cores() -> int:
    import joblib  # unlike os.cpu_count, it minds affinity and container quotas

    return cores_within_limits(int(joblib.cpu_count()))


def repeatable(options: OptionKeywords) -> OptionKeywords:
    """Options that mean the same each time: the seed is drawn, and lists are our own."""
    options = options.copy()
    options["seed"] = checked_seed(options.get("seed"))
    if "features" in options:
        options["features"] = _own(options["features"])
    if "feature_names" in options:
        options["feature_names"] = _checked_names(options["feature_names"])
    if isinstance(options.get("metric"), list | dict):
        options["metric"] = copy.copy(options["metric"])
    return options


def _own(features: Any) -> Any:
    if isinstance(features, Mapping):
        return {name: _own(columns) for name, columns in features.items()}
    if isinstance(features, np.ndarray):
        return features.copy()
    return list(features) if isinstance(features, Iterator | list | set) else features
