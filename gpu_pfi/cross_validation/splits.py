"""The `cv` argument, as each fold's training and test rows."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.cross_validation.fitting import Fitter
from gpu_pfi.cross_validation.ordering import check_unordered
from gpu_pfi.data import as_vector
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.options import is_whole, require

Split: TypeAlias = tuple[HostArray, HostArray]


def checked_splits(cv: Any, data: Dataset, fitter: Fitter) -> list[Split]:
    """Refuse any that would score a model on rows or clusters that it was fitted on."""
    cv = 5 if cv is None else cv
    is_list = isinstance(cv, Iterable) and not isinstance(cv, str) and not hasattr(cv, "split")
    is_splitter = hasattr(cv, "split") and not isinstance(cv, str | type)
    allowed = "a number of folds from 2 up, a splitter such as KFold(5), or (train, test) pairs"
    require(is_whole(cv, 2) or is_list or is_splitter, "cv", cv, allowed)
    if is_list:
        splits = _as_positions(cv, data.n_rows)
    else:
        splitter = cv if is_splitter else _default_splitter(int(cv), data, fitter)
        splits = _split(splitter, data, fitter)
        if fitter.fitted and not _same(splits, _split(splitter, data, fitter)):
            raise ValueError(
                "cv gives other folds each time, so they are not those that the models were fitted "
                "on. Pass those as a list of (train, test), or fit with a fixed random_state."
            )
    require(bool(splits), "cv", cv, "at least one fold")
    if fitter.fitted and len(fitter.fitted) != len(splits):
        raise ValueError(
            f"estimator lists {len(fitter.fitted)} models, but cv has {len(splits)} folds. Pass "
            "the cv that they were fitted with."
        )
    for fold, split in enumerate(splits):
        _check_held_out(fold, *split, data)
    if is_whole(cv) and not fitter.fitted and data.row_data.clusters is None:
        check_unordered([test for _, test in splits], data, not fitter.is_classifier)
    return splits


def _default_splitter(count: int, data: Dataset, fitter: Fitter) -> Any:
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold, check_cv

    splitter = check_cv(count, fitter.y, classifier=fitter.is_classifier)
    if data.row_data.clusters is None:
        return splitter
    if fitter.fitted:
        raise ValueError(
            f"With clusters, cv={count} does not say which folds the models were fitted on. Pass "
            f"their splitter, such as cv=GroupKFold({count})."
        )
    return (StratifiedGroupKFold if isinstance(splitter, StratifiedKFold) else GroupKFold)(count)


def _split(splitter: Any, data: Dataset, fitter: Fitter) -> list[Split]:
    given, groups = data.options.clusters, {}
    if given is not None:
        groups["groups"] = _groups(given, data)
    with warnings.catch_warnings():
        # Whether clusters stay whole is checked below, for every kind of splitter.
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        try:
            found = list(splitter.split(fitter.X_to_split, fitter.y, **groups))
        except ValueError as error:
            hint = "" if groups or "groups" not in str(error) else " Pass the groups as clusters."
            raise ValueError(f"cv cannot split these rows: {error}{hint}") from error
    return _as_positions(found, data.n_rows)


def _groups(given: Any, data: Dataset) -> HostArray:
    """Group folds depend on the labels' own order, which our numbers for them do not keep."""
    labels = to_host(as_vector(given, "clusters")).ravel()
    try:
        np.sort(labels)
    except TypeError:  # Labels of mixed types have no order.
        return np.asarray(data.row_data.clusters)
    return labels


def _as_positions(splits: Iterable[Any], n_rows: int) -> list[Split]:
    every = np.arange(n_rows)
    try:
        return [(every[_index(train)], every[_index(test)]) for train, test in splits]
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"cv must give (train, test) pairs of positions among the {n_rows:,} rows of X, but: "
            f"{error}"
        ) from None


def _index(rows: Any) -> HostArray:
    index = to_host(as_vector(rows, "cv"))
    if index.ndim != 1:
        raise ValueError(f"one has the shape {index.shape}")
    return index if len(index) else index.astype(np.int64)


def _same(first: list[Split], second: list[Split]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(np.array_equal(own[1], other[1]) for own, other in pairs)


def _check_held_out(fold: int, train: HostArray, test: HostArray, data: Dataset) -> None:
    if len(test) < 2:
        raise ValueError(
            f"Fold {fold} of cv tests {len(test)} of the rows, and shuffling needs at least 2. "
            "Pass fewer, larger folds."
        )
    if np.isin(test, train).any():
        raise ValueError(
            f"Fold {fold} of cv tests rows that it also trains on. Pass folds that hold their test "
            "rows out, or call permutation_importance for importances on training rows."
        )
    if len(np.unique(test)) < len(test):
        raise ValueError(f"Fold {fold} of cv tests a row twice. List each row once in a fold.")
    clusters = data.row_data.clusters
    if clusters is not None and np.isin(clusters[test], clusters[train]).any():
        raise ValueError(
            f"Fold {fold} of cv has rows of the same clusters for training and for testing. Pass a "
            "number as cv, or a splitter that keeps groups whole, such as GroupKFold, "
            "StratifiedGroupKFold or GroupShuffleSplit."
        )
