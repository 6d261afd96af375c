"""A tree or linear model whose output the user has declared, and which keeps its fast engine."""

from dataclasses import replace
from typing import Any

from gpu_pfi.backend.arrays import HostArray, is_instance
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.adapters.functions import Function, Predictor, Returns
from gpu_pfi.models.base import Model, Output
from gpu_pfi.models.forms import Form
from gpu_pfi.models.objective import Objective
from gpu_pfi.models.recognition import final_estimators, library_of, named_steps

_SOURCES: dict[str, tuple[Output, ...]] = {
    "predict": ("value", "label"),
    "inplace_predict": (),
    "predict_proba": ("probability",),
    "decision_function": ("decision",),
}
"""What each of an estimator's methods may return. A Booster's objective decides for itself."""

_LIBRARIES = {"xgboost", "lightgbm", "catboost"}
_MODULES = (
    *("sklearn.tree.", "sklearn.linear_model.", "sklearn.discriminant_analysis"),
    *("sklearn.ensemble._forest", "sklearn.ensemble._gb", "sklearn.ensemble._hist_gradient"),
)


def owner_of(predictor: Predictor) -> Any:
    """The tree or linear model, or the pipeline that ends in one, whose own method it calls."""
    method = predictor.function
    owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
    if predictor.forward is not None or owner is None or name not in _SOURCES:
        return None
    last = (named_steps(owner) or [("", None)])[-1][1]
    is_known = library_of(type(last)) in _LIBRARIES or type(last).__module__.startswith(_MODULES)
    is_known = is_known or is_instance(last, "sklearn.svm", "LinearSVC", "LinearSVR")
    return owner if is_known and getattr(owner, name) == method else None


def declared(predictor: Predictor, inner: Model) -> Model | None:
    """`inner` adapts the predictor's `owner_of`. None where only calling the method is sure."""
    method, returns, owner = predictor.function, predictor.output, inner.original
    is_booster = type(owner).__name__ == "Booster"
    sources = ("value", "probability", "decision") if is_booster else _SOURCES[method.__name__]
    source = next((each for each in sources if each in inner.outputs), None)
    if inner.task is None and is_booster:  # It has a custom objective.
        source = "value"
    if (source, returns) == ("probability", "logit") and owner is predictor.model:
        raise ValueError(
            "model is a Booster whose objective makes it predict probabilities, not logits. Pass "
            "the Booster itself, or output='probability'."
        )
    # The other engines of a pipeline take its last step to mean what it says itself.
    is_bare = final_estimators(owner) == [owner]
    changes = is_bare and source in ("value", "decision") and returns != "label"
    if returns is None or not inner.rowwise or not (source == returns or changes):
        return None
    if predictor.classes is not None if returns == "label" else inner.multilabel:
        return None
    return Declared(inner, method, returns, predictor.classes, predictor)


class Declared(Function):
    """Calls `function`, whose answer is that of the known model `inner`, or its margins."""

    rowwise = True

    def __init__(
        self,
        inner: Model,
        function: Any,
        returns: Returns,
        classes: HostArray | None,
        given: Any = None,
    ) -> None:
        super().__init__(inner.original, function, returns, classes)
        self._inner, self._given = inner, inner.original if given is None else given
        # The fast engines make no logits but as decisions.
        self.outputs, self.decides_by_logit = self.outputs - {"logit"}, returns == "logit"
        self.feature_names, self.n_features = inner.feature_names, inner.n_features
        self.gpu = "never" if inner.gpu == "never" else "as given"
        self.sums_to_one = getattr(inner, "sums_to_one", False)
        # Threads would not have the caller's settings of scikit-learn, nor XGBoost its own device.
        self.thread_safe = False

    @property
    def given(self) -> Any:
        return self._given

    @property
    def objective(self) -> Objective:
        return self._inner.objective

    @property
    def inner(self) -> Model:
        return self._inner

    def complete_form(self, form: Form) -> Form:
        form = self._inner.complete_form(form)
        head, n_outputs = form.head, len(form.base)
        name = getattr(self._function, "__name__", "")
        decides = name == "decision_function" or self._inner.outputs == {"decision"}
        link = links.identity if decides else head.link
        is_estimate = decides or self._inner.task != "classification"
        if self._returns == "logit":
            if n_outputs == 2 or link is not links.identity:
                raise Unsupported("its declared logits are not the margins of a fast engine")
            link = links.sigmoid if n_outputs == 1 else links.softmax
        elif self._returns == "probability" and is_estimate and link is not links.sigmoid:
            raise Unsupported("its declared probabilities are not known to lie in [0, 1]")
        if self._returns != "label":
            rule: Any = "margin" if self._returns == "logit" else "probability"
            head = replace(head, link=link, label_rule=rule, second_class_at_zero=False)
        return replace(form, head=head)  # type: ignore[type-var]
