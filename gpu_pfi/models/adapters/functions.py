"""Models that are one function of X."""

import copy
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from gpu_pfi.arrays import Array, HostArray, on_gpu, to_host
from gpu_pfi.models.adapters import meaning
from gpu_pfi.models.adapters.outputs import (
    as_array,
    as_columns,
    as_decision,
    as_numbers,
    check_no_nan,
    check_probabilities,
    check_width,
    count_rows,
    first_largest,
    logits_to_probabilities,
    positions_in,
)
from gpu_pfi.models.base import Model, Output

Returns: TypeAlias = Literal["value", "probability", "logit", "label"]

_SERVED: dict[Returns, frozenset[Output]] = {
    "value": frozenset({"value"}),
    "probability": frozenset({"probability", "label"}),
    "logit": frozenset({"decision", "probability", "label"}),
    "label": frozenset({"label"}),
}


@dataclass(frozen=True, eq=False)
class Predictor:
    """Says what a function or network returns.

    Parameters
    ----------
    function : callable or torch.nn.Module
        Takes rows of X and returns shape (n_rows,) or (n_rows, k).
    output : {"value", "probability", "logit", "label"}
        Probabilities and logits have a column for each class or, with two classes, a lone one for
        the second.
    classes : sequence, optional
        The classes, in the order of the columns. By default they are 0 to k - 1 if y holds only
        such numbers, and else the sorted values of y, of which there must be k.

    Examples
    --------
    >>> model = Predictor(lambda X: X[:, 0] - X[:, 1], output="logit", classes=["no", "yes"])
    """

    function: Callable[[Any], Any]
    _: KW_ONLY
    output: Returns
    classes: Any = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"function must be callable; got {type(self.function).__name__}. For an "
                "estimator, pass one of its methods, such as model.predict."
            )
        if self.output not in tuple(_SERVED):
            raise ValueError(f"output must be one of {list(_SERVED)}; got {self.output!r}.")
        if self.classes is None:
            return
        if self.output == "value":
            raise ValueError("classes has no meaning with output='value'. Leave it out.")
        classes = to_host(as_array(self.classes))
        if classes.dtype.kind == "U" and not all(isinstance(one, str) for one in self.classes):
            classes = np.array(self.classes, dtype=object)  # NumPy would turn numbers into text
        if classes.ndim != 1 or len(classes) < 2 or len(set(classes.tolist())) < len(classes):
            raise ValueError(
                f"classes must be a sequence of two or more distinct labels; got {self.classes!r}."
            )
        object.__setattr__(self, "classes", classes.copy())


class Function(Model):
    """One call gives every output. `returns` is None until the metrics have settled it."""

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
        self._written = "model" if callable(original) else "function"
        self._checked_on_gpu = False
        self._declare(returns)

    def _declare(self, returns: Returns | None) -> None:
        self._returns = returns
        if returns is None:
            self.task, self.outputs = None, frozenset()
        else:
            self.task = "regression" if returns == "value" else "classification"
            self.outputs = _SERVED[returns]

    def settle(self, needs: Collection[Output] | None, labels: Any, sample: Any) -> Model:
        if self.task == "regression" or self.classes is not None:
            return self
        if self.task is None and needs is not None and not needs:
            return self
        settled = copy.copy(self)
        returns = self._returns or meaning.bare_output(needs, self._written)
        settled._declare(returns)
        if returns == "label":
            settled.classes = to_host(labels())
        elif returns != "value":
            width = self._columns(copy.deepcopy(sample())).shape[1]
            settled.classes = meaning.infer_classes(
                to_host(labels()), width, self._written, returns
            )
        return settled

    def predict(self, X: Any, outputs: Collection[Output]) -> dict[Output, Array]:
        columns = self._columns(X)
        if self._returns == "value":
            return {"value": as_numbers(columns, copy=not self.rowwise)}
        assert self.classes is not None, "settle() comes before predict()"
        if self._returns == "label":
            remedy = meaning.undeclared_label_remedy(self._written)
            return {"label": positions_in(self.classes, columns, remedy)}

        scores = as_numbers(columns, copy=not self.rowwise)
        check_width(scores, self.classes)
        logits = self._returns == "logit"
        if not logits and not (on_gpu(scores) and self._checked_on_gpu):
            check_probabilities(scores, sums=self.sums_to_one)
            self._checked_on_gpu = on_gpu(scores)  # once, since a check waits for the GPU
        found: dict[Output, Array] = {}
        if "probability" in outputs:
            found["probability"] = logits_to_probabilities(scores) if logits else scores
        if "decision" in outputs:
            found["decision"] = as_decision(scores)
        if "label" in outputs:
            if not found:
                check_no_nan(scores)
            found["label"] = first_largest(scores, 0.0 if logits else 0.5)
        return found

    def _call(self, X: Any) -> Any:
        return self._function(X)

    def _columns(self, X: Any) -> Array:
        n_rows = count_rows(X)
        return as_columns(self._call(X), n_rows)
