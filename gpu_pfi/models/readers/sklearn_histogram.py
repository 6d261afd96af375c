"""scikit-learn's HistGradientBoosting models."""

from typing import Any

import numpy as np

from gpu_pfi.models.forms import Forest, Head
from gpu_pfi.models.readers.base import NO_PAIRS, Reader, member_pairs, require_fitted, set_bits
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.readers.sklearn_common import link_of, ordinal_encoding


def _read(model: Any) -> Forest:
    require_fitted(model, "_predictors")
    trees = [tree for stage in model._predictors for tree in stage]
    sizes = np.array([len(tree.nodes) for tree in trees])
    roots = (np.cumsum(sizes) - sizes).astype(np.int32)
    offsets = np.repeat(roots, sizes)
    # Joined as bytes: `concatenate` compares the fields of every pair of record arrays.
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), trees[0].nodes.dtype)
    is_split = nodes["is_leaf"] == 0

    rules: dict[str, Any] = {"dtype": np.float64, "allows_nan": True, "allows_infinity": True}
    if model.is_categorical_ is None:
        column = nodes["feature_idx"]
        encode = Encoding(absent=None, **rules)
        category_nodes, category_codes = NO_PAIRS
    else:
        # The model moves its categorical columns to the front.
        column = np.argsort(~model.is_categorical_, kind="stable")[nodes["feature_idx"]]
        encoder = model._preprocessor.named_transformers_["encoder"]
        encode = ordinal_encoding(model, encoder, **rules)
        bitsets = [tree.raw_left_cat_bitsets for tree in trees]
        n_bitsets = np.array([len(own) for own in bitsets])
        bitset = np.repeat(np.cumsum(n_bitsets) - n_bitsets, sizes) + nodes["bitset_idx"]
        splits = np.flatnonzero(is_split & (nodes["is_categorical"] > 0))
        goes_left = set_bits(np.concatenate(bitsets)[bitset[splits]])
        category_nodes, category_codes = member_pairs(splits, goes_left)

    return Forest(
        roots=roots,
        first_output=np.arange(len(trees), dtype=np.int32) % model.n_trees_per_iteration_,
        column=np.where(is_split, column, -1).astype(np.int32),
        left=nodes["left"].astype(np.int32) + offsets,
        right=nodes["right"].astype(np.int32) + offsets,
        threshold=nodes["num_threshold"].astype(np.float64),
        missing_left=nodes["missing_go_to_left"] > 0,
        category_nodes=category_nodes,
        category_codes=category_codes,
        leaf_values=np.where(is_split, 0, nodes["value"])[:, None],
        base=model._baseline_prediction.ravel().astype(np.float64),
        divisor=1.0,
        head=Head(np.float64, link_of(model._loss), "margin"),
        encode=encode,
    )


READERS: dict[str, Reader] = {
    "sklearn.HistGradientBoostingRegressor": _read,
    "sklearn.HistGradientBoostingClassifier": _read,
}
