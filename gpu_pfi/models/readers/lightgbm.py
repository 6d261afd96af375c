"""LightGBM's Boosters and scikit-learn wrappers, from their text dump."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of
from gpu_pfi.data.conversion import Column
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest, Head
from gpu_pfi.models.readers.base import NO_PAIRS, Reader, codes_by_label, set_bits
from gpu_pfi.models.readers.encoding import Encoding, as_floats, whole_codes
from gpu_pfi.models.recognition import exact_name

_LINKS: dict[str, Callable[[Array], Array]] = {
    "custom": links.identity,
    "regression": links.identity,
    "regression_l1": links.identity,
    "huber": links.identity,
    "fair": links.identity,
    "quantile": links.identity,
    "mape": links.identity,
    "lambdarank": links.identity,
    "rank_xendcg": links.identity,
    "poisson": links.exponential,
    "gamma": links.exponential,
    "tweedie": links.exponential,
    "binary": links.sigmoid,
    "cross_entropy": links.sigmoid,
    "cross_entropy_lambda": links.softplus,
    "multiclass": links.softmax,
    "multiclassova": links.sigmoid,
}
_ZERO = float(np.float32(1e-35))
"""LightGBM reads anything of this size or less as zero."""

# The fields of a split's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _MISSING_TYPE = 1, 2, 12
_NOTHING_MISSING, _ZERO_MISSING, _NAN_MISSING = 0, 4, 8


@dataclass(frozen=True, kw_only=True)
class _LightGBMEncoding(Encoding):
    """Its `trained_codes` are keyed by a column's rank among the categorical ones."""

    fitted_on_pandas: bool
    object_dtype: Any
    categorical: HostArray
    zero_missing: HostArray
    """bool (columns,)."""
    unlisted_code: int

    def from_array(self, array: Array) -> Array:
        if array.dtype.kind == "O":
            return as_floats(array, self.object_dtype)
        return as_floats(array, np.float64 if array.dtype == np.float64 else np.float32)

    def from_sparse(self, rows: Any, columns: HostArray) -> HostArray:
        if rows.dtype not in (np.float32, np.float64):
            raise Unsupported(f"the sparse X has dtype {rows.dtype}")
        if ((abs(rows.data) <= _ZERO) & (rows.data != 0)).any():
            raise Unsupported("the sparse X stores values that LightGBM may round to zero")
        return super().from_sparse(rows, columns)

    def from_columns(self, columns: list[Column], library: str) -> list[Array]:
        if library not in ("pandas", "cudf") or any(column.is_text for column in columns):
            return super().from_columns(columns, library)
        labelled = [at for at, column in enumerate(columns) if column.labels is not None]
        if self.fitted_on_pandas and len(labelled) != len(self.trained_codes):
            raise Unsupported("X's categorical columns are not those the model was fitted on")
        arrays = [column.values for column in columns]
        for rank, at in enumerate(labelled):
            labels = columns[at].labels or ()
            if self.fitted_on_pandas:
                trained = self.trained_codes[rank]
                arrays[at] = columns[at].recoded([trained.get(name, np.nan) for name in labels])
            else:
                arrays[at] = columns[at].recoded(np.arange(len(labels)))
        return arrays

    def adjusted(self, matrix: Array, columns: HostArray) -> Array:
        zero_missing = self.zero_missing[columns]
        if zero_missing.any():
            missing = (abs(matrix) <= _ZERO) & to_device_of(zero_missing, matrix)
            matrix = namespace(matrix).where(missing, np.float32(np.nan), matrix)
        lowest = np.nextafter(-1.0, 0.0)  # Truncation makes code 0 of anything above -1.
        return whole_codes(matrix, self.categorical[columns], lowest, self.unlisted_code)


def _read_wrapper(model: Any) -> Forest:
    if not model.__sklearn_is_fitted__():
        raise Unsupported(f"the {type(model).__name__} is not fitted")
    if exact_name(model.booster_) != "lightgbm.Booster":
        raise Unsupported("the model holds a subclass of Booster")
    if model._other_params.get("pred_early_stop"):
        raise Unsupported("the model predicts with pred_early_stop")
    if type(model).__name__ == "LGBMClassifier" and callable(model.objective_):
        raise Unsupported("the classifier has a custom objective")
    return _read_booster(model.booster_, object_dtype=np.float64)


def _read_booster(booster: Any, object_dtype: Any = np.float32) -> Forest:
    """The forest in a Booster's text. `object_dtype` is what an array of objects is cast to."""
    dump = booster.model_to_string()  # Like `predict`, it stops at `best_iteration`.
    start, end = dump.find("\nTree=0\n"), dump.find("\nend of trees\n")
    if not booster.num_trees():
        raise Unsupported("the model has no trees")
    if not 0 <= start < end:
        raise EngineFailure("the LightGBM model is saved in an unknown layout")
    header, fields = _header(dump), _tree_fields(dump[start:end])
    if "1" in fields["is_linear"]:
        raise Unsupported("the model has linear leaves")

    # All the trees' splits come first, then all their leaves.
    n_leaves = _numbers(fields, "num_leaves", np.int32)
    n_splits = n_leaves - 1
    first_split = np.cumsum(n_splits) - n_splits
    first_leaf = np.cumsum(n_leaves) - n_leaves + n_splits.sum()
    tree = np.repeat(np.arange(len(n_leaves)), n_splits)
    leaves = _numbers(fields, "leaf_value", np.float64)

    def children(key: str) -> HostArray:
        child = _numbers(fields, key, np.int32)
        nodes: HostArray = np.where(child < 0, first_leaf[tree] + ~child, first_split[tree] + child)
        return nodes

    def with_leaves(values: HostArray, fill: float, dtype: Any) -> HostArray:
        return np.append(values.astype(dtype), np.full(len(leaves), fill, dtype))

    column = _numbers(fields, "split_feature", np.int32)
    threshold = _numbers(fields, "threshold", np.float64)
    decision = _numbers(fields, "decision_type", np.int32)
    is_categorical = (decision & _CATEGORICAL) > 0
    category_nodes, category_codes = _category_pairs(fields, is_categorical, tree, threshold)
    # Values within _ZERO of zero all count as zero, so no threshold may lie among them.
    threshold[(threshold >= -_ZERO) & (threshold < 0)] = np.nextafter(-_ZERO, -1.0)
    threshold[(threshold >= 0) & (threshold < _ZERO)] = _ZERO
    missing_type = np.where(is_categorical, -1, decision & _MISSING_TYPE)
    missing_left = ~is_categorical & np.where(
        missing_type == _NOTHING_MISSING, threshold >= 0, (decision & _DEFAULT_LEFT) > 0
    )

    n_columns = int(header["max_feature_idx"]) + 1

    def columns_of(splits: HostArray) -> HostArray:
        return np.bincount(column[splits], minlength=n_columns).astype(np.bool_)

    zero_missing = columns_of(missing_type == _ZERO_MISSING)
    if (zero_missing & columns_of(missing_type == _NAN_MISSING)).any():
        raise Unsupported("only some of the model's trees read zero as missing")
    n_outputs = int(header["num_tree_per_iteration"])
    n_averaged = len(n_leaves) // n_outputs if "average_output" in header else 1
    return Forest(
        roots=np.where(n_splits > 0, first_split, first_leaf).astype(np.int32),
        first_output=np.arange(len(n_leaves), dtype=np.int32) % n_outputs,
        column=with_leaves(column, -1, np.int32),
        left=with_leaves(children("left_child"), -1, np.int32),
        right=with_leaves(children("right_child"), -1, np.int32),
        threshold=with_leaves(threshold, 0, np.float64),
        missing_left=with_leaves(missing_left, False, np.bool_),
        category_nodes=category_nodes,
        category_codes=category_codes,
        leaf_values=np.concatenate([np.zeros(len(column)), leaves])[:, None],
        base=np.zeros(n_outputs),
        divisor=1.0,
        head=_head(header.get("objective", "custom"), n_averaged),
        encode=_LightGBMEncoding(
            dtype=np.float64,
            allows_nan=True,
            allows_infinity=True,
            trained_codes=_trained_codes(booster.pandas_categorical or []),
            fitted_on_pandas=booster.pandas_categorical is not None,
            object_dtype=object_dtype,
            categorical=columns_of(is_categorical),
            zero_missing=zero_missing,
            unlisted_code=int(category_codes.max(initial=-1)) + 1,
        ),
    )


def head_for_offset(model: Any) -> tuple[Head, int]:
    """The head of a Booster or wrapper, and its number of outputs."""
    header = _header(getattr(model, "booster_", model).model_to_string(num_iteration=1))
    if "average_output" in header:
        raise Unsupported("LightGBM's random forests take no init_score")
    if getattr(model, "_other_params", {}).get("pred_early_stop"):
        raise Unsupported("the model predicts with pred_early_stop")
    head = _head(header.get("objective", "custom"), 1)
    if "objective" not in header:
        head = replace(head, label_rule="margin")
    return head, int(header["num_tree_per_iteration"])


def _header(dump: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in dump[: dump.find("\n\n")].split("\n"))


def _tree_fields(text: str) -> dict[str, list[str]]:
    fields = defaultdict(list)
    for line in text.split("\n"):
        key, _, value = line.partition("=")
        if value:
            fields[key].append(value)
    return fields


def _numbers(fields: dict[str, list[str]], key: str, dtype: Any) -> HostArray:
    """One field of all trees, end to end."""
    return np.fromstring(" ".join(fields[key]), dtype, sep=" ")


def _head(objective: str, n_averaged: int) -> Head:
    """The link does a random forest's averaging, since `decision_function` gives the plain sum."""
    name, *words = objective.split()
    options = dict(word.partition(":")[::2] for word in words)
    if name not in _LINKS:
        raise Unsupported(f"the objective is {name}")
    link = _LINKS[name]
    if "sqrt" in options and link is links.identity:
        link = links.signed_square
    return Head(np.float64, links.scaled(link, float(options.get("sigmoid", 1)) / n_averaged))


def _category_pairs(
    fields: dict[str, list[str]], is_categorical: HostArray, tree: HostArray, threshold: HostArray
) -> tuple[HostArray, HostArray]:
    """A category split's threshold is the position of its bitset among those of its tree."""
    nodes = np.flatnonzero(is_categorical)
    if not len(nodes):
        return NO_PAIRS
    n_sets = _numbers(fields, "num_cat", np.int64)
    owner = np.empty(len(nodes), np.int32)
    owner[(np.cumsum(n_sets) - n_sets)[tree[nodes]] + threshold[nodes].astype(np.int64)] = nodes
    n_words = np.diff(_numbers(fields, "cat_boundaries", np.int64))
    n_words = n_words[n_words > 0]  # The boundaries restart from 0 at each tree.
    first_bit = 32 * (np.cumsum(n_words) - n_words)
    bits = np.flatnonzero(set_bits(_numbers(fields, "cat_threshold", np.int64)))
    bitset = np.searchsorted(first_bit, bits, side="right") - 1
    return owner[bitset], bits - first_bit[bitset]


def _trained_codes(categories: list[list[Any]]) -> dict[int, dict[Any, int]]:
    try:
        return dict(enumerate(map(codes_by_label, categories)))
    except TypeError as error:
        raise Unsupported("the model's categories are not plain labels") from error


READERS: dict[str, Reader] = {
    "lightgbm.Booster": _read_booster,
    "lightgbm.LGBMRegressor": _read_wrapper,
    "lightgbm.LGBMClassifier": _read_wrapper,
    "lightgbm.LGBMRanker": _read_wrapper,
}
