"""scikit-learn's wrappers and ensembles as compositions. A new one is a function and a line here.

A last piece is written against `xp` where the library's own would take longer than the parts do.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace
from gpu_pfi.engines.base import Predictions, WrapperRefusal
from gpu_pfi.engines.composed import parts as p
from gpu_pfi.engines.composed.calibration import calibrated
from gpu_pfi.engines.composed.stacking import named_parts, stack
from gpu_pfi.engines.composed.targets import transformed_target
from gpu_pfi.models import Output, links


def _numbered(estimators: Any, outputs: Callable[[Any], Any]) -> list[p.Part]:
    return [p.part(f"estimators_[{n}]", each, outputs(each)) for n, each in enumerate(estimators)]


def _validated(model: Any, **rules: Any) -> p.Convert:
    from sklearn.utils.validation import validate_data

    return partial(validate_data, model, reset=False, accept_sparse=["csr", "csc"], **rules)


def _column(answers: list[Predictions], output: Output) -> list[Array]:
    return [answer[output] for answer in answers]


def _joined(arrays: list[Array]) -> Array:
    return namespace(arrays[0]).concatenate(arrays, axis=1)


def _passing_on(model: Any, outputs: p.Outputs) -> p.Composition:
    inner = p.part("estimator_", model.estimator_, outputs)
    return p.Composition([inner], None, _validated(model, ensure_all_finite=False))


def _elimination(model: Any, outputs: p.Outputs) -> p.Composition:
    take = getattr(model, "_transform_for_estimator", model.transform)
    columns = np.flatnonzero(model.support_)
    inner = p.part("estimator_", model.estimator_, outputs, take=take, columns=columns)
    return p.Composition([inner], None)


def _threshold(model: Any, outputs: p.Outputs) -> p.Composition:
    estimator = getattr(model, "estimator_", model.estimator)
    if "label" not in outputs:
        return p.Composition([p.part("estimator_", estimator, outputs)], None)
    score: Output = "decision" if model.response_method == "decision_function" else "probability"
    if model.response_method == "auto":
        score = p.first_output(estimator, "probability", "decision")
    if hasattr(model, "best_threshold_"):
        threshold, pos_label = model.best_threshold_, model._curve_scorer._get_pos_label()
    else:
        usual = 0.5 if score == "probability" else 0.0
        threshold = usual if isinstance(model.threshold, str) else model.threshold
        pos_label = model.pos_label
    first_is_positive = pos_label is not None and pos_label == estimator.classes_[0]

    def combine(answers: list[Predictions]) -> p.Combined:
        scores = answers[0][score]
        if first_is_positive:
            scores = -scores if score == "decision" else p.both_classes(scores)[:, :1]
        scores = scores[:, -1:]
        labels = scores < threshold if first_is_positive else scores >= threshold
        return p.Combined(answers[0] | {"label": labels.astype(np.int32)}, abs(scores - threshold))

    return p.Composition([p.part("estimator_", estimator, outputs - {"label"} | {score})], combine)


def _one_vs_rest(model: Any, outputs: p.Outputs) -> p.Composition:
    first = model.estimators_[0]
    score = p.first_output(first, "decision", "probability")
    wanted = {score if output == "label" else output for output in outputs}
    parts = _numbered(model.estimators_, lambda _: wanted)
    one_label = model.label_binarizer_.y_type_ == "multiclass"
    last_wins = one_label and "label" in outputs and _last_class_wins_ties(model)

    def combine(answers: list[Predictions]) -> p.Combined:
        made = {k: _joined([each[:, -1:] for each in _column(answers, k)]) for k in wanted}
        lead = None
        if "label" in outputs and one_label:
            scores = made[score][:, :: -1 if last_wins else 1]
            labelled, lead, _ = p.with_labels({}, scores, outputs)
            made["label"] = len(parts) - 1 - labelled["label"] if last_wins else labelled["label"]
        elif "label" in outputs:
            margins = made[score] - (0.5 if score == "probability" else 0.0)
            made["label"] = (margins > 0).astype(np.int32)
            lead = abs(margins).min(axis=1, keepdims=True)
        if "probability" in made and one_label:
            total = made["probability"].sum(axis=1, keepdims=True)
            made["probability"] /= total + (total == 0)
        return p.Combined(made, lead)

    return p.Composition(parts, combine)


def _last_class_wins_ties(model: Any) -> bool:
    """scikit-learn's releases differ in this, so its own code is asked."""
    from sklearn.dummy import DummyRegressor

    tied, row = copy.copy(model), np.zeros((1, 1))
    tied.estimators_ = [DummyRegressor().fit(row, [0.0])] * len(model.estimators_)
    return bool(tied.predict(row)[0] == model.classes_[-1])


def _multi_output(model: Any, outputs: p.Outputs) -> p.Composition:
    parts = _numbered(model.estimators_, lambda _: outputs)
    if outputs == {"value"}:
        return p.Composition(
            parts, lambda answers: p.Combined({"value": _joined(_column(answers, "value"))})
        )
    own = [np.asarray(each.model.classes) for each in parts]
    classes = np.unique(np.concatenate(own))
    positions = [np.searchsorted(classes, each).astype(np.int32) for each in own]

    def combine(answers: list[Predictions]) -> p.Combined:
        made: Predictions = {}
        if "label" in outputs:
            pairs = zip(positions, _column(answers, "label"), strict=True)
            made["label"] = _joined([namespace(at).asarray(to)[at] for to, at in pairs])
        if "probability" in outputs and len(classes) == 2:
            # Each target's is that of the second class, which its part may never have seen.
            pairs = zip(positions, _column(answers, "probability"), strict=True)
            made["probability"] = _joined([each[:, -1:] * int(to[-1]) for to, each in pairs])
        return p.Combined(made)

    return p.Composition(parts, combine)


def _vote(model: Any, outputs: p.Outputs) -> p.Composition:
    by_voting: dict[str, Output] = {"soft": "probability", "hard": "label"}
    output = by_voting.get(getattr(model, "voting", ""), "value")
    parts = [p.part(name, each, [output]) for name, each in named_parts(model)]
    weights = model._weights_not_none
    weights = None if weights is None else [float(weight) for weight in weights]
    if output == "label":
        p.require_classes(parts, np.arange(len(model.classes_)))

    def combine(answers: list[Predictions], literal: bool = False) -> p.Combined:
        votes = _column(answers, output)
        if output == "value":
            return p.Combined({"value": p.average(votes, weights)})
        if output == "probability":
            return p.mean_probability(votes, outputs, literal, weights)
        tally = _tally(votes, len(model.classes_), weights or [1.0] * len(votes))
        return p.Combined(p.with_labels({}, tally, outputs).predictions)

    return p.Composition(parts, combine, literal=partial(combine, literal=True))


def _tally(labels: list[Array], n_classes: int, weights: Any, against: float = 0.0) -> Array:
    """Each class's summed weights. A vote for another class counts `against` times its weight."""
    xp = namespace(labels[0])
    classes = xp.arange(n_classes, dtype=np.int32)[:, None]
    total = xp.zeros((len(labels[0]), n_classes, labels[0].shape[2]))
    for each, weight in zip(labels, weights, strict=True):
        chosen = each == classes
        total += xp.where(chosen, weight, against * weight) if against else chosen * weight
    return total


def _bag(model: Any, outputs: p.Outputs) -> p.Composition:
    vote = p.first_output(model.estimators_[0], "probability", "label")
    wanted = {each if each in ("value", "decision") else vote for each in outputs}
    parts = [
        each._replace(take=partial(_select, columns), columns=columns)
        for each, columns in zip(
            _numbered(model.estimators_, lambda _: wanted), model.estimators_features_, strict=True
        )
    ]

    def all_classes(each: p.Part, answer: Array) -> Array:
        """A part's rows may have lacked a class."""
        xp, own = namespace(answer), np.asarray(each.model.classes)
        if vote == "label":
            return _tally([xp.asarray(own)[answer]], model.n_classes_, [1.0])
        if len(own) == model.n_classes_:
            wide = p.both_classes(answer) if "label" in outputs else answer
            return wide.astype(np.float64, copy=False)
        made = xp.zeros((len(answer), model.n_classes_, answer.shape[2]))
        made[:, xp.asarray(own)] = p.both_classes(answer) if len(own) == 2 else answer
        return made

    def combine(answers: list[Predictions]) -> p.Combined:
        means = {output: p.average(_column(answers, output)) for output in wanted - {vote}}
        if vote not in wanted:
            return p.Combined(means)
        votes = list(map(all_classes, parts, _column(answers, vote)))
        voted = p.mean_probability(votes, outputs, True)
        return p.Combined(means | voted.predictions, None if vote == "label" else voted.lead)

    return p.Composition(parts, combine, _validated(model, dtype=None, ensure_all_finite=False))


def _select(columns: HostArray, X: Any) -> Any:
    return X[:, columns]


def _boosted_classes(model: Any, outputs: p.Outputs) -> p.Composition:
    parts, n_classes = _numbered(model.estimators_, lambda _: ["label"]), int(model.n_classes_)
    if n_classes < 2:
        raise WrapperRefusal("the classifier knows one class only")
    p.require_classes(parts, model.classes_)
    weights = model.estimator_weights_[: len(parts)].tolist()

    def combine(answers: list[Predictions]) -> p.Combined:
        scores = _tally(_column(answers, "label"), n_classes, weights, -1 / (n_classes - 1))
        scores /= float(model.estimator_weights_.sum())
        scores = scores[:, 1:] - scores[:, :1] if n_classes == 2 else scores
        made = p.with_labels({"decision": scores}, scores, outputs).predictions
        if "probability" in outputs:
            link = links.sigmoid if n_classes == 2 else links.softmax
            made["probability"] = link(scores / (n_classes - 1))
        return p.Combined(made)

    return p.Composition(parts, combine, model._check_X)


def _boosted_median(model: Any, outputs: p.Outputs) -> p.Composition:
    def combine(answers: list[Predictions]) -> p.Combined:
        xp = namespace(answers[0]["value"])
        values = xp.stack(_column(answers, "value"), axis=-1)
        order = xp.argsort(values, axis=-1)
        running = xp.asarray(model.estimator_weights_)[order].cumsum(axis=-1)
        middle = (running >= 0.5 * running[..., -1:]).argmax(axis=-1)[..., None]
        median = xp.take_along_axis(values, xp.take_along_axis(order, middle, -1), -1)
        return p.Combined({"value": median[..., 0]})

    return p.Composition(_numbered(model.estimators_, lambda _: outputs), combine, model._check_X)


WRAPPERS: dict[str | None, Callable[[Any, p.Outputs], p.Composition]] = {
    "AdaBoostClassifier": _boosted_classes,
    "AdaBoostRegressor": _boosted_median,
    "BaggingClassifier": _bag,
    "BaggingRegressor": _bag,
    "CalibratedClassifierCV": calibrated,
    "FixedThresholdClassifier": _threshold,
    "MultiOutputClassifier": _multi_output,
    "MultiOutputRegressor": _multi_output,
    "OneVsRestClassifier": _one_vs_rest,
    "RANSACRegressor": _passing_on,
    "RFE": _elimination,
    "RFECV": _elimination,
    "SelfTrainingClassifier": _passing_on,
    "StackingClassifier": stack,
    "StackingRegressor": stack,
    "TransformedTargetRegressor": transformed_target,
    "TunedThresholdClassifierCV": _threshold,
    "VotingClassifier": _vote,
    "VotingRegressor": _vote,
}
"""By `exact_class`, which is None for a subclass and for an instance with a method of its own."""
