"""The data prepared once, then any number of models evaluated on it, by every entry point."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, Generic, Self, TypeAlias, TypeVar, Unpack, cast, overload

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.data import as_table, check_same_order
from gpu_pfi.data.checksum import checksum, checksum_of_parts
from gpu_pfi.data.dataset import Dataset, target_column
from gpu_pfi.data.loaders import gather, is_loader
from gpu_pfi.data.parts import has_parts
from gpu_pfi.errors import Unsupported
from gpu_pfi.execution.local import run_locally
from gpu_pfi.execution.outcome import Run
from gpu_pfi.execution.progress import progress_line
from gpu_pfi.execution.setup import metrics_of, parse_model
from gpu_pfi.execution.stopping import run_in_rounds
from gpu_pfi.metrics import Metric
from gpu_pfi.metrics.selection import is_several
from gpu_pfi.options import (
    ROW_OPTIONS,
    OptionKeywords,
    Options,
    OptionsButMetric,
    checked_options,
    repeatable,
)
from gpu_pfi.pickling import Pickled, evaluator_state
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.choice import sampled, sampled_rows

OneMetric: TypeAlias = str | Metric | Callable[..., Any]
SeveralMetrics: TypeAlias = list[Any] | tuple[Any, ...] | Mapping[Any, Any]
Answer = TypeVar("Answer", bound=Result | Comparison, covariant=True)

SMALL_SAMPLE = 1 / 8
"""To gather a larger share of the rows for a checksum costs more than to read all of them."""


class Evaluator(Pickled, Generic[Answer]):
    """Evaluates models on one set of rows and shuffles, which stay on their device between calls.

    `evaluator(model)` returns what `permutation_importance(model, X, y, **options)` would. Each
    call scores the data as it is then: after a change in place to `X`, `y` or an option's rows,
    they are prepared again with the same seed. Threads may share it. It pickles if its data and
    metrics do; the pickle has its own copy of the scored rows, and the same shuffles.

    Parameters
    ----------
    X, y
        As in `permutation_importance`. A DataLoader is gathered once, here, and never read again.
    **options
        Those of `permutation_importance`, such as `metric`, `n_repeats`, `features` and `seed`.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> evaluator = Evaluator(X, X[:, 1], metric="mse", seed=0)
    >>> results = [evaluator(Ridge(alpha).fit(X, X[:, 1])) for alpha in (1, 100)]
    >>> [int(result.importances_mean.argmax()) for result in results]
    [1, 1]
    """

    _data: Dataset
    _run: Run

    _source: tuple[Any, Any, OptionKeywords] | None
    """The user's own objects, if they are watched for changes."""

    @overload
    def __init__(
        self: "Evaluator[Result]",
        X: Any,
        y: Any = None,
        *,
        metric: OneMetric = "auto",
        **options: Unpack[OptionsButMetric],
    ) -> None: ...

    @overload
    def __init__(
        self: "Evaluator[Comparison]",
        X: Any,
        y: Any = None,
        *,
        metric: SeveralMetrics,
        **options: Unpack[OptionsButMetric],
    ) -> None: ...

    def __init__(self, X: Any, y: Any = None, **options: Any) -> None:
        keywords = repeatable(cast(OptionKeywords, options))
        source = None if is_loader(X) else (X, y, keywords)
        self._start(sampled(prepare(X, y, keywords)), run_locally, source)

    def __call__(self, model: Any) -> Answer:
        """A `Result`, or a `Comparison` where `metric` is a list or a dict."""
        data = dataset_of(self)
        options, parsed = data.options, parse_model(model, data)
        with progress_line(options.progress) as progress:
            try:
                if options.stops_early:
                    found = run_in_rounds(self._run, parsed, data, progress)
                else:
                    found = [outcome.result() for outcome in self._run(parsed, data, progress)]
            except Unsupported as reason:
                raise ValueError(
                    f"engine={options.engine!r} cannot serve this call: {reason}. "
                    'Pass engine="auto".'
                ) from None
        results = dict(zip(metrics_of(data), found, strict=True))
        several = is_several(options.metric)
        return cast(Answer, Comparison(results, by="metric") if several else results.popitem()[1])

    def _start(
        self, data: Dataset, run: Run, source: tuple[Any, Any, OptionKeywords] | None
    ) -> None:
        _check_results_fit(data)
        self._data, self._run, self._source, self._lock = data, run, source, threading.Lock()
        self._checksums = source and _checksums(*source, data.rows)

    def _state(self) -> dict[str, Any]:
        data = dataset_of(self)
        features = zip(data.names, data.groups, strict=True)
        return evaluator_state(vars(data.options), data.table, data.row_data, features, data.rows)

    def _restore(self, state: dict[str, Any]) -> None:
        data = prepare(state["X"], state["y"], state["options"])
        self._start(replace(data, rows=state["rows"]), run_locally, None)

    def __copy__(self) -> Self:
        """It shares the user's data, so it goes on watching."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def prepare(X: Any, y: Any, options: OptionKeywords) -> Dataset:
    """All of the user's rows, checked with the options. Of a DataLoader, only the sample."""
    if is_loader(X):
        return _prepare_loader(X, y, checked_options(options))
    check_same_order(X, y, "y")
    for name in ROW_OPTIONS:
        if isinstance(column := options.get(name), str):
            raise TypeError(
                f"{name} takes a value for each row, not a column's name. Pass {name}="
                f"X[{column!r}], and drop that column from X unless it is a feature."
            )
        check_same_order(X, options.get(name), name)
    return Dataset.checked(X, y, checked_options(options))


def _prepare_loader(loader: Any, y: Any, options: Options) -> Dataset:
    # Under `within` the sample depends on the labels, so it is drawn later, from all rows.
    later = None if options.within is None else options.n_samples
    now = options if later is None else replace(options, n_samples=None)
    found = gather(loader, y, now, lambda n_rows: sampled_rows(n_rows, now))
    applied = replace(options, n_samples=later, **found.paired_options(options))
    return replace(Dataset.checked(found.X, found.y, applied), rows=found.rows)


def evaluator_of(data: Dataset, run: Run = run_locally) -> Evaluator[Result | Comparison]:
    """For an entry point that has prepared the data itself, and needs no watch for changes."""
    evaluator: Evaluator[Result | Comparison] = object.__new__(Evaluator)
    evaluator._start(data, run, None)
    return evaluator


def dataset_of(evaluator: Evaluator[Any], refresh: bool = True) -> Dataset:
    """Its data, which `refresh` prepares again if the user has changed it in place."""
    with evaluator._lock:
        source, known = evaluator._source, evaluator._checksums
        if refresh and source and (not known or known != _checksums(*source, evaluator._data.rows)):
            evaluator._checksums = None  # Data that is refused must stay refused.
            evaluator._data = sampled(prepare(*source))
            evaluator._checksums = _checksums(*source, evaluator._data.rows)
        return evaluator._data


def by_metric(answer: Result | Comparison) -> dict[Hashable, Result]:
    return {answer.metric: answer} if isinstance(answer, Result) else dict(answer)


def _checksums(X: Any, y: Any, options: OptionKeywords, rows: HostArray | None) -> list[int] | None:
    """None where they cannot be found. Preparing the data then works, or says what is wrong."""
    if rows is not None and len(rows) > SMALL_SAMPLE * rows.max():
        rows = None
    try:
        whole = (checksum_of_parts if has_parts(X, y) else checksum)(X, rows)
        is_name = isinstance(y, str)
        if isinstance(y, int | tuple):
            table, names = as_table(X, y, options.get("axis", -1)), options.get("feature_names")
            is_name = target_column(y, table, cast(Any, names)) is not None
        watched = None if is_name else y, *map(options.get, ROW_OPTIONS)
        return [whole, *(checksum(values, rows) for values in watched if values is not None)]
    except Exception:
        return None


def _check_results_fit(data: Dataset) -> None:
    options = data.options
    cells = 16 * (1 if options.exact else options.n_repeats) + data.n_rows * options.per_row
    size = 8 * cells * len(data.groups) * len(metrics_of(data))
    # Asking for the free memory takes longer than a small call should spend on it.
    if size > 1 << 26 and size > (free := Device().free_memory()):
        raise ValueError(
            f"The result would take {size:,} bytes, and {free:,} are free. Pass fewer features "
            "or n_repeats, or leave out per_row."
        )
