"""The data prepared once, then any number of models evaluated on it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, Self, TypeAlias, TypeVar, Unpack, cast, overload

from gpu_pfi.evaluation import Evaluation
from gpu_pfi.evaluation.reporting import as_asked
from gpu_pfi.evaluation.watch import Watch
from gpu_pfi.metrics import Metric
from gpu_pfi.options import OptionsButMetric
from gpu_pfi.results import Comparison, Result

OneMetric: TypeAlias = str | Metric | Callable[..., Any]
SeveralMetrics: TypeAlias = list[Any] | tuple[Any, ...] | Mapping[Any, Any]
Answer = TypeVar("Answer", bound=Result | Comparison, covariant=True)


class Evaluator(Generic[Answer]):
    """Evaluates models on one set of rows and shuffles, which stay on their device between calls.

    It takes the `X`, `y` and options of `permutation_importance`. Each call scores the data as it
    is then: after a change in place to `X`, `y` or `sample_weight`, they are prepared again with
    the same seed. Threads may share it. It pickles if its data and metrics do, and the pickle has
    its own copy of the scored rows, and the same shuffles.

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

    _watch: Watch | None = None
    _evaluation: Evaluation
    """An unpickled one has this in place of a watch, since nobody else holds its data."""

    @overload
    def __init__(
        self: "Evaluator[Result]",
        X: Any,
        y: Any,
        *,
        metric: OneMetric = "auto",
        **options: Unpack[OptionsButMetric],
    ) -> None: ...

    @overload
    def __init__(
        self: "Evaluator[Comparison]",
        X: Any,
        y: Any,
        *,
        metric: SeveralMetrics,
        **options: Unpack[OptionsButMetric],
    ) -> None: ...

    def __init__(self, X: Any, y: Any, **options: Any) -> None:
        self._watch = Watch(X, y, **options)

    def __call__(self, model: Any) -> Answer:
        """A `Result`, or a `Comparison` where `metric` is a list or a dict."""
        evaluation = self._current()
        results = evaluation.evaluate(evaluation.read(model))
        return cast(Answer, as_asked(results, evaluation.options.metric))

    def _current(self) -> Evaluation:
        return self._evaluation if self._watch is None else self._watch.refresh()

    def __getstate__(self) -> dict[str, Any]:
        data = self._current().data
        # A new view, or else an X in the same pickle would come back as the table's own array.
        table = data.table.take(slice(0, data.table.n_rows))
        return vars(self) | {"_watch": None, "_evaluation": Evaluation(replace(data, table=table))}

    def __copy__(self) -> Self:
        """It shares the user's data, so it must go on watching."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
