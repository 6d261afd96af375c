"""Small models for each engine, and ways to run them."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from sklearn import ensemble, linear_model
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge

import gpu_pfi
from gpu_pfi.engines.forest.engine import ForestEngine
from tests.support import reference, tree_cases
from tests.support.paths import taking

ENGINES = ["forest", "linear", "stacked"]
FOREST_KERNELS = {"cpu": ["steps", "trace", "walk"], "cuda": ["trace", "walk"]}
ROUNDING = 1e-6


def regression(engine, n_rows=200, n_columns=5, seed=0):
    """A model that `engine` serves, which ignores the last column if there are several."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200 + n_rows, n_columns))
    y = X @ rng.uniform(0.5, 2, n_columns) + rng.normal(size=len(X))
    fitted = X[:200].copy()
    fitted[:, max(1, n_columns - 1) :] = 0
    forest = ExtraTreesRegressor(4, max_depth=7, random_state=seed)
    model = (Ridge() if engine == "linear" else forest).fit(fitted, y[:200])
    return model, X[200:], y[200:]


def put_on_thresholds(X, forest):
    """Move two rows in three onto a threshold of scikit-learn's forest, or the next float32."""
    rng, trees = np.random.default_rng(0), [each.tree_ for each in forest.estimators_]
    for column in range(X.shape[1]):
        own = np.concatenate([tree.threshold[tree.feature == column] for tree in trees])
        if len(own := own[np.isfinite(own)]):
            X[1::3, column] = rng.choice(own, len(X[1::3]))
            X[2::3, column] = np.nextafter(rng.choice(own, len(X[2::3])).astype("f4"), np.inf)


def run(model, X, y, device, **options):
    defaults = {"metric": "mse", "n_repeats": 3, "seed": 0, "device": device}
    return gpu_pfi.permutation_importance(model, X, y, **defaults | options)


@contextmanager
def forcing(kernel):
    """Make this the forest engine's cheapest kernel, and assert that it is taken."""
    costs = ForestEngine._row_nanoseconds

    def biased(engine):
        assert costs(engine).keys() <= set(FOREST_KERNELS["cpu"])
        return {name: cost * (name != kernel) for name, cost in costs(engine).items()}

    with mock.patch.object(ForestEngine, "_row_nanoseconds", biased), taking(kernel):
        yield


def squared_errors(model, X, y, groups=None, n_repeats=3):
    return reference.loop(lambda X: np.mean((model.predict(X) - y) ** 2), X, groups, n_repeats)


def random_model(library, rng, classifier):
    depth, n_trees = [1, 2, 5, 9, None][rng.integers(5)], int(rng.integers(1, 9))
    kind = "Classifier" if classifier else "Regressor"
    if library == "xgboost":
        return getattr(pytest.importorskip("xgboost"), f"XGB{kind}")(
            n_estimators=n_trees,
            max_depth=depth or 0,
            min_child_weight=0,
            n_jobs=1,
            **tree_cases.CODED,
        )
    if library == "lightgbm":
        return getattr(pytest.importorskip("lightgbm"), f"LGBM{kind}")(
            n_estimators=n_trees,
            max_depth=depth or -1,
            num_leaves=100,
            min_child_samples=1,
            min_data_per_group=1,
            zero_as_missing=bool(rng.integers(2)),
            n_jobs=1,
            verbose=-1,
        )
    if library == "HistGradientBoosting":
        options = {"max_iter": n_trees, "min_samples_leaf": 2, "categorical_features": [3]}
    elif library == "linear":
        return linear_model.LogisticRegression(max_iter=999) if classifier else linear_model.Ridge()
    else:
        options = {"n_estimators": n_trees}
    return getattr(ensemble, library + kind)(max_depth=depth, random_state=0, **options)
