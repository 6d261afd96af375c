"""Several models, or several subgroups of the rows, side by side."""

from collections.abc import Hashable, Mapping
from typing import Any, Unpack

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.data import Table, as_table, as_vector, check_same_order
from gpu_pfi.data.features import Columns
from gpu_pfi.data.targets import Unscorable, check_labels
from gpu_pfi.evaluation import Evaluation
from gpu_pfi.metrics.selection import automatic, define_all, is_several
from gpu_pfi.models import Model
from gpu_pfi.options import OptionKeywords, Options
from gpu_pfi.results import Comparison, Result
from gpu_pfi.results.comparison import By

# How the names begin of the metrics that are the same for either of two classes.
_SYMMETRIC = "auc", "roc_auc", "brier", "neg_brier"


def as_comparison(
    results: Mapping[Any, Mapping[Hashable, Result]],
    metric: Any,
    by: By,
    skipped: Mapping[Any, str] | None = None,
) -> Comparison:
    """From each label's result for each metric."""
    several = is_several(metric)
    flat = {
        (label, name) if several else label: result
        for label, each in results.items()
        for name, result in each.items()
    }
    return Comparison(flat, skipped or {}, by, per_metric=several)


def compare_models(
    models: Mapping[Any, Any], X: Any, y: Any, **options: Unpack[OptionKeywords]
) -> Comparison:
    """Several models on the same rows and shuffles, keyed as in `models`.

    The options are those of `permutation_importance`. With several metrics a key is
    `(name, metric)`. `metric="auto"` must choose the same metric for all the models.
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError('models must be a dict of one or more models, such as {"name": model}.')
    evaluation = Evaluation.of(X, y, **options)
    parsed_models = {name: evaluation.read(model) for name, model in models.items()}
    _check_same_metric(
        {name: each.model for name, each in parsed_models.items()}, evaluation.options
    )
    results = {}
    for name in models:
        results[name] = evaluation.evaluate(parsed_models.pop(name))
        _check_same_positive(results)
    return as_comparison(results, evaluation.options.metric, "model")


def _check_same_metric(models: Mapping[Any, Model], options: Options) -> None:
    if all(definition for _, definition in define_all(options.metric, options.pos_label)):
        return
    chosen = {name: automatic(model, options.pos_label).name for name, model in models.items()}
    if len(set(chosen.values())) > 1:
        raise ValueError(
            f"metric='auto' would score the models in different units: {chosen}. Name a metric "
            "that suits them all, such as 'accuracy' for classifiers. To set a classifier beside "
            "a regressor, wrap one in gpu_pfi.Predictor so that both give the same kind of output."
        )


def _check_same_positive(results: Mapping[Any, Mapping[Hashable, Result]]) -> None:
    """Each model's default positive class is its own second, if it has two."""
    for key, first in next(iter(results.values())).items():
        positives = {name: each[key].pos_label for name, each in results.items()}
        if len(set(positives.values())) > 1 and not first.metric.startswith(_SYMMETRIC):
            raise ValueError(
                f"metric {first.metric!r} has another positive class for each model: {positives}. "
                "Pass pos_label."
            )


def compare_subgroups(
    model: Any, X: Any, y: Any, by: Any, **options: Unpack[OptionKeywords]
) -> Comparison:
    """One model on each subgroup of the rows. Each entry equals a plain call on those rows.

    `by` is a column of X, which stays a feature, or one label for each row. Rows with a missing
    label form the subgroup None. A subgroup that cannot be scored is listed in `skipped`, with the
    reason. The options are those of `permutation_importance`.
    """
    for argument, values in ("y", y), ("sample_weight", options.get("sample_weight")), ("by", by):
        check_same_order(X, values, argument)
    given = as_table(X)
    members = _members(by, given)
    everyone: OptionKeywords = {**options, "n_samples": None}
    whole = Evaluation.of(given, y, **everyone)
    parsed, data = whole.read(model), whole.data
    if parsed.model.classes is not None:  # a wrong encoding is no fault of some subgroups
        check_labels(data.labels(), parsed.model.classes)
    features = options.get("features")
    if features is not None:  # it may be an iterator, which has been used up
        groups = zip(data.names, data.groups, strict=True)
        features = {name: [data.table.names[at] for at in group] for name, group in groups}
    results, skipped = {}, {}
    for label, rows in members.items():
        try:
            row_data = data.row_data.take(rows)
            own: OptionKeywords = {**options, "seed": whole.options.seed, "features": features}
            own["sample_weight"] = row_data.weights
            evaluation = Evaluation.of(data.table.take(rows), row_data.y, **own)
            results[label] = evaluation.evaluate(parsed)
        except Unscorable as reason:
            skipped[label] = str(reason)
    if not results:
        raise ValueError(
            f"No subgroup of `by` can be scored. The first: {next(iter(skipped.values()))}"
        )
    return as_comparison(results, whole.options.metric, "subgroup", skipped)


def _members(by: Any, table: Table) -> dict[Hashable, HostArray]:
    import pandas as pd

    columns = Columns(table)
    if isinstance(by, str | int | np.integer) or columns.is_name(by):
        labels = to_host(table.column(columns.find(by, "by")))
    else:
        labels = to_host(as_vector(by, "by"))
    if labels.size != table.n_rows or len(labels) != table.n_rows:
        raise ValueError(
            f"by has shape {labels.shape}, and X has {table.n_rows:,} rows. Pass one column name, "
            "or one label a row."
        )
    codes, distinct = pd.factorize(pd.Index(labels.ravel(), tupleize_cols=False), sort=True)
    names = [*distinct.tolist(), None]
    codes[codes < 0] = len(distinct)
    parts = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(names, parts, strict=False))
