"""Models that are one function of X."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, to_host
from gpu_pfi.data.conversion import as_array, count_rows
from gpu_pfi.models.adapters import task, traits
from gpu_pfi.models.adapters.outputs import (
    as_columns,
    as_decision,
    as_numbers,
    as_rows,
    check_no_nan,
    first_largest,
    logits_to_probabilities,
)
from gpu_pfi.models.base import Output
from gpu_pfi.pickling import Pickled

Returns: TypeAlias = Literal["value", "probability", "logit", "label"]

_OUTPUTS_OF: dict[Returns, frozenset[Output]] = {
    "value": frozenset({"value"}),
    "probability": frozenset({"probability", "label"}),
    "logit": frozenset({"logit", "decision", "probability", "label"}),
    "label": frozenset({"label"}),
}

# An infinite logit, as of a masked class, stands for a probability and is no fault. This one gives
# the same probability, and the difference of two is finite in float32.
_LARGEST_LOGIT = 1e36


@dataclass(frozen=True, eq=False, init=False)
class Predictor(Pickled):
    """Says how to call a model, and what it returns.

    Pass one as `model` wherever a function or a torch module returns probabilities or logits, or
    needs more than `model(X)`. Estimators and Boosters say these things themselves.

    Parameters
    ----------
    model : callable, torch.nn.Module or estimator
        Takes rows of X and returns shape (n_rows,) or (n_rows, k), or values of any shape that
        begins with n_rows. With `forward` it may be any object. `function` is another name for it.
        An estimator or Booster stands for its method for `output`, or else for `predict`. A tree or
        linear model, or such a method of one, keeps its fast engine.
    output : {"value", "probability", "logit", "label"}
        What the model returns: estimates of y, scores of its classes, or the classes themselves.
        Probabilities and logits have a column for each class or, with two classes, a lone one for
        the second. If y has a column of 0 and 1 for each of them, they are of several labels at
        once. With `forward` it may be left out where the metric takes values or labels.
    classes : sequence, optional
        The classes, in the order of the columns. For an estimator's own method they are by default
        its `classes_`. Otherwise they are 0 to k - 1 if y holds 0 and only such numbers, and else
        the sorted values of y, of which there must be k.
    forward : callable, optional
        `forward(model, X)` calls the model and returns its predictions. A torch module is in eval
        mode, without gradients, and X is a tensor on its device and dtype. Where X holds text, or
        this dtype would change a whole number or blur a column, a frame comes as it is and an array
        of numbers as a tensor of its own dtype. A dict or tuple holds tensors of their own dtypes.
        Any other model gets X as it is.

    Examples
    --------
    A function that returns the logit of "yes":

    >>> import numpy as np
    >>> import gpu_pfi
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] > 0, "yes", "no")
    >>> model = gpu_pfi.Predictor(lambda X: 3 * X[:, 0], output="logit", classes=["no", "yes"])
    >>> result = gpu_pfi.permutation_importance(model, X, y, seed=0)
    >>> result.metric, result.importances_mean.round(1).tolist()
    ('auc', [0.5, 0.0])

    A model that returns more than its prediction:

    >>> def network(X):
    ...     return {"mean": 2 * X[:, 1], "hidden": X}
    >>> model = gpu_pfi.Predictor(network, output="value", forward=lambda net, X: net(X)["mean"])
    >>> result = gpu_pfi.permutation_importance(model, X, 2 * X[:, 1], seed=0)
    >>> (result.importances_mean > 0).tolist()
    [False, True]
    """

    model: Any
    output: Returns | None
    classes: Any
    forward: Callable[[Any, Any], Any] | None = None

    def __init__(
        self,
        model: Any = None,
        *,
        output: Returns | None = None,
        classes: Any = None,
        forward: Callable[[Any, Any], Any] | None = None,
        function: Callable[[Any], Any] | None = None,
    ) -> None:
        if model is not None and function is not None:
            raise TypeError("model and function are two names for one argument. Pass only model.")
        model = function if model is None else model
        if forward is not None and not callable(forward):
            raise TypeError(f"forward must be a function of (model, X); got {forward!r}.")
        if forward is None and not callable(_method_for(model, output)):
            raise TypeError(
                f"model must be callable; got {type(model).__name__}. Pass one of its methods, "
                "such as model.predict, or say how to call it with forward=lambda model, X: ...."
            )
        if output not in tuple(_OUTPUTS_OF) and not (output is None and forward is not None):
            raise ValueError(f"output must be one of {list(_OUTPUTS_OF)}; got {output!r}.")
        if classes is not None and output is None:
            raise ValueError("classes needs output='probability', 'logit' or 'label' with it.")
        if classes is not None and output == "value":
            raise ValueError("classes has no meaning with output='value'. Leave it out.")
        classes = checked_classes(classes)
        vars(self).update(model=model, output=output, classes=classes, forward=forward)

    @property
    def function(self) -> Any:
        """The model as a function of X."""
        if self.forward is None:
            return _method_for(self.model, self.output)
        return partial(self.forward, self.model)


def _method_for(model: Any, output: Returns | None) -> Any:
    """The model, or an estimator's method for this output. None if it has no such method."""
    if callable(model):
        return model
    own = {"probability": "predict_proba", "logit": "decision_function"}.get(str(output), "predict")
    if hasattr(model, own) and not is_instance(model, "xgboost", "Booster"):
        return getattr(model, own)
    if hasattr(model, "classes_"):  # Its `predict` gives labels.
        return None
    return getattr(model, "inplace_predict", None) or getattr(model, "predict", None)


def checked_classes(given: Any) -> HostArray | None:
    if given is None:
        return None
    classes = to_host(as_array(given))
    if classes.dtype.kind == "U" and not all(isinstance(one, str) for one in given):
        classes = np.array(given, dtype=object)  # NumPy would turn numbers into text.
    if classes.ndim != 1 or len(classes) < 2 or len(set(classes.tolist())) < len(classes):
        raise ValueError(
            f"classes must be a sequence of two or more distinct labels; got {given!r}."
        )
    return classes.copy()


class Function(task.InferringModel):
    """One call gives every output. `returns` is None until it is inferred from the metrics."""

    sums_to_one = True

    def __init__(
        self,
        original: Any,
        function: Callable[[Any], Any],
        returns: Returns | None = None,
        classes: HostArray | None = None,
    ) -> None:
        self.original = original
        self.classes = classes
        self._function = function
        has_forward = isinstance(original, Predictor) and original.forward is not None
        self._in_messages = "model, forward=forward" if has_forward else "model"
        self._how_called = "forward(model, X)" if has_forward else "model(X)"
        self._declare(returns)

    def _declare(self, returns: Returns | None) -> None:
        self._returns = returns
        if returns is None:
            self.task, self.outputs = None, frozenset()
        else:
            self.task = "regression" if returns == "value" else "classification"
            self.outputs = _OUTPUTS_OF[returns]
        # The engines of trees and linear models, which are known row by row, make no raw scores.
        scores = returns if returns == "logit" or returns == "probability" else None
        self.raw_scores = None if self.rowwise else scores

    def infer_task(self, needs: Collection[Output] | None, labels: Any, sample: Any) -> Self:
        model = self
        if needs and set(needs) == {"raw"} and self.raw_scores and self.classes is None:
            # A torch loss reads y itself, which may then hold soft labels or an ignored index.
            model = copy.copy(self)
            model._declare("value")
        model = task.InferringModel.infer_task(model, needs, labels, sample)
        if "raw" in (needs or ()) and model.output_shape is None and not self.rowwise:
            model = copy.copy(model)
            model._rows(copy.deepcopy(sample()))  # The model may write to its input.
        return model

    def _declared_classes(self) -> HostArray | None:
        return traits.classes_behind(self._function)

    def _describe_scores(self, X: Any) -> tuple[int, str, str]:
        rows = self._rows(X)
        return (
            as_columns(rows, len(rows), self._how_called).shape[1],
            self._in_messages,
            str(self._returns),
        )

    def predict(self, X: Any, outputs: Collection[Output]) -> dict[Output, Array]:
        rows = self._rows(X)
        if self._returns == "value":
            return {"value": as_numbers(rows.reshape(len(rows), -1), copy=not self.rowwise)}
        columns = as_columns(rows, len(rows), self._how_called)
        if "raw" in outputs and len(outputs) == 1:
            return {"raw": as_numbers(columns, copy=True)}
        scores = self._as_output(columns, str(self._returns), self._in_messages)
        if self._returns == "label":
            return {"label": scores}
        logits = self._returns == "logit"
        found: dict[Output, Array] = {"raw": scores} if "raw" in outputs else {}
        if "probability" in outputs:
            found["probability"] = logits_to_probabilities(scores) if logits else scores
        if "decision" in outputs:
            found["decision"] = as_decision(scores)
        if "logit" in outputs:
            found["logit"] = as_decision(scores.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))
        if "label" in outputs:
            if not found:
                check_no_nan(scores)
            found["label"] = first_largest(scores, 0.0 if logits else 0.5)
        return found

    def _call(self, X: Any) -> Any:
        return self._function(X)

    def _rows(self, X: Any) -> Array:
        n_rows = len(X) if type(X) is np.ndarray else count_rows(X)
        with self.predicting():
            rows = as_rows(self._call(X), n_rows, self._how_called)
        self.output_shape = rows.shape[1:]
        return rows
