"""Users' own metrics. Unless they are `per_row`, they run on the host, one variant at a time."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets
from gpu_pfi.errors import NotFinite
from gpu_pfi.metrics.base import CallingScorer, Definition, Scorer, WholeScorer
from gpu_pfi.metrics.per_row import RowFunction
from gpu_pfi.metrics.torch_losses import define_loss, is_torch_loss
from gpu_pfi.models import Output
from gpu_pfi.pickling import Pickled

METHODS: dict[str, tuple[Output, ...]] = {
    "predict": ("value", "label"),
    "predict_proba": ("probability",),
    "decision_function": ("decision",),
}
_NEEDS = tuple(output for outputs in METHODS.values() for output in outputs)


@dataclass(frozen=True)
class Metric(Pickled):
    """A metric of your own, to pass as `metric=`.

    A built-in metric needs no `Metric`: its name is faster, and `help(permutation_importance)`
    lists them. Nor does a torch loss module. A `Metric` is called on the host, once for each
    shuffle, unless it is `per_row`. NaN in y reaches the function, which may take it for a mask.

    Parameters
    ----------
    function
        Called as `function(y_true, y_pred)` on NumPy arrays, with `sample_weight=` if there are
        weights. It returns one number. With two classes, probabilities and decisions are those of
        the positive class alone. With more there is a column for each, unless `pos_label` is
        given: then they are that class's alone, and `y_true` is 1 for it and 0 for the rest.
        A torch module is called as in training, `function(y_pred, y_true)` on tensors.
    greater_is_better
        True for a score, False for an error. It is never guessed.
    needs
        "value", "label", "probability" or "decision". By default, what `predict` returns.
    name
        What results call it. By default, the function's own name.
    per_row
        Says that `function(y_true, y_pred)` returns a number for each row, from that row alone. The
        metric is their mean, under any weights. It then serves `confidence`, `per_row`,
        `n_repeats="exact"` and `tolerance`. The function gets any rows, many shuffles at once, as
        NumPy arrays on the CPU and CuPy arrays on a GPU. Labels that are not numbers come as their
        positions among the model's classes, or beside one class's scores as 1 for it and else 0.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_pfi import Metric, permutation_importance
    >>> def worst_error(y_true, y_pred):
    ...     return abs(y_true - y_pred).max()
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> metric = Metric(worst_error, greater_is_better=False)
    >>> result = permutation_importance(lambda X: 2 * X[:, 0], X, 2 * X[:, 0], metric=metric)
    >>> result.metric, result.baseline, (result.importances_mean > 0).tolist()
    ('worst_error', 0.0, [True, False])

    With a loss for each row, it has intervals:

    >>> cubed = Metric(lambda y, p: abs(y - p) ** 3, greater_is_better=False, per_row=True)
    >>> result = permutation_importance(lambda X: X[:, 0], X, X[:, 0], metric=cubed, confidence=0.9)
    >>> bool(result.interval[0, 0] > 0)
    True
    """

    function: Callable[..., Any]
    _: KW_ONLY
    greater_is_better: bool
    needs: Output | None = None
    name: str | None = None
    per_row: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function={self.function!r} is not a function of (y_true, y_pred).")
        if not isinstance(self.greater_is_better, bool | np.bool_):
            raise TypeError(f"greater_is_better={self.greater_is_better!r} must be True or False.")
        if not isinstance(self.per_row, bool | np.bool_):
            raise TypeError(f"per_row={self.per_row!r} must be True or False.")
        if self.needs is not None and is_torch_loss(self.function):
            raise ValueError("A torch loss gets the model's output as it is. Leave out needs.")
        if self.needs is not None and self.needs not in _NEEDS:
            raise ValueError(f"needs={self.needs!r} must be None or one of {_NEEDS}.")


def define_metric(metric: Metric, pos_label: Hashable) -> Definition:
    name = metric.name or name_of(metric.function)
    if is_torch_loss(metric.function):
        loss = define_loss(metric.function, metric.per_row, bool(metric.greater_is_better))
        return replace(
            loss, name=name, fallback=loss.fallback and replace(loss.fallback, name=name)
        )
    return Definition(
        name,
        partial(RowFunction if metric.per_row else _Function, metric.function),
        (metric.needs,) if metric.needs else METHODS["predict"],
        bool(metric.greater_is_better),
        best=None if metric.greater_is_better else 0.0,
        has_positive=metric.needs in ("probability", "decision"),
        pos_label=pos_label,
        masks=True,
    )


def define_caller(function: Callable[..., Any], name: str) -> Definition:
    """Define a function of `(model, X, y)`, for which greater is better as in scikit-learn."""
    return Definition(name, partial(_Caller, function), (), greater_is_better=True, best=None)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _flat(columns: HostArray) -> HostArray:
    return columns[:, 0] if columns.shape[1] == 1 else columns


class _OnHost(Scorer):
    """Calls a function that we do not know, with y and the weights as NumPy arrays."""

    thread_safe = False

    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(definition, targets, output)
        self._function = function
        # We copy y, the weights and the predictions, and allow the function as much again.
        self.bytes_per_prediction = 32 + 32 * max(len(targets.classes), targets.n_targets)
        self._y = _flat(to_host(targets.row_data.y))
        if targets.n_targets > 1:
            self._y = self._y.reshape(-1, *targets.shape)
        weights = targets.row_data.weights
        self._weights = {} if weights is None else {"sample_weight": to_host(weights)}

    def _call(self, before: tuple[Any, ...], after: tuple[Any, ...]) -> float:
        """Call it with y between these arguments. It gets copies, as it may write to them."""
        weights = {name: values.copy() for name, values in self._weights.items()}
        score = self._function(*before, self._y.copy(), *after, **weights)
        try:
            return float(score)
        except (TypeError, ValueError):
            raise TypeError(
                f"metric {self.definition.name!r} returned {score!r}. It must return one number."
            ) from None


class HostScorer(_OnHost, WholeScorer):
    """Hands a function each variant's predictions, shaped as an estimator would return them."""

    def scores(self, predictions: Array) -> Array:
        scores = [self._score(variant[None]) for variant in to_host(predictions)]
        return self.device.put(np.array(scores))

    def _as_predicted(self, predictions: HostArray, classes: list[Hashable]) -> HostArray:
        columns: HostArray = self.as_rows(predictions)
        return np.asarray(classes)[columns] if self.output == "label" else columns

    def _mark_positive_rows(self) -> None:
        """Replace y by 1 for the positive class and 0 for the rest."""
        positions = self.targets.row_data.positions(self.targets.classes)
        self._y = (_flat(to_host(positions)) == self.positive).astype(int)

    @abstractmethod
    def _score(self, predictions: HostArray) -> float: ...


class _Function(HostScorer):
    row_advice = "If it is the mean of one, have it return them all and pass Metric(per_row=True)."

    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(function, definition, targets, output)
        if self.positive is not None and len(targets.classes) > 2:
            self._mark_positive_rows()

    def _score(self, predictions: HostArray) -> float:
        if self.positive is not None:
            predictions = self.of_class(predictions, self.positive)[:, None]
        score = self._call((), (self._as_predicted(predictions, self.targets.classes),))
        if math.isnan(score) and (gaps := self.targets.row_data.gaps):
            raise NotFinite(f"metric {self.definition.name!r} is NaN, and {gaps}")
        return score


class _Caller(_OnHost, CallingScorer):
    def score(self, model: Any, X: Any) -> float:
        return self._call((model, X), ())
