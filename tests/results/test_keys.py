"""`to_dict` gives what loggers take."""

import json
import posixpath
import re

import numpy as np

import gpu_pfi

X = np.random.default_rng(0).normal(size=(30, 2))


def run(names, metric="mse"):
    features = {name: [at % 2] for at, name in enumerate(names)}
    return gpu_pfi.permutation_importance(np.sin, X, X, metric=metric, features=features, seed=0)


def test_keys_are_clean_and_distinct_and_clean_names_keep_theirs():
    names = ["x[0]", "x.0", "a b", "a/b", "a_b", "a_b_2", 1, "1", ("u", 2), "..", "", "größe"]
    result = run([*names, "n" * 300, "n" * 301])
    found = result.to_dict("importance/")
    assert list(found.values()) == result.importances_mean.tolist()
    assert {type(value) for value in found.values()} == {float}
    assert json.loads(json.dumps(found)) == found
    for key in found:
        assert re.fullmatch(r"importance/[\w.-]+", key) and posixpath.normpath(key) == key
        assert len(key) <= 250
    assert list(result.to_dict())[:12] == [
        *("x.0_2", "x.0", "a_b_3", "a_b_4", "a_b", "a_b_2", "1_2", "1", "u.2", "_", "__2", "größe")
    ]


def test_a_comparison_puts_each_label_before_its_features():
    comparison = run(["a", "b"], ["mse", "mae"])
    assert comparison.to_dict("val/") == {
        **comparison["mse"].to_dict("val/mse/"),
        **comparison["mae"].to_dict("val/mae/"),
    }
