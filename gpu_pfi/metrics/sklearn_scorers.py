"""scikit-learn's scorers. No other module reads their private classes and attributes.

scikit-learn is imported only inside functions, so that a call without it does not wait for it.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial, wraps
from numbers import Real
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data.targets import Targets
from gpu_pfi.errors import nearest_names
from gpu_pfi.metrics.base import Definition, Scorer, Unsuited
from gpu_pfi.metrics.catalogue import BY_NAME, LABELS, PROBABILITIES, VALUES
from gpu_pfi.metrics.custom import METHODS, HostScorer, name_of
from gpu_pfi.metrics.deviances import Deviance
from gpu_pfi.metrics.settings import converted
from gpu_pfi.models import Output
from gpu_pfi.models.recognition import exact_class, library_of

# These scorers score the second of two classes, though their functions take no `pos_label`.
_OF_SECOND_CLASS = "roc_auc", "positive_likelihood_ratio", "neg_negative_likelihood_ratio"

# The `score` methods that are a named scorer of the estimator's predictions and nothing else.
_PLAIN_SCORES = {
    ("sklearn", "RegressorMixin.score"): "r2",
    ("sklearn", "ClassifierMixin.score"): "accuracy",
    ("sklearn", "KNeighborsClassifier.score"): "accuracy",
    ("catboost", "CatBoostRegressor.score"): "r2",
    ("catboost", "CatBoostClassifier.score"): "accuracy",
}


def _has_class(scorer: object, name: str) -> bool:
    """Test for exactly this class, since a subclass may score in another way."""
    return type(scorer) is getattr(sys.modules.get("sklearn.metrics._scorer"), name, None)


def _is_sklearns(function: Any) -> bool:
    """Test by identity, since `functools.wraps` gives a user's function the same names."""
    module = sys.modules.get(function.__module__) if library_of(function) == "sklearn" else None
    return getattr(module, name_of(function), None) is function


def is_from_make_scorer(metric: object) -> bool:
    return _has_class(metric, "_Scorer")


def define_by_name(given: str, pos_label: Hashable) -> Definition:
    """Define a named scorer. If it has a positive class, that is chosen as for our own metrics."""
    from sklearn.metrics import get_scorer, get_scorer_names

    name = given.lower()
    if name not in get_scorer_names():
        hint = nearest_names(given, [*BY_NAME, *get_scorer_names()])
        raise ValueError(f"metric={given!r} is unknown. {hint}")
    scorer = get_scorer(name)
    has_positive = name in _OF_SECOND_CLASS or _takes_positive(scorer)
    return _define(scorer, name, pos_label if has_positive else None, has_positive)


def define_scorer(scorer: Any) -> Definition:
    """Define a scorer from `make_scorer`, which keeps its own positive class."""
    name = ("neg_" if scorer._sign < 0 else "") + name_of(scorer._score_func)
    pos_label = _arguments(scorer)["pos_label"] if _takes_positive(scorer) else None
    return _define(scorer, name, pos_label, has_positive=False)


def _arguments(scorer: Any) -> dict[str, Any]:
    """The defaults of the scorer's function, under the options that the scorer passes."""
    parameters = inspect.signature(scorer._score_func).parameters
    return {name: each.default for name, each in parameters.items()} | dict(scorer._kwargs)


def _takes_positive(scorer: Any) -> bool:
    # A mean over the classes of labels accepts a `pos_label`, and ignores it.
    of_labels = scorer._response_method == "predict"
    averaged = of_labels and scorer._kwargs.get("average", "binary") != "binary"
    return not averaged and "pos_label" in _arguments(scorer)


def _define(scorer: Any, name: str, pos_label: Hashable, has_positive: bool) -> Definition:
    """Define the scorer as a built-in metric where the two are sure to be equal, else as itself.

    With `has_positive` we choose the positive class. Without it the scorer does.
    """
    methods = scorer._response_method
    methods = [methods] if isinstance(methods, str) else methods
    negated = scorer._sign < 0
    itself = Definition(
        name,
        partial(_CalledScorer, scorer),
        outputs=tuple(output for method in methods for output in METHODS[method]),
        greater_is_better=True,
        best=0.0 if negated else None,
        has_positive=has_positive,
        pos_label=pos_label,
    )
    built_in = _built_in_for(scorer._score_func, itself.outputs)
    if built_in is None:
        return itself

    options = {key: value for key, value in scorer._kwargs.items() if key != "pos_label"}
    if (parameter := built_in.parameter) and parameter.keyword:
        given = _arguments(scorer)[parameter.keyword]
        if not isinstance(given, Real) or (setting := converted(parameter, given)) is None:
            return itself
        built_in = replace(built_in, setting=setting)
        options.pop(parameter.keyword, None)
    two_classes_only = built_in.has_positive and not options
    if options == {"average": "macro"} and built_in.has_positive and built_in.outputs == LABELS:
        built_in = replace(built_in, has_positive=False)
    elif options and not (options == {"multi_class": "ovr"} and built_in.outputs == PROBABILITIES):
        return itself
    # scikit-learn matches columns of probabilities or decisions to the classes that y holds.
    needs_every_class = built_in.outputs not in (VALUES, LABELS)
    build = built_in.build

    def build_if_equal(definition: Definition, targets: Targets, output: Output) -> Scorer:
        two = len(targets.classes) == 2
        one_against_rest = has_positive and (two or pos_label is not None)
        if not one_against_rest and (
            (two_classes_only and not two)
            or (needs_every_class and not targets.class_weights.all())
        ):
            raise Unsuited
        if build is Deviance and targets.n_targets > 1:
            raise Unsuited  # scikit-learn's deviances refuse several targets.
        return build(definition, targets, output)

    return replace(
        built_in,
        name=name,
        build=build_if_equal,
        greater_is_better=True,
        best=None if negated == built_in.greater_is_better else built_in.best,
        negated=negated,
        pos_label=pos_label,
        fallback=itself,
    )


def _built_in_for(function: Any, outputs: tuple[Output, ...]) -> Definition | None:
    """Find the built-in metric that equals the function, and limit it to these outputs."""
    name = name_of(function)
    built_in = next((each for each in BY_NAME.values() if each.sklearn_function == name), None)
    if built_in is None or not _is_sklearns(function):
        return None
    if not {"value", "label"} & set(outputs):
        built_in = replace(built_in, outputs=tuple(o for o in outputs if o in built_in.outputs))
    return built_in if built_in.outputs and set(built_in.outputs) <= set(outputs) else None


class _CalledScorer(HostScorer):
    """Calls a scorer on a stand-in estimator, which returns predictions that we have made.

    Where we choose the positive class, the scorer sees it as 1 and the rest as 0. Left alone, it
    would take the label 1 or the greater label, and refuse more than two classes.
    """

    def __init__(
        self, function: Callable[..., Any], definition: Definition, targets: Targets, output: Output
    ) -> None:
        super().__init__(function, definition, targets, output)
        self._relabelled = self.positive is not None
        if self._relabelled:
            self._mark_positive_rows()
        elif len(targets.classes) == 2 and definition.pos_label in targets.classes:
            self.choose_positive()  # The result reports the scorer's own choice.

    def _score(self, predictions: HostArray) -> float:
        classes = self.targets.classes
        if self._relabelled and self.positive is not None:
            classes = [0, 1]
            if self.output == "label":
                predictions = (predictions == self.positive).astype(int)
            else:
                predictions = self.of_class(predictions, self.positive)[:, None]
        if self.output == "probability" and len(classes) == 2:
            predictions = np.stack([self.of_class(predictions, position) for position in (0, 1)], 1)
        elif self.output == "decision" and len(classes) == 2:
            predictions = self.of_class(predictions, 1)[:, None]
        answer = self._as_predicted(predictions, classes)

        def predict(X: None) -> HostArray:
            return answer

        # scikit-learn tells an estimator's methods apart by their names.
        predict.__name__ = next(name for name, outputs in METHODS.items() if self.output in outputs)
        stand_in = _stand_in_class(bool(classes))()
        setattr(stand_in, predict.__name__, predict)
        if classes:
            stand_in.classes_ = np.asarray(classes)
        return self._call((stand_in, None), ())


@cache
def _stand_in_class(classifier: bool) -> Any:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

    mixin = ClassifierMixin if classifier else RegressorMixin
    return type("Predictions", (mixin, BaseEstimator), {})


def scorers_of_predictions(
    scorer: Any, estimator: Any, y: Any, weights: Any
) -> dict[Hashable, Any]:
    """Turn what `check_scoring` returns into scorers that need only the estimator's predictions.

    A single scorer has the key None. The dict is empty if any scorer needs more than predictions.
    """
    named = scorer._scorers if _has_class(scorer, "_MultimetricScorer") else {None: scorer}
    plain = {name: _plain_scorer(each, estimator, y) for name, each in named.items()}
    if y is None or None in plain.values():
        return {}
    return {name: _with_given_targets(each, y, weights) for name, each in plain.items()}


def _plain_scorer(scorer: Any, estimator: Any, y: Any) -> Any:
    """Return the scorer from `make_scorer` that equals this one, or None."""
    from sklearn.metrics import get_scorer

    if not _has_class(scorer, "_PassthroughScorer"):
        return scorer if is_from_make_scorer(scorer) else None
    kind = None if "score" in getattr(estimator, "__dict__", ()) else exact_class(estimator)
    if kind == "Pipeline":
        return _plain_scorer(scorer, estimator.steps[-1][1], y)
    if kind == "FrozenEstimator":
        return _plain_scorer(scorer, estimator.estimator, y)
    if kind is not None and kind.endswith("SearchCV"):
        own = estimator.scorer_
        own = own[estimator.refit] if isinstance(own, dict) else own
        return _plain_scorer(own, estimator.best_estimator_, y)
    method = estimator.score
    library = library_of(method)
    name = _PLAIN_SCORES.get((library, getattr(method, "__qualname__", "")))
    pools_targets = library == "catboost" and np.ndim(y) > 1
    if name is None or pools_targets or getattr(method, "__self__", None) is not estimator:
        return None
    return get_scorer(name)


def _with_given_targets(scorer: Any, y: Any, weights: Any) -> Any:
    """Engines hand a function flat arrays, but a user's may rely on y being a Series."""
    from sklearn.metrics import make_scorer

    function = scorer._score_func
    if _is_sklearns(function):
        return scorer

    @wraps(function)
    def with_given(_: Any, predicted: Any, **options: Any) -> Any:
        if weights is not None and "sample_weight" in options:
            options["sample_weight"] = copy.copy(weights)
        return function(copy.copy(y), predicted, **options)

    return make_scorer(
        with_given,
        response_method=scorer._response_method,
        greater_is_better=scorer._sign > 0,
        **scorer._kwargs,
    )
