"""One model's classes or targets side by side."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from gpu_pfi.backend.devices import Device, device_of
from gpu_pfi.comparing import as_comparison
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import Unscorable
from gpu_pfi.evaluator import by_metric, evaluator_of, prepare
from gpu_pfi.execution.setup import metrics_of, parse_model
from gpu_pfi.metrics.base import Definition
from gpu_pfi.metrics.catalogue import BY_NAME
from gpu_pfi.metrics.multilabel import is_multilabel
from gpu_pfi.metrics.selection import automatic, bind, check_classes, define_all
from gpu_pfi.models import Model
from gpu_pfi.options import OptionKeywords
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.choice import sampled

Definitions = dict[Hashable, Definition]
"""By each metric's key."""


def compare_outputs(
    model: Any, X: Any, y: Any = None, **options: Unpack[OptionKeywords]
) -> Comparison:
    """Importance for each class against the rest or, if y has several columns, for each target.

    All share one pass over the same shuffles. A class's entry equals a plain call with that
    `pos_label`, and a target's a plain call on that column of y and of the predictions. Under
    `tolerance` a feature goes on until all its entries are narrow enough.

    Parameters
    ----------
    model, X, y, **options
        Those of `permutation_importance`. A class takes a metric with a positive class: "auc",
        "pr_auc", "brier", "precision", "recall", "f1", or a `Metric` of probabilities or decisions.
        "auto" is then "auc", or "f1" for a classifier that has only labels.

    Returns
    -------
    A `Comparison` of each class or target to its `Result`. Targets have the names of y's columns,
    or else their positions. With several metrics a key is `(class or target, metric)`. One that
    cannot be scored, such as a class with no rows, is listed in `skipped`.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> by_target = compare_outputs(lambda X: X[:, [2, 0]], X, X[:, [2, 0]], metric="mse")
    >>> by_target.to_frame().idxmax().to_dict()
    {0: 2, 1: 0}
    """
    data = sampled(prepare(X, y, options))
    parsed = parse_model(model, data)
    # The columns of a survival model's y make one target.
    orders = parsed.model.off_scale and parsed.model.objective.only_orders
    by_target = data.row_data.y.shape[1] > 1 and not orders
    check_classes(metrics_of(data).values(), parsed.model, data.row_data)
    if by_target:
        wanted = dict(zip(_target_names(y, data), _for_targets(parsed.model, data), strict=True))
    else:
        wanted = _for_classes(parsed.model, data)

    definitions: dict[tuple[Hashable, Hashable], Definition] = {}
    skipped = {}
    for label, own in wanted.items():
        try:
            _check_scorable(own, parsed.model, data, by_target)
            definitions |= {(label, key): each for key, each in own.items()}
        except Unscorable as reason:
            skipped[label] = str(reason)
    if not definitions:
        raise Unscorable(f"No output can be scored. The first: {next(iter(skipped.values()))}")
    each_output = replace(data, options=replace(data.options, metric=definitions))
    found = by_metric(evaluator_of(each_output)(parsed))
    results: dict[Hashable, dict[Hashable, Result]] = {}
    for label, key in definitions:
        result = found[label, key]
        if result.options and not by_target:
            result.options["pos_label"] = label
        results.setdefault(label, {})[key] = result
    return as_comparison(results, data.options.metric, "target" if by_target else "class", skipped)


def _for_classes(model: Model, data: Dataset) -> dict[Hashable, Definitions]:
    if model.classes is None:
        raise ValueError(
            "compare_outputs needs a classifier, or a y with several targets. This model predicts "
            "one value, so use permutation_importance."
        )
    if data.options.pos_label is not None:
        raise ValueError("compare_outputs takes each class in turn as pos_label. Leave it out.")
    wanted = {}
    for label in model.classes.tolist():
        own = dict(define_all(data.options.metric, label))
        wanted[label] = {key: each or _automatic(model, label) for key, each in own.items()}
        for each in wanted[label].values():
            if each.pos_label != label:
                raise _not_for_one_class(each)
    return wanted


def _automatic(model: Model, label: Hashable) -> Definition:
    chosen = automatic(model, label)
    return chosen if chosen.has_positive else replace(BY_NAME["f1"], pos_label=label)


def _not_for_one_class(definition: Definition) -> ValueError:
    return ValueError(
        f"metric {definition.name!r} cannot score each class against the rest. Name 'precision', "
        "'recall' or 'f1'; or, with probabilities, 'auc', 'pr_auc' or 'brier'."
    )


def _for_targets(model: Model, data: Dataset) -> list[Definitions]:
    targets, pos_label = data.targets(model.classes, Device()), data.options.pos_label
    auto = None
    if is_multilabel(model, targets):
        auto = replace(BY_NAME["logloss"], pos_label=pos_label)
        if (targets.numbers.sum(axis=1) == 1).all():
            raise ValueError(
                "y has exactly one 1 in each row, so its columns may be the classes of one label "
                "or several labels. For one label, pass y.argmax(1). For several, call "
                "permutation_importance on each column of y and of the model's output."
            )
    own = {k: each or auto or automatic(model, pos_label) for k, each in metrics_of(data).items()}
    for each in own.values():
        if each.outputs[:1] in ((), ("raw",)):
            raise ValueError(
                f"metric {each.name!r} takes the model's whole output, so it cannot score one "
                "target. Pass a metric's name, or a gpu_pfi.Metric of NumPy arrays."
            )
    columns = range(targets.n_targets)
    return [{key: replace(each, target=at) for key, each in own.items()} for at in columns]


def _target_names(y: Any, data: Dataset) -> list[Hashable]:
    names, shape = list(getattr(y, "columns", ())), data.row_data.shape or ()
    if len(shape) > 1:
        return list(np.ndindex(shape))
    is_named = all(isinstance(name, Hashable) for name in names) and len(set(names)) == shape[0]
    return names if is_named else list(range(shape[0]))


def _check_scorable(own: Definitions, model: Model, data: Dataset, by_target: bool) -> None:
    with device_of(data.table.gpu_index).active():
        for definition in own.values():
            scorer = bind(definition, model, data.targets(model.classes, Device()))
            if not by_target and scorer.positive is None:
                raise _not_for_one_class(definition)
