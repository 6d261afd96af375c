"""Each fold's model: the user's own, or a clone that is fitted on the fold's training rows."""

import inspect
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, to_host
from gpu_pfi.backend.devices import device_of
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import RowData

OFFSETS = "base_margin", "init_score", "baseline"
QUERIES = "qid", "group_id", "group"
"""What the `fit` of XGBoost, LightGBM and CatBoost calls them. `group` takes the queries' sizes."""

FIT_THEM_YOURSELF = "fit the folds yourself and pass the list of their models"


class Fitter:
    """It checks at once that the estimator can be given what goes with each row."""

    def __init__(self, estimator: Any, data: Dataset, X: Any, y: Any) -> None:
        self._estimator, self._data = estimator, data
        self.fitted = list(estimator) if isinstance(estimator, list | tuple) else []
        _check_usable(estimator, self.fitted)
        first = self.fitted[0] if self.fitted else estimator
        tags = _tags(first)
        self.is_classifier = getattr(tags, "estimator_type", None) == "classifier"
        if tags is not None and tags.input_tags.pairwise:
            raise ValueError(
                "estimator takes a precomputed kernel or distances, whose columns are rows and no "
                "features. Pass the features as X, and name the kernel or metric."
            )
        self.y = _targets(y, data)
        """On the host, in the user's own container where scikit-learn can index that."""

        self.X_to_split = X if hasattr(X, "shape") else np.empty((data.n_rows, 0))
        """A splitter of the user's own may read dates from it."""

        self._names = {} if self.fitted else _parameter_names(estimator, data.row_data)

    def model(self, fold: int, train: HostArray) -> Any:
        return self.fitted[fold] if self.fitted else self.fit(train)

    def fit(self, rows: HostArray) -> Any:
        """Return a clone that is fitted on a private copy of these rows."""
        from sklearn import clone
        from sklearn.utils import _safe_indexing

        data, model = self._data, clone(self._estimator)
        if "clusters" in self._names:  # A ranker takes each query's rows together.
            rows = rows[np.argsort(np.asarray(data.row_data.clusters)[rows], kind="stable")]
        with device_of(data.table.gpu_index).active():
            own, table = data.row_data.take(rows), data.table.take(rows)
            given = {name: _values(own, field, name) for field, name in self._names.items()}
            if self._names.get("clusters", "").endswith("qid") and own.weights is not None:
                given[self._names["weights"]] = _query_weights(own)
            with table.stack(slice(0, len(rows))).swapped([]) as X:
                model.fit(X, _safe_indexing(self.y, rows), **given)
        return model


def _check_usable(estimator: Any, fitted: list[Any]) -> None:
    if isinstance(estimator, type):
        raise TypeError(f"estimator is a class. Pass an instance, as in {estimator.__name__}().")
    if is_instance(estimator, "lightgbm", "CVBooster"):
        raise TypeError("estimator is a CVBooster. Pass its list of models, estimator.boosters.")
    if not fitted and not (hasattr(estimator, "fit") and hasattr(estimator, "get_params")):
        raise TypeError(
            f"estimator is a {type(estimator).__name__}, which cannot be cloned and fitted. "
            f"Pass a scikit-learn estimator, or {FIT_THEM_YOURSELF}."
        )
    if len(set(map(id, fitted))) < len(fitted):
        raise ValueError(
            "estimator lists the same model for several folds. If a loop fitted it again and "
            "again, it holds only the last fit, which saw the other folds' test rows: fit a new "
            "model for each fold. For one model that saw none of X, use permutation_importance."
        )


def _tags(estimator: Any) -> Any:
    from sklearn.utils import get_tags

    return get_tags(estimator) if hasattr(estimator, "__sklearn_tags__") else None


def _targets(y: Any, data: Dataset) -> Any:
    if isinstance(y, np.ndarray) or is_instance(y, "pandas", "Series", "DataFrame"):
        return y
    values, shape = to_host(data.row_data.y), data.row_data.shape
    return values if shape is None else values.reshape(-1, *shape)


def _values(rows: RowData, field: str, parameter: str) -> Array:
    values = to_host(getattr(rows, field))
    if field == "clusters" and parameter.endswith("group"):
        return np.unique(values, return_counts=True)[1]
    return values[:, 0] if values.shape[1:] == (1,) else values


def _query_weights(rows: RowData) -> HostArray:
    """XGBoost's rankers take one for each query. NDCG too gives it the mean of its rows'."""
    queries = np.unique(np.asarray(rows.clusters), return_inverse=True)[1]
    return np.bincount(queries, to_host(rows.weights)) / np.bincount(queries)


def _parameter_names(estimator: Any, rows: RowData) -> dict[str, str]:
    """The argument of `fit` for each field of the rows that it must be given."""
    names = {}
    for field, option, known in (
        ("weights", "sample_weight", ("sample_weight",)),
        ("offset", "offset", OFFSETS),
    ):
        if getattr(rows, field) is None:
            continue
        if not (name := _find(estimator, known)):
            raise ValueError(
                f"{option} cannot be passed to the fit of {type(estimator).__name__}, which takes "
                f"no {' or '.join(known)}. Use an estimator that does, or {FIT_THEM_YOURSELF}."
            )
        names[field] = name
    if name := _find(estimator, QUERIES):
        if rows.clusters is None:
            raise ValueError("estimator is a ranker. Pass each row's query as clusters.")
        names["clusters"] = name
    elif any(_is_ranker(part) for part in estimator.get_params().values()):
        raise ValueError(
            f"estimator holds a ranker, and {type(estimator).__name__} cannot hand it the queries. "
            f"Pass the ranker alone or at the end of a pipeline, or {FIT_THEM_YOURSELF}."
        )
    return names


def _is_ranker(part: Any) -> bool:
    return inspect.ismethod(getattr(part, "fit", None)) and bool(_find(part, QUERIES))


def _find(estimator: Any, known: tuple[str, ...]) -> str | None:
    """Return the name under which `fit` takes one of these. Unknown `**kwargs` may be ignored."""
    from sklearn import get_config
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.pipeline import Pipeline

    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        name = _find(last, known) if hasattr(last, "fit") else None
        return name if not name or get_config()["enable_metadata_routing"] else f"{step}__{name}"
    parameters = inspect.signature(estimator.fit).parameters
    if name := next((name for name in known if name in parameters), None):
        return name
    # scikit-learn's wrappers hand weights on or raise. Their own scoring would miss an offset.
    forwards = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if "sample_weight" in known and forwards and type(estimator).__module__.startswith("sklearn."):
        wraps = "regressor" if isinstance(estimator, TransformedTargetRegressor) else "estimator"
        inner = getattr(estimator, wraps, None)
        return "sample_weight" if inner is None else _find(inner, known)
    return None
