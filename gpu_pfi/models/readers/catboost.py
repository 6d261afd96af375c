"""CatBoost's symmetric trees on numeric features, from their JSON export."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance
from gpu_pfi.data.conversion import Names
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest, Head
from gpu_pfi.models.readers.base import NO_PAIRS, Reader
from gpu_pfi.models.readers.encoding import Encoding

_CLASSIFIER_LINKS: dict[str, Callable[[Array], Array]] = {
    "Logloss": links.sigmoid,
    "CrossEntropy": links.sigmoid,
    "MultiClass": links.softmax,
    "MultiClassOneVsAll": links.sigmoid,
}
_REGRESSOR_LINKS: dict[str, Callable[[Array], Array]] = {
    "RawFormulaVal": links.identity,
    "Exponent": links.exponential,
}


class _CatBoostEncoding(Encoding):
    def from_sparse(self, rows: Any, columns: HostArray) -> HostArray:
        if is_instance(rows, "scipy.sparse", "csr_array"):
            raise Unsupported("X is a sparse array, not a sparse matrix")
        return super().from_sparse(rows, columns)

    def from_frame(self, frame: Any) -> Array:
        if is_instance(frame, "pyarrow", "Table"):
            raise Unsupported("X is an Arrow table")
        if is_instance(frame, "pandas", "DataFrame"):
            nullable = [not isinstance(dtype, np.dtype) for dtype in frame.dtypes]
            if any(nullable) and frame.loc[:, nullable].isna().any(axis=None):
                raise Unsupported("X holds pandas.NA")
        return super().from_frame(frame)


def _read_regressor(model: Any) -> Forest:
    prediction_type = model._get_default_prediction_type()
    if prediction_type not in _REGRESSOR_LINKS:
        raise Unsupported(f"the model predicts {prediction_type}")
    return _read(_exported(model), _REGRESSOR_LINKS[prediction_type])


def _read_classifier(model: Any) -> Forest:
    exported = _exported(model)
    loss = exported["model_info"].get("params", {}).get("loss_function", {}).get("type")
    if loss not in _CLASSIFIER_LINKS:
        raise Unsupported(f"the loss is {loss}")
    n_outputs = len(exported["scale_and_bias"][1])
    if n_outputs == 1 and model.get_probability_threshold() != 0.5:
        raise Unsupported("the classifier has its own probability threshold")
    if len(model.classes_) != max(n_outputs, 2):
        raise Unsupported("the classifier's outputs are not its classes")
    return _read(exported, _CLASSIFIER_LINKS[loss])


def _exported(model: Any) -> Any:
    if not model.is_fitted():
        raise Unsupported(f"the {type(model).__name__} is not fitted")
    if (
        model.get_cat_feature_indices()
        or model.get_text_feature_indices()
        or model.get_embedding_feature_indices()
    ):
        raise Unsupported("the model has categorical, text or embedding features")
    if not model._object._is_oblivious():
        raise Unsupported("the model's trees are not symmetric")
    if not np.isfinite(list(chain.from_iterable(model.get_borders().values()))).all():
        raise Unsupported("the model splits at infinity, which CatBoost cannot export")
    with tempfile.TemporaryDirectory() as folder:  # CatBoost exports to files only
        path = Path(folder, "model.json")
        model.save_model(str(path), format="json")
        return json.loads(path.read_bytes())


def _read(exported: Any, link: Callable[[Array], Array]) -> Forest:
    trees, features = exported["oblivious_trees"], exported["features_info"]["float_features"]
    if not trees:
        raise Unsupported("the model has no trees")
    scale, bias = exported["scale_and_bias"]
    depths = np.array([len(tree["splits"] or ()) for tree in trees])
    splits = [split for tree in trees for split in tree["splits"] or ()]
    if any(split["split_type"] != "FloatFeature" for split in splits):
        raise EngineFailure("the model has an unknown kind of split")
    # After `drop_unused_features` a feature's index is not its place in the list.
    used = [each for each in features if each["borders"]] or features[:1]
    place = {each["feature_index"]: at for at, each in enumerate(used)}
    # A last, unused split gives the leaves something to point at.
    feature = np.array([*(place[split["float_feature_index"]] for split in splits), 0])
    border = np.array([*(split["border"] for split in splits), 0], np.float32)
    fitted = {each["flat_feature_index"]: each["feature_id"] for each in used}
    nan_left = np.array([each["nan_value_treatment"] != "AsTrue" for each in used])

    # Each tree becomes a heap. Its root tests the last split, the highest bit of a leaf's index,
    # so that the leaves lie in the order of their indices.
    sizes = 2 ** (depths + 1) - 1
    roots = np.cumsum(sizes) - sizes
    offsets = np.repeat(roots, sizes)
    in_tree = np.arange(sizes.sum()) - offsets
    level = np.frexp(in_tree + 1)[1] - 1
    is_leaf = level == np.repeat(depths, sizes)
    split = np.where(is_leaf, -1, np.repeat(np.cumsum(depths), sizes) - 1 - level)
    left = (offsets + 2 * in_tree + 1).astype(np.int32)

    values = chain.from_iterable(tree["leaf_values"] for tree in trees)
    leaves = np.fromiter(values, np.float64).reshape(int(is_leaf.sum()), -1)
    leaf_values = np.zeros((len(is_leaf), leaves.shape[1]))
    leaf_values[is_leaf] = leaves * scale
    return Forest(
        roots=roots.astype(np.int32),
        first_output=np.zeros(len(trees), np.int32),
        column=np.where(is_leaf, -1, feature[split]).astype(np.int32),
        left=left,
        right=left + 1,
        threshold=border[split].astype(np.float64),
        missing_left=nan_left[feature][split],
        category_nodes=NO_PAIRS[0],
        category_codes=NO_PAIRS[1],
        leaf_values=leaf_values,
        base=np.broadcast_to(bias or 0, leaves.shape[1]).astype(np.float64),
        divisor=1.0,
        head=Head(np.float64, link, "margin"),
        encode=_CatBoostEncoding(
            dtype=np.float32, allows_nan=True, allows_infinity=True, locate=partial(_locate, fitted)
        ),
    )


def _locate(fitted: dict[int, str], names: Names) -> HostArray:
    """`fitted` has the position and name of each feature in use. An unnamed one has the name "".

    CatBoost goes by name if it finds them all. If not, it goes by position, and no name may differ.
    """
    if names is not None:
        given = [str(name) for name in names]
        position_of = {name: at for at, name in enumerate(given)}
        wanted = set(fitted.values())
        distinct = len(wanted) == len(fitted) and len(position_of) == len(given)
        if distinct and wanted <= position_of.keys():
            return np.array([position_of[name] for name in fitted.values()])
        for at, name in fitted.items():
            if at >= len(given) or (name and given[at] not in ("", name)):
                raise Unsupported("X lacks a column that the model uses")
    return np.array(list(fitted))


READERS: dict[str, Reader] = {
    "catboost.CatBoostRegressor": _read_regressor,
    "catboost.CatBoostClassifier": _read_classifier,
}
