"""The hashes of categories, which CatBoost shows only in a model's JSON export with a `Pool`."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from gpu_pfi.errors import Unsupported

LABELS_AT_ONCE = 1000
"""Their parsed JSON takes a few hundred kilobytes."""

_STUMP = {
    "features_info": {
        "categorical_features": [{"feature_index": 0, "flat_feature_index": 0, "values": [0]}]
    },
    "oblivious_trees": [{"leaf_values": [0, 0], "splits": [{"split_index": 0}]}],
    "model_info": {},
}
"""A model of one category. The user's own would take long to export."""


def hash_labels(labels: set[str]) -> dict[str, int]:
    """Each label's hash, as a signed 32-bit number."""
    catboost, hashes, left = sys.modules["catboost"], {}, list(labels)
    with tempfile.TemporaryDirectory() as folder:  # CatBoost exports to files only.
        path = Path(folder, "model.json")
        path.write_text(json.dumps(_STUMP))
        stump = catboost.CatBoost().load_model(str(path), format="json")
        while some := left[-LABELS_AT_ONCE:]:
            pool = catboost.Pool(np.array(some, object)[:, None], cat_features=[0], thread_count=1)
            stump.save_model(str(path), format="json", pool=pool)
            for entry in json.loads(path.read_bytes())["features_info"]["cat_features_hash"]:
                hashes[entry["value"]] = (entry["hash"] + 2**31) % 2**32 - 2**31
            # Of labels that share a hash, the export lists only one.
            unlisted = [label for label in some if label not in hashes]
            if len(unlisted) == len(some):
                raise Unsupported("X has a category whose text CatBoost cannot export")
            left[-len(some) :] = unlisted
    return hashes
