"""XGBoost's Boosters and scikit-learn wrappers."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, on_gpu, to_device_of
from gpu_pfi.data.conversion import Column, Names, frame_library
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest, Head
from gpu_pfi.models.readers.base import NO_PAIRS, Reader, codes_by_label, require_fitted
from gpu_pfi.models.readers.encoding import Encoding, as_floats, whole_codes
from gpu_pfi.models.readers.ubjson import Trees, parse_model
from gpu_pfi.models.recognition import exact_name

_LINKS: dict[str, Callable[[Array], Array]] = {
    "reg:squarederror": links.identity,
    "reg:squaredlogerror": links.identity,
    "reg:pseudohubererror": links.identity,
    "reg:absoluteerror": links.identity,
    "reg:quantileerror": links.identity,
    "rank:pairwise": links.identity,
    "rank:ndcg": links.identity,
    "rank:map": links.identity,
    "binary:logitraw": links.identity,
    "binary:hinge": links.step,
    "binary:logistic": links.sigmoid,
    "reg:logistic": links.sigmoid,
    "count:poisson": links.exponential,
    "reg:gamma": links.exponential,
    "reg:tweedie": links.exponential,
    "survival:cox": links.exponential,
    "survival:aft": links.exponential,
    "multi:softprob": links.softmax,
    "multi:softmax": links.softmax,
}
_DELETED = 2**31 - 1
"""The feature of a node that pruning has removed."""

_UNSIGNED = (10, 12, 14, 16)
"""The types of categories that are unsigned integers. Their bits are saved as signed ones."""


@dataclass(frozen=True, kw_only=True)
class _XGBoostEncoding(Encoding):
    missing: np.float32
    categorical: HostArray
    """bool (columns,): those with category splits."""
    unlisted_code: int

    def encoded(self, rows: Any, columns: HostArray) -> Array:
        if self.positions is not None and rows.shape[1] > len(self.positions):
            if frame_library(rows) in ("pandas", "cudf"):
                rows = rows.iloc[:, self.positions]
            elif on_gpu(rows):
                rows = rows[:, to_device_of(self.positions, rows)]
            else:
                raise Unsupported("X has more columns than the model was fitted on")
            columns = np.searchsorted(self.positions, columns)
        return super().encoded(rows, columns)

    def from_array(self, array: Array) -> Array:
        return self._without_marker(as_floats(array, np.float32))

    def from_columns(self, columns: list[Column], library: str) -> list[Array]:
        labelled = {at: column for at, column in enumerate(columns) if column.labels is not None}
        if any(column.is_text for column in columns):
            raise Unsupported("X has a column of text, objects or polars.Categorical")
        if labelled and library == "pyarrow":
            raise Unsupported("X has a dictionary column")
        if labelled and labelled.keys() != self.trained_codes.keys():
            raise Unsupported("the model holds no categories for X's categorical columns")
        # Codes are float32, whose whole numbers are exact up to 2**24.
        if labelled and 0 <= self.missing < 2**24 and self.missing % 1 == 0:
            raise Unsupported("the model's `missing` value could be a category code")
        return [
            self._recoded(column, at) if at in labelled else self.from_array(column.values)
            for at, column in enumerate(columns)
        ]

    def adjusted(self, matrix: Array, columns: HostArray) -> Array:
        return whole_codes(matrix, self.categorical[columns], 0, self.unlisted_code)

    def _without_marker(self, values: Array) -> Array:
        if np.isnan(self.missing):
            return values
        return namespace(values).where(values == self.missing, np.float32(np.nan), values)

    def _recoded(self, column: Column, position: int) -> Array:
        trained = self.trained_codes[position]
        codes = [trained.get(label) for label in column.labels or ()]
        if None in codes or not codes:
            raise Unsupported("X has a category that the model was not fitted on")
        return column.recoded(codes)


def with_missing(forest: Forest, missing: float) -> Forest:
    """A Booster's form for data that marks its missing values with a number."""
    assert isinstance(forest.encode, _XGBoostEncoding)
    return replace(forest, encode=replace(forest.encode, missing=np.float32(missing)))


def _read_booster(booster: Any) -> Forest:
    return _read(_saved(booster), n_rounds=None, missing=np.nan)


def _read_wrapper(model: Any) -> Forest:
    require_fitted(model, "_Booster")
    if model.booster == "gblinear":  # Saving such a model would warn.
        raise Unsupported("the booster is gblinear")
    booster = model.get_booster()
    if exact_name(booster) != "xgboost.Booster":
        raise Unsupported("the model holds a subclass of Booster")
    saved = _saved(booster)
    learner = saved["learner"]
    is_classifier = type(model).__name__.endswith("Classifier")
    if (learner["objective"]["name"] == "multi:softmax") != (
        is_classifier and model.objective == "multi:softmax"
    ):
        raise Unsupported("the wrapper and its Booster disagree about multi:softmax")
    best = learner["attributes"].get("best_iteration")
    missing = np.nan if model.missing is None else model.missing
    return _read(saved, None if best is None else int(best) + 1, missing)


def _read_ranker(model: Any) -> Forest:
    forest = _read_wrapper(model)
    assert isinstance(forest.encode, _XGBoostEncoding)
    locate = partial(_locate_beside_qid, len(forest.encode.categorical))
    return replace(forest, encode=replace(forest.encode, locate=locate))


def _locate_beside_qid(n_features: int, names: Names) -> HostArray:
    """A ranker drops the column "qid" of a frame, wherever it lies."""
    if names is None or len(names) != n_features + 1 or "qid" not in names:
        return np.arange(n_features)
    return np.delete(np.arange(len(names)), list(names).index("qid"))


def _saved(booster: Any) -> Any:
    try:
        booster.num_features()
    except sys.modules["xgboost"].core.XGBoostError as error:
        raise Unsupported("the Booster is not fitted") from error
    return parse_model(booster.save_raw("ubj"))


def _read(saved: Any, n_rounds: int | None, missing: float) -> Forest:
    """The forest of a saved model's first `n_rounds` rounds, or of all if that is None."""
    learner = saved["learner"]
    parameters, booster = learner["learner_model_param"], learner["gradient_booster"]
    if booster["name"] not in ("gbtree", "dart"):
        raise Unsupported(f"the booster is {booster['name']}")
    model = booster.get("gbtree", booster)["model"]
    if n_rounds is not None and n_rounds >= len(model["iteration_indptr"]):
        raise Unsupported("best_iteration is beyond the model's last round")
    n_trees = model["iteration_indptr"][-1 if n_rounds is None else n_rounds]
    n_outputs = max(int(parameters["num_class"]), int(parameters["num_target"]))
    head = head_of(learner["objective"]["name"], n_outputs, tuple(saved["version"]))
    head = replace(head, multilabel=int(parameters["num_target"]) > 1)

    trees: Trees = model["trees"]
    sizes = trees.counts("left_children", n_trees)
    roots = (np.cumsum(sizes) - sizes).astype(np.int32)
    offsets = np.repeat(roots, sizes)
    left, right = trees.joined("left_children", n_trees), trees.joined("right_children", n_trees)
    column = trees.joined("split_indices", n_trees).astype(np.int32, copy=False)
    conditions = trees.joined("split_conditions", n_trees)
    missing_left = trees.joined("default_left", n_trees).view(np.bool_)
    is_leaf = left < 0
    column[is_leaf | (column == _DELETED)] = -1

    if "leaf_weights" in trees:
        leaf_values = _vector_leaves(trees, n_trees, n_outputs, is_leaf, right)
    elif len(trees.joined("base_weights", 1)) == sizes[0]:
        leaf_values = np.where(is_leaf, conditions, 0).astype(np.float64)[:, None]
    elif tuple(saved["version"]) < (3, 2):
        raise Unsupported("the model's vector leaves are in an old layout")
    else:
        raise EngineFailure("the model's leaves are in an unknown layout")
    if tree_weights := booster.get("weight_drop", model.get("weight_drop")):
        leaf_values *= np.repeat(tree_weights[:n_trees], sizes)[:, None]
    left += offsets
    right += offsets

    # XGBoost sends the listed categories right, the flat form left.
    nodes, category_nodes, category_codes = _category_splits(trees, n_trees, roots, column)
    left[nodes], right[nodes] = right[nodes], left[nodes]
    missing_left[nodes] ^= True
    categorical = np.zeros(int(parameters["num_feature"]), np.bool_)
    categorical[column[nodes]] = True

    # XGBoost tests value < condition in float32, which is <= the float32 before it, or -inf.
    with np.errstate(over="ignore"):
        threshold = np.nextafter(conditions, np.float32(-np.inf)).astype(np.float64)
    return Forest(
        roots=roots,
        first_output=np.array(model["tree_info"][:n_trees], np.int32),
        column=column,
        left=left,
        right=right,
        threshold=threshold,
        missing_left=missing_left,
        category_nodes=category_nodes,
        category_codes=category_codes,
        leaf_values=leaf_values,
        base=_base_margin(parameters["base_score"], head, n_outputs),
        divisor=1.0,
        head=head,
        offset_replaces_base=True,
        encode=_XGBoostEncoding(
            dtype=np.float32,
            allows_nan=True,
            absent=np.nan,
            missing=np.float32(missing),
            categorical=categorical,
            unlisted_code=int(category_codes.max(initial=-1)) + 1,
            trained_codes=_trained_codes(model),
        ),
    )


def head_of(objective: str, n_outputs: int, version: tuple[int, ...]) -> Head:
    if objective not in _LINKS:
        raise Unsupported(f"the objective is {objective}")
    if objective == "reg:quantileerror" and n_outputs > 1 and version >= (3, 3):
        if version < (3, 4):
            raise Unsupported("XGBoost 3.3 may or may not sort the quantiles of a row")
        return Head(np.float32, links.sorted_outputs)
    if objective == "multi:softmax":
        return Head(np.float32, links.softmax, "margin")
    return Head(np.float32, _LINKS[objective])


def _base_margin(text: str, head: Head, n_outputs: int) -> HostArray:
    """XGBoost saves the intercept as a prediction, and inverts the link in float32, clipped."""
    score = np.array(text.strip("[]").split(","), np.float32)
    if head.link is links.sigmoid:
        score = np.clip(score, np.float32(1e-6), 1 - np.float32(1e-6))
        score = -np.log(1 / score - 1)
    elif head.link is links.exponential:
        with np.errstate(divide="ignore"):
            score = np.log(score)
    return np.broadcast_to(score, n_outputs).astype(np.float64)


def _vector_leaves(
    trees: Trees, n_trees: int, width: int, is_leaf: HostArray, right: HostArray
) -> HostArray:
    """A leaf's right child is its position among its tree's leaf vectors."""
    n_leaves = trees.counts("leaf_weights", n_trees) // width
    first = np.repeat(np.cumsum(n_leaves) - n_leaves, trees.counts("left_children", n_trees))
    values = np.zeros((len(is_leaf), width))
    vectors = trees.joined("leaf_weights", n_trees).reshape(-1, width)
    values[is_leaf] = vectors[(first + right)[is_leaf]]
    return values


def _category_splits(
    trees: Trees, n_trees: int, roots: HostArray, column: HostArray
) -> tuple[HostArray, HostArray, HostArray]:
    """The nodes that split on categories, then each (node, code) pair."""
    counts = trees.counts("categories_nodes", n_trees)
    if not counts.any():
        return NO_PAIRS[0], *NO_PAIRS
    nodes = trees.joined("categories_nodes", n_trees) + np.repeat(roots, counts)
    paired = np.repeat(nodes, trees.joined("categories_sizes", n_trees))
    codes = trees.joined("categories", n_trees).astype(np.int64)
    unpruned = column[paired] >= 0
    return nodes[column[nodes] >= 0], paired[unpruned], codes[unpruned]


def _trained_codes(model: Any) -> dict[int, dict[Any, int]]:
    trained = {}
    for position, stored in enumerate(model.get("cats", {}).get("enc", ())):
        if "offsets" in stored:
            text = stored["utf8_bytes" if "utf8_bytes" in stored else "values"].tobytes()
            spans = pairwise(stored["offsets"].tolist())
            labels = [text[start:end].decode(errors="surrogateescape") for start, end in spans]
        elif stored["type"] in _UNSIGNED:
            labels = stored["values"].view(f">u{stored['values'].itemsize}").tolist()
        else:
            labels = stored["values"].tolist()
        if labels:
            trained[position] = codes_by_label(labels)
    return trained


READERS: dict[str, Reader] = {
    "xgboost.Booster": _read_booster,
    "xgboost.XGBRegressor": _read_wrapper,
    "xgboost.XGBClassifier": _read_wrapper,
    "xgboost.XGBRFRegressor": _read_wrapper,
    "xgboost.XGBRFClassifier": _read_wrapper,
    "xgboost.XGBRanker": _read_ranker,
}
