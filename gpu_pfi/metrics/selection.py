"""From the `metric` option to scorers."""

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpu_pfi.data.targets import RowData, Targets, check_labels
from gpu_pfi.metrics import custom, sklearn_scorers, torch_losses
from gpu_pfi.metrics.base import Definition, RowLosses, Scorer, SumScorer, Unsuited
from gpu_pfi.metrics.catalogue import BY_NAME
from gpu_pfi.metrics.deviances import Deviance
from gpu_pfi.metrics.multilabel import bind_multilabel, is_multilabel, takes_each_label
from gpu_pfi.metrics.one_target import bind_one_target
from gpu_pfi.metrics.settings import with_given_setting, with_model_setting
from gpu_pfi.models import Model, Output
from gpu_pfi.models.adapters.scales import refusal


def is_several(metric: object) -> bool:
    return isinstance(metric, list | tuple | Mapping)


def define_all(metric: Any, pos_label: Hashable) -> list[tuple[Hashable, Definition | None]]:
    """Each metric with its key in a `Comparison`. None stands for "auto"."""
    if isinstance(metric, Mapping):
        keyed = [(key, _define(each, pos_label)) for key, each in metric.items()]
    else:
        defined = [
            _define(each, pos_label) for each in (metric if is_several(metric) else [metric])
        ]
        keyed = [(each.name if each else "auto", each) for each in defined]
    keys = [key for key, _ in keyed]
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(
            f"metric lists {keys}, but needs one or more different names. "
            'A dict such as {"name": metric} gives each its own.'
        )
    return keyed


def _define(metric: Any, pos_label: Hashable) -> Definition | None:
    if isinstance(metric, Definition):  # `compare_outputs` makes one for each class or target.
        return metric
    if isinstance(metric, custom.Metric):
        return custom.define_metric(metric, pos_label)
    if isinstance(metric, str):
        if metric.lower() == "auto":
            return None
        name, at, setting = metric.lower().partition("@")
        if name in BY_NAME:
            definition = replace(BY_NAME[name], pos_label=pos_label)
            return with_given_setting(definition, setting) if at else definition
        return sklearn_scorers.define_by_name(metric, pos_label)
    if sklearn_scorers.is_from_make_scorer(metric):
        return sklearn_scorers.define_scorer(metric)
    if torch_losses.is_torch_loss(metric):
        return torch_losses.define_loss(metric)
    if callable(metric) and _takes_model(metric):
        return custom.define_caller(metric, custom.name_of(metric))
    raise TypeError(
        f"metric={metric!r} is not a name, a Metric or a scorer of (model, X, y). For a function "
        "of (y_true, y_pred), pass gpu_pfi.Metric(function, greater_is_better=...), with "
        'needs="probability" if it takes probabilities or scores, as log_loss and roc_auc_score do.'
    )


def _takes_model(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    try:
        bound = signature.bind("model", "X", "y")
    except TypeError:
        return False
    # A metric whose third parameter is optional, such as its weights, would bind as well.
    third = list(bound.arguments)[2:]
    return not third or "weight" not in third[0]


def needs_of(definitions: Collection[Definition | None]) -> list[Output] | None:
    """Each metric's first choice of output, as `Model.infer_task` takes them."""
    needs = [each.outputs[0] for each in definitions if each and each.outputs]
    # The user's own metric gets values in the shape in which the model returns them.
    if any(each and each.masks and each.outputs[0] == "value" for each in definitions):
        needs.append("raw")
    return needs if all(definitions) else None


def check_classes(definitions: Collection[Definition | None], model: Model, rows: RowData) -> None:
    """Refuse labels that the model lacks, unless only scorers of (model, X, y) will read y."""
    if not all(each and each.masks for each in definitions):
        rows.check_complete()
    if model.classes is not None and needs_of(definitions) != []:
        check_labels(rows.labels(), model.classes)


def bind_all(
    definitions: Collection[Definition | None], model: Model, targets: Targets, pos_label: Hashable
) -> list[Scorer]:
    """A scorer for each definition. None stands for "auto"."""
    check_classes(definitions, model, targets.row_data)
    if pos_label is not None and not targets.classes:
        raise ValueError("pos_label is for classifiers, and this is not one. Leave it out.")
    if pos_label is not None and pos_label not in targets.classes:
        raise ValueError(
            f"pos_label={pos_label!r} is not one of the model's classes, which are "
            f"{targets.classes[:10]}. Pass one of them, or None."
        )
    several = is_multilabel(model, targets)
    auto = replace(BY_NAME["logloss"], pos_label=pos_label) if several else None
    scorers = [bind(d or auto or automatic(model, pos_label), model, targets) for d in definitions]
    if pos_label is not None:
        _check_positive_is_used(scorers, pos_label)
    return scorers


def automatic(model: Model, pos_label: Hashable) -> Definition:
    """What "auto" stands for. It depends on the model, and never on the rows."""
    if model.off_scale:
        if not (objective := model.objective).only_orders:
            raise ValueError(refusal(model.off_scale))
        chosen = BY_NAME["ndcg" if objective.predicts == "relevance" else "c_index"]
    elif model.classes is None:
        chosen = BY_NAME["rmse" if pos_label is None else "auc"]
    elif model.multilabel and "probability" in model.outputs:
        chosen = BY_NAME["logloss"]  # AUC would need rows of every label.
    else:
        chosen = BY_NAME["auc" if len(model.classes) == 2 or pos_label is not None else "logloss"]
        if not model.outputs & set(chosen.outputs):
            chosen = BY_NAME["accuracy"]
    return replace(chosen, pos_label=pos_label)


def name_for(definition: Definition | None, model: Model, pos_label: Hashable) -> str:
    """What a result of this model would call the metric. None stands for "auto"."""
    return with_model_setting(definition or automatic(model, pos_label), model).name


def _check_positive_is_used(scorers: Sequence[Scorer], pos_label: Hashable) -> None:
    """Several metrics may share a `pos_label` that only some of them have a use for."""
    classes = scorers[0].targets.classes
    if any(each.positive == classes.index(pos_label) for each in scorers):
        return
    for scorer in scorers:
        if (own := scorer.definition.pos_label) not in (None, pos_label):
            raise ValueError(
                f"pos_label={pos_label!r}, but metric {scorer.definition.name!r} is a scorer with "
                f"its own positive class, {own!r}. Pass pos_label to make_scorer instead, or name "
                "the metric."
            )
    # Of two classes, either against the rest is the same question for a metric of all classes.
    if len(classes) > 2:
        raise ValueError(
            f"pos_label={pos_label!r} would change nothing: {[s.definition.name for s in scorers]} "
            f"score all {len(classes)} classes together. Leave it out, or use a metric of one "
            "class: 'precision', 'recall', 'f1', or with probabilities 'auc', 'pr_auc' or 'brier'."
        )


def bind(definition: Definition, model: Model, targets: Targets) -> Scorer:
    """Build the metric's scorer, or that of its fallback if it does not suit."""
    if definition.target is not None:
        return bind_one_target(definition, model, targets, bind)
    try:
        if takes_each_label(definition, model, targets):
            scorer = bind_multilabel(definition, model, targets)
        else:
            output = _choose_output(definition, model, targets)
            _check_scale(definition, model)
            scorer = definition.build(with_model_setting(definition, model), targets, output)
    except Unsuited:
        if definition.fallback is None:
            raise
        return bind(definition.fallback, model, targets)
    scorer.output_shape = lambda: model.output_shape
    return scorer


def _check_scale(definition: Definition, model: Model) -> None:
    """A deviance is the natural metric of such a model, and large counts would hide the mistake."""
    if definition.build is Deviance and model.off_scale and model.objective.predicts == "logarithm":
        raise Unsuited(
            f"metric {definition.name!r} needs estimates of y, but model predicts their logarithm. "
            "Pass gpu_pfi.Predictor(model, output='value', forward=lambda model, X: "
            "model.predict(X, 'Exponent'))."
        )


def _choose_output(definition: Definition, model: Model, targets: Targets) -> Output:
    if not definition.outputs:
        return "value"  # Such a metric calls the model itself.
    if definition.outputs[0] == "raw" and model.raw_scores:
        return "raw"
    if definition.outputs[0] == "logit" and model.decides_by_logit:
        return "decision"
    served = [output for output in definition.outputs if output in model.outputs]
    if served and definition.task in (None, model.task):
        # With many classes only probabilities compare one row with another.
        many = len(targets.classes) > 2 and definition.task and "probability" in served
        return "probability" if many and served[0] == "decision" else served[0]
    suited = [
        name
        for name, other in BY_NAME.items()
        if other.task == model.task and set(other.outputs) & model.outputs
    ]
    if definition.outputs[0] == "raw":
        cause = (
            "is a torch loss, which takes values or a network's scores, and this is an estimator"
        )
    elif definition.task in (None, model.task):
        cause = f"needs {' or '.join(definition.outputs)} output, which this model does not give"
    else:
        cause = f"is for {definition.task}, and this is a {model.task} model"
    raise Unsuited(
        f"metric {definition.name!r} {cause}. Choose from {suited}, or say what the model returns "
        "with gpu_pfi.Predictor."
    )


def check_serves(scorer: Scorer, exact: bool, interval: str | None, per_row: bool) -> None:
    """Refuse the options that this scorer does not support. `interval` names one that needs it."""
    name = scorer.definition.name
    other = '"logloss", "brier" or "accuracy"' if scorer.targets.classes else '"mse" or "mae"'
    advice = f" {scorer.row_advice}" if scorer.row_advice else ""
    if exact and not isinstance(scorer, SumScorer):
        instead = f", or a metric such as {other}" * scorer.has_alternatives
        raise ValueError(
            f'n_repeats="exact" serves metrics that are sums over rows, and {name!r} is not one. '
            f"Pass a number of repeats{instead}.{advice}"
        )
    for option in filter(None, [interval, "per_row" * per_row]):
        if not isinstance(scorer, RowLosses):
            raise ValueError(
                f"{option} needs a loss for each row, which metric {name!r} does not have. "
                f"Use a metric such as {other}.{advice}"
            )
        scorer.check_rows(option)
