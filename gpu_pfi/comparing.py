"""Several models, or several subgroups of the rows, side by side."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack, cast

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.devices import device_of
from gpu_pfi.data import Table, as_table, as_vector, check_same_order
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.features import Columns
from gpu_pfi.data.loaders import gather, is_loader
from gpu_pfi.data.targets import Unscorable
from gpu_pfi.evaluator import by_metric, evaluator_of, prepare
from gpu_pfi.execution.setup import metrics_of, parse_model
from gpu_pfi.metrics.catalogue import BY_NAME
from gpu_pfi.metrics.selection import check_classes, is_several, name_for
from gpu_pfi.models import Model
from gpu_pfi.options import OptionKeywords, checked_options, repeatable, require
from gpu_pfi.results import Comparison, Result
from gpu_pfi.results.comparison import By
from gpu_pfi.shuffles.choice import sampled, sampled_rows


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
    models: Mapping[Any, Any], X: Any, y: Any = None, **options: Unpack[OptionKeywords]
) -> Comparison:
    """Several models on the same rows and shuffles, keyed as in `models`.

    Parameters
    ----------
    models
        A dict of each model's name to the model.
    X, y, **options
        Those of `permutation_importance`. `metric="auto"` must choose one metric for all models.

    Returns
    -------
    A `Comparison` of each name to its `Result`. With several metrics a key is `(name, metric)`.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> models = {"first": lambda X: X[:, 0], "both": lambda X: X.sum(axis=1)}
    >>> compare_models(models, X, X.sum(axis=1), metric="mse").to_frame().columns.tolist()
    ['first', 'both']
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError('models must be a dict of one or more models, such as {"name": model}.')
    data = sampled(prepare(X, y, options))
    evaluator = evaluator_of(data)
    parsed = {name: parse_model(model, data) for name, model in models.items()}
    _check_same_metric({name: each.model for name, each in parsed.items()}, data)
    results = {}
    for name in models:
        answer = evaluator(parsed.pop(name))
        results[name] = dict(zip(metrics_of(data), by_metric(answer).values(), strict=True))
        _check_same_positive(results, data)
    return as_comparison(results, data.options.metric, "model")


def _check_same_metric(models: Mapping[Any, Model], data: Dataset) -> None:
    for each in metrics_of(data).values():
        chosen = {key: name_for(each, one, data.options.pos_label) for key, one in models.items()}
        if len(set(chosen.values())) == 1:
            continue
        if each is not None:
            raise ValueError(
                f"metric={each.name!r} would score the models in different units: {chosen}. "
                "Name one of these."
            )
        raise ValueError(
            f"metric='auto' would score the models in different units: {chosen}. Name a metric "
            "that suits them all, such as 'accuracy' for classifiers. To set a classifier beside "
            "a regressor, wrap one in gpu_pfi.Predictor so that both give the same kind of output."
        )


def _check_same_positive(results: Mapping[Any, Mapping[Hashable, Result]], data: Dataset) -> None:
    """Each model's default positive class is its own second, if it has two."""
    for key, first in next(iter(results.values())).items():
        positives = {name: each[key].pos_label for name, each in results.items()}
        definition = metrics_of(data)[key] or BY_NAME[first.metric.partition("@")[0]]
        if len(set(positives.values())) > 1 and not definition.symmetric:
            raise ValueError(
                f"metric {first.metric!r} has another positive class for each model: {positives}. "
                "Pass pos_label."
            )


def compare_subgroups(
    model: Any, X: Any, y: Any = None, by: Any = None, **options: Unpack[OptionKeywords]
) -> Comparison:
    """One model on each subgroup of the rows. Each entry equals a plain call on those rows.

    Parameters
    ----------
    model, X, y, **options
        Those of `permutation_importance`. `n_samples` is for each subgroup, so all rows of a
        DataLoader are gathered.
    by
        A column of X, which stays a feature, or one label for each row. Rows with a missing label
        form the subgroup None.

    Returns
    -------
    A `Comparison` of each label to its `Result`. A subgroup that cannot be scored is listed in
    `skipped`, with the reason.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> list(compare_subgroups(lambda X: X[:, 0], X, X[:, 0], by=X[:, 1] > 0, metric="mse"))
    [False, True]
    """
    require(by is not None, "by", by, "a column of X, or one label for each row")
    options = repeatable(options)
    given = checked_options(options)
    if is_loader(X):
        found = gather(X, y, replace(given, n_samples=None), lambda n_rows: None)
        X, y = found.X, found.y
        by = by if isinstance(by, str | int | np.integer) else found.paired(by, "by")
        options |= cast(OptionKeywords, found.paired_options(given))
    check_same_order(X, by, "by")
    data = prepare(X, y, options)
    members = _members(by, as_table(X, y, given.axis), given.feature_names)
    parsed = parse_model(model, _with_sampled_table(data, members.values()))
    # A wrong encoding is no fault of some subgroups.
    check_classes(metrics_of(data).values(), parsed.model, data.row_data)
    results, skipped = {}, {}
    for label, rows in members.items():
        try:
            results[label] = by_metric(evaluator_of(sampled(data.take(rows)))(parsed))
        except Unscorable as reason:
            skipped[label] = str(reason)
    if not results:
        raise ValueError(
            f"No subgroup of `by` can be scored. The first: {next(iter(skipped.values()))}"
        )
    return as_comparison(results, data.options.metric, "subgroup", skipped)


def _with_sampled_table(data: Dataset, subgroups: Iterable[HostArray]) -> Dataset:
    """Parsing a model may read the table, and the rest of it may be too large to load."""
    scored = []
    for rows in subgroups:
        with suppress(Unscorable):
            chosen = sampled_rows(len(rows), data.options)
            scored.append(rows if chosen is None else rows[chosen])
    if sum(map(len, scored)) in (0, data.n_rows):
        return data
    with device_of(data.table.gpu_index).active():
        return replace(data, table=data.table.take(np.sort(np.concatenate(scored))))


def _members(by: Any, table: Table, feature_names: Any) -> dict[Hashable, HostArray]:
    import pandas as pd

    columns = Columns(table, feature_names)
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
