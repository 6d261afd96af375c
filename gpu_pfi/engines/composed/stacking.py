"""Stacks: a final estimator that takes the parts' predictions as its columns."""

import copy
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, is_sparse, namespace, to_host
from gpu_pfi.engines.base import Predictions, WrapperRefusal
from gpu_pfi.engines.composed import parts as p
from gpu_pfi.engines.margins import outputs_of
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import Model, Output, links
from gpu_pfi.models.forms import Linear
from gpu_pfi.models.readers import read


def stack(model: Any, outputs: p.Outputs) -> p.Composition:
    classifies = hasattr(model, "classes_")
    by_method: dict[str, Output] = {"predict_proba": "probability", "decision_function": "decision"}
    by_method["predict"] = "label" if classifies else "value"
    parts = [
        p.part(name, estimator, [by_method[method]])
        for (name, estimator), method in zip(named_parts(model), model.stack_method_, strict=True)
    ]
    final = p.part("final_estimator_", model.final_estimator_, outputs)
    if classifies:
        if isinstance(model._label_encoder, list):
            raise WrapperRefusal("it is a stack with several targets")
        p.require_classes([*parts, final], np.arange(len(model.classes_)))
    columns = partial(_columns, parts, classifies and len(model.classes_) == 2)

    form = _linear_form(model.final_estimator_)
    if form is None or (model.passthrough and not classifies and form.head.link != links.identity):

        def call(answers: list[Predictions], rows: Any = None) -> p.Combined:
            return _call_final(final.model, outputs, columns(answers), rows)

        known = final.model.rowwise and final.model.thread_safe
        return p.Composition(parts, call, calls=True, known=known, passthrough=model.passthrough)

    n_made = len(form.weights) - model.passthrough * model.n_features_in_

    def combine(answers: list[Predictions]) -> p.Combined:
        made = columns(answers[: len(parts)])
        xp = namespace(made[0])
        margins = xp.empty((len(made[0]), len(form.base), made[0].shape[2]))
        margins[...] = xp.asarray(form.base[:, None])
        # Term by term, since a matrix product may round equal rows differently.
        terms = (each[:, at : at + 1] for each in made for at in range(each.shape[1]))
        for weights, term in zip(xp.asarray(form.weights[:n_made, :, None]), terms, strict=True):
            margins += weights * term
        for answer in answers[len(parts) :]:
            margins += answer["decision" if classifies else "value"]
        labelled = p.with_labels({}, margins, outputs)
        scores = outputs_of(margins, form.head, outputs - {"label"})
        return p.Combined(scores | labelled.predictions, labelled.lead)

    direct = [_direct_part(model, form, n_made)] if model.passthrough else []
    return p.Composition(parts + direct, combine)


def named_parts(ensemble: Any) -> list[tuple[str, Any]]:
    """The fitted estimators of a vote or a stack."""
    names = [repr(name) for name, each in ensemble.estimators if each != "drop"]
    return list(zip(names, ensemble.estimators_, strict=True))


def _columns(parts: list[p.Part], binary: bool, answers: list[Predictions]) -> list[Array]:
    made = [answer[k] for each, answer in zip(parts, answers, strict=True) for k in each.outputs]
    return [each[:, -1:] for each in made] if binary else made


def _linear_form(final: Any) -> Linear | None:
    try:
        form = read(final) if hasattr(final, "coef_") else None
    except Unsupported:
        return None
    return form if isinstance(form, Linear) else None


def _direct_part(model: Any, form: Linear, n_made: int) -> p.Part:
    """The terms of a linear final estimator on X's own columns are a linear model of X."""
    from sklearn.utils import check_array

    direct, weights = copy.copy(model.final_estimator_), form.weights[n_made:].T
    direct.coef_ = weights[0] if direct.coef_.ndim == 1 else weights
    direct.intercept_, direct.n_features_in_ = np.zeros(len(weights)), weights.shape[1]
    take = partial(check_array, accept_sparse="csr")
    output: Output = "decision" if hasattr(model, "classes_") else "value"
    return p.part("final_estimator_", direct, [output], take=take)


def _call_final(final: Model, outputs: p.Outputs, columns: list[Array], rows: Any) -> p.Combined:
    X = p.as_rows(namespace(columns[0]).concatenate(columns, axis=1))
    if is_sparse(rows):
        from scipy import sparse

        X = sparse.hstack([X, rows], format=rows.format)
    elif rows is not None:
        X = np.hstack([X, rows])
    with final.predicting():
        made = final.predict(X, outputs)
    return p.Combined({key: p.as_tile(to_host(each), columns[0]) for key, each in made.items()})
