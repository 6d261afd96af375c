"""The data prepared once, then any number of models evaluated on it."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar, Unpack, cast, overload

from gpu_pfi.evaluation import Evaluation
from gpu_pfi.evaluation.reporting import as_asked
from gpu_pfi.metrics import Metric
from gpu_pfi.options import BesideMetric
from gpu_pfi.results import Comparison, Result

OneMetric: TypeAlias = str | Metric | Callable[..., Any]
SeveralMetrics: TypeAlias = list[Any] | tuple[Any, ...] | Mapping[Any, Any]
Answer = TypeVar("Answer", bound=Result | Comparison, covariant=True)


class Evaluator(Generic[Answer]):
    """Evaluates models on one set of rows and shuffles, which stay on their device between calls.

    It takes the `X`, `y` and options of `permutation_importance`. It does not copy `X`, so make a
    new one after changing the data. Threads may share it. It pickles if its data and metrics do,
    and the copy has the same rows and shuffles.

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

    @overload
    def __init__(
        self: "Evaluator[Result]",
        X: Any,
        y: Any,
        *,
        metric: OneMetric = "auto",
        **options: Unpack[BesideMetric],
    ) -> None: ...

    @overload
    def __init__(
        self: "Evaluator[Comparison]",
        X: Any,
        y: Any,
        *,
        metric: SeveralMetrics,
        **options: Unpack[BesideMetric],
    ) -> None: ...

    def __init__(self, X: Any, y: Any, **options: Any) -> None:
        self._evaluation = Evaluation.of(X, y, **options)

    def __call__(self, model: Any) -> Answer:
        """A `Result`, or a `Comparison` where `metric` is a list or a dict."""
        evaluation = self._evaluation
        results = evaluation.evaluate(evaluation.read(model))
        return cast(Answer, as_asked(results, evaluation.options.metric))
