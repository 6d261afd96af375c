"""Stacks: a final estimator that takes the parts' predictions as its columns."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, is_sparse, namespace, to_host
from gpu_pfi.engines.base import Predictions, WrapperRefusal
from gpu_pfi.engines.composed import parts as p
from gpu_pfi.engines.composed.final_trees import SLOTS_PER_ROW, Answers, FinalTrees
from gpu_pfi.engines.margins import outputs_of
from gpu_pfi.errors import Unsupported, reading_model
from gpu_pfi.models import Output, links
from gpu_pfi.models.forms import Forest, Form, Linear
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

    def predict(X: Any) -> Answers:
        with final.model.predicting():
            return {key: to_host(each) for key, each in final.model.predict(X, outputs).items()}

    def call(answers: list[Predictions], rows: Any = None) -> p.Combined:
        made = columns(answers)
        return p.Combined(_as_tiles(predict(_final_input(made, rows)), made[0]))

    form = _form_of(model.final_estimator_)
    if isinstance(form, Forest) and not (model.passthrough or len(form.category_nodes)):
        trees = FinalTrees(predict, form, n_columns := model.final_estimator_.n_features_in_)
        kept = SLOTS_PER_ROW * (8 + len(outputs) * 8 * (len(form.base) + 1) + n_columns)
        by_cell = partial(_by_cell, trees, columns)
        return p.Composition(parts, by_cell, calls=True, literal=call, bytes_kept=kept)
    if not isinstance(form, Linear) or (
        model.passthrough and not classifies and form.head.link != links.identity
    ):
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


def _form_of(final: Any) -> Form | None:
    try:
        with reading_model():
            form = read(final)
    except Unsupported:
        return None
    # A kernel of degree 1 is read as linear too, but has no coefficients to take apart.
    return None if isinstance(form, Linear) and "coef_" not in vars(final) else form


def _direct_part(model: Any, form: Linear, n_made: int) -> p.Part:
    """The terms of a linear final estimator on X's own columns are a linear model of X."""
    from sklearn.utils import check_array

    direct, weights = copy.copy(model.final_estimator_), form.weights[n_made:].T
    direct.coef_ = weights[0] if direct.coef_.ndim == 1 else weights
    direct.intercept_, direct.n_features_in_ = np.zeros(len(weights)), weights.shape[1]
    take = partial(check_array, accept_sparse="csr")
    output: Output = "decision" if hasattr(model, "classes_") else "value"
    return p.part("final_estimator_", direct, [output], take=take)


def _final_input(columns: list[Array], rows: Any = None) -> Any:
    X = p.as_rows(namespace(columns[0]).concatenate(columns, axis=1))
    if is_sparse(rows):
        from scipy import sparse

        return sparse.hstack([X, rows], format=rows.format)
    return X if rows is None else np.hstack([X, rows])


def _as_tiles(answers: Answers, like: Array) -> Predictions:
    return {output: p.as_tile(rows, like) for output, rows in answers.items()}


def _by_cell(
    trees: FinalTrees, columns: Callable[..., list[Array]], answers: list[Predictions]
) -> p.Combined:
    made = columns(answers)
    found, is_near = trees(_final_input(made))
    if len(made) < is_near.shape[1]:  # A part has a column for each class.
        starts = np.cumsum([0, *(each.shape[1] for each in made[:-1])])
        is_near = np.logical_or.reduceat(is_near, starts, axis=1)
    return p.Combined(_as_tiles(found, made[0]), unsure=p.as_tile(is_near, made[0]))
