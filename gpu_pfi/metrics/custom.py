"""Users' own metrics and scikit-learn's scorers. They run on the host, one variant at a time."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets
from gpu_pfi.metrics.base import CallingScorer, Definition, Scorer, WholeScorer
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
    """A metric of your own.

    Parameters
    ----------
    function
        Called as `function(y_true, y_pred)` on NumPy arrays, with `sample_weight=` if there are
        weights. It returns one number. With two classes, probabilities and decisions are those of
        the positive class alone. With more there is a column for each, unless `pos_label` is
        given: then they are that class's alone, and `y_true` is 1 for it and 0 for the rest.
    greater_is_better
        True for a score, False for an error. It is never guessed.
    needs
        "value", "label", "probability" or "decision". By default, what `predict` returns.
    name
        By default the function's own.

    Examples
    --------
    >>> worst = Metric(lambda y, predicted: abs(y - predicted).max(), greater_is_better=False)
    """

    function: Callable[..., float]
    _: KW_ONLY
    greater_is_better: bool
    needs: Output | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function={self.function!r} is not a function of (y_true, y_pred).")
        if not isinstance(self.greater_is_better, bool | np.bool_):
            raise TypeError(f"greater_is_better={self.greater_is_better!r} must be True or False.")
        if self.needs is not None and self.needs not in _NEEDS:
            raise ValueError(f"needs={self.needs!r} must be None or one of {_NEEDS}.")


def define_metric(metric: Metric) -> Definition:
    return Definition(
        metric.name or name_of(metric.function),
        partial(_Function, metric.function),
        (metric.needs,) if metric.needs else METHODS["predict"],
        bool(metric.greater_is_better),
        best=None if metric.greater_is_better else 0.0,
    )


def define_scorer(scorer: Any, name: str, one_class: bool) -> Definition:
    """For a scorer from `make_scorer`, which needs nothing of the model but its predictions.

    With `one_class` it is shown the positive class as 1 and the rest as 0.
    """
    methods = scorer._response_method
    methods = [methods] if isinstance(methods, str) else methods
    outputs = tuple(output for method in methods for output in METHODS[method])
    best = 0.0 if scorer._sign < 0 else None
    build = partial(_OneClassScorer if one_class else _Scorer, scorer)
    return Definition(name, build, outputs, greater_is_better=True, best=best)


def define_caller(function: Callable[..., Any], name: str) -> Definition:
    return Definition(name, partial(_Caller, function), (), greater_is_better=True, best=None)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _flat(columns: HostArray) -> HostArray:
    return columns[:, 0] if columns.shape[1] == 1 else columns


class _OnHost(Scorer):
    thread_safe = False

    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(definition, targets, output)
        self._function = function
        # Copies of y, the weights and the predictions, and as much again for the function.
        self.bytes_per_prediction = 32 + 32 * max(len(targets.classes), targets.n_targets)
        self._y = _flat(to_host(targets.row_data.y))
        weights = targets.row_data.weights
        self._weights = {} if weights is None else {"sample_weight": to_host(weights)}

    def _call(self, before: tuple[Any, ...], after: tuple[Any, ...]) -> float:
        # Copies, as the function may write to what it is given.
        weights = {name: values.copy() for name, values in self._weights.items()}
        score = self._function(*before, self._y.copy(), *after, **weights)
        try:
            return float(score)
        except (TypeError, ValueError):
            raise TypeError(
                f"metric {self.definition.name!r} returned {score!r}. It must return one number."
            ) from None


class _OfPredictions(_OnHost, WholeScorer):
    def scores(self, predictions: Array) -> Array:
        scores = [self._score(variant[None]) for variant in to_host(predictions)]
        return self.device.put(np.array(scores))

    def _as_predicted(self, predictions: HostArray, classes: list[Hashable]) -> HostArray:
        columns = _flat(predictions[0].T.copy())
        return np.asarray(classes)[columns] if self.output == "label" else columns

    def _mark_positive_rows(self) -> None:
        positions = self.targets.row_data.positions(self.targets.classes)
        self._y = (_flat(to_host(positions)) == self.positive).astype(int)

    @abstractmethod
    def _score(self, predictions: HostArray) -> float: ...


class _Function(_OfPredictions):
    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(function, definition, targets, output)
        if output in ("probability", "decision"):
            self.choose_positive()
        if self.positive is not None and len(targets.classes) > 2:
            self._mark_positive_rows()

    def _score(self, predictions: HostArray) -> float:
        if self.positive is not None:
            predictions = self.of_class(predictions, self.positive)[:, None]
        return self._call((), (self._as_predicted(predictions, self.targets.classes),))


class _Scorer(_OfPredictions):
    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(function, definition, targets, output)
        self._classes = targets.classes
        if len(targets.classes) == 2 and definition.pos_label in targets.classes:
            self.choose_positive()

    def _score(self, predictions: HostArray) -> float:
        classes = self._classes
        if self.output == "probability" and len(classes) == 2:
            predictions = np.stack([self.of_class(predictions, position) for position in (0, 1)], 1)
        elif self.output == "decision" and len(classes) == 2:
            predictions = self.of_class(predictions, 1)[:, None]
        answer = self._as_predicted(predictions, classes)
        method = next(name for name, outputs in METHODS.items() if self.output in outputs)
        stand_in = _stand_in(bool(classes))()
        vars(stand_in).update({method: _named(lambda X: answer, method)})
        if classes:
            stand_in.classes_ = np.asarray(classes)
        return self._call((stand_in, None), ())


class _OneClassScorer(_Scorer):
    """Left alone, scikit-learn would take the label 1 or the greater one, and refuse many."""

    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(function, definition, targets, output)
        self.choose_positive()
        if self.positive is not None:
            self._mark_positive_rows()
            self._classes = [0, 1]

    def _score(self, predictions: HostArray) -> float:
        if self.positive is not None and self.output == "label":
            predictions = (predictions == self.positive).astype(int)
        elif self.positive is not None:
            predictions = self.of_class(predictions, self.positive)[:, None]
        return super()._score(predictions)


class _Caller(_OnHost, CallingScorer):
    def score(self, model: Any, X: Any) -> float:
        return self._call((model, X), ())


def _named(function: Any, name: str) -> Any:
    function.__name__ = name  # scikit-learn tells its methods apart by their names
    return function


@cache
def _stand_in(classifier: bool) -> Any:
    """The class of an estimator that hands a scorer predictions which have been made already."""
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

    return type(
        "Predictions", (ClassifierMixin if classifier else RegressorMixin, BaseEstimator), {}
    )
