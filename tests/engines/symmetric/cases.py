"""Small CatBoost models with categories, and rows that they were not fitted on."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from tests.support import tree_cases

CATEGORIES = ["tree", "code", "flag", "id"]
QUIET = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}

EVERY_COUNTER = [
    "Borders:TargetBorderCount=3:Prior=0.25",
    "Borders:TargetBorderCount=2:TargetBorderType=Uniform",
    "Buckets:TargetBorderCount=2",
    "BinarizedTargetMeanValue:TargetBorderCount=4",
    "Counter:Prior=1",
]

OPTIONS = {
    "values": ("value", {}),
    "two-classes": ("binary", {"nan_mode": "Max"}),
    "many-classes": ("names", {"depth": 4}),
    "deep": ("value", {"depth": 8, "iterations": 12}),
    "stumps": ("value", {"depth": 0}),
    "one-hot": ("value", {"one_hot_max_size": 255}),
    "targets": ("values", {"loss_function": "MultiRMSE", "depth": 3}),
    "poisson": ("positive", {"loss_function": "Poisson", "learning_rate": 0.1}),
    "every-counter": ("value", {"simple_ctr": EVERY_COUNTER, "combinations_ctr": EVERY_COUNTER}),
    "depthwise": ("value", {"grow_policy": "Depthwise", "depth": 4, "simple_ctr": EVERY_COUNTER}),
    "lossguide": ("names", {"grow_policy": "Lossguide", "max_leaves": 9, "iterations": 10}),
}


def make_data(seed, n_rows, target="value", unseen=0):
    """Numbers lie on a grid that holds the borders too, and `unseen` adds new categories."""
    rng = np.random.default_rng(seed)
    X = tree_cases.numbers(rng, n_rows)
    X[:, 1] = rng.integers(-8, 8, n_rows) / 4 if unseen else rng.integers(-4, 4, n_rows) / 2
    flag = rng.integers(2 + unseen, size=n_rows)
    X[:, 2] += (2 * (flag == 1) - 1) * (3 - X[:, 3])
    y = tree_cases.targets(rng, X, target)
    X[rng.random(n_rows) < 0.15, 0] = np.nan
    X[:unseen, :2] = np.inf, np.nan
    names = np.array(["elm", "", "oak é", "7", "yew" * 30, "box", "new"])
    columns = {
        "smooth": X[:, 0],
        "tree": names[np.where(rng.random(n_rows) < 0.1 * unseen, 6, X[:, 3].astype(int))],
        "grid": X[:, 1],
        "code": (X[:, 4].astype(np.int64) - 20) * (2**53 + 1),
        "flag": np.array(["no", "yes", "maybe"])[flag],
        "constant": X[:, 5],
        "id": rng.integers(40 + 10 * unseen, size=n_rows),
    }
    return pd.DataFrame(columns), y


def unfitted(name, seed=0, **more):
    target, options = OPTIONS[name]
    kind = "Classifier" if target in ("binary", "names") else "Regressor"
    defaults = {"iterations": 25, "learning_rate": 0.3, "border_count": 16, "model_size_reg": 0}
    # By default, a model of so few trees would count no combinations.
    defaults |= {"max_ctr_complexity": 4, "cat_features": CATEGORIES, "random_seed": seed, **QUIET}
    return getattr(pytest.importorskip("catboost"), f"CatBoost{kind}")(**defaults | options | more)


@cache
def fitted(name, seed):
    return unfitted(name, seed).fit(*make_data(seed, 400, OPTIONS[name][0]))


def case(name, seed=0, n_rows=150):
    """`(model, X, y)`. Tests share the model."""
    return fitted(name, seed), *make_data(seed + 100, n_rows, OPTIONS[name][0], unseen=1)
