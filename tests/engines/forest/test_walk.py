"""The kernel that serves deep trees and groups, alone and beside the others."""

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor

from gpu_pfi.backend.devices import Workspace
from gpu_pfi.engines.forest import launches
from gpu_pfi_kernels.forest.walk import MAX_VARIANTS, lane_memory
from tests.support import reference, tree_cases
from tests.support.engines import (
    FOREST_KERNELS,
    ROUNDING,
    forcing,
    random_model,
    regression,
    run,
    squared_errors,
)
from tests.support.paths import calls_of, taking

MIXED = [[0], [1, 4], [2], [3, 0], [3]]
"""Column 3 holds categories, and the groups overlap single columns."""


def check_all_kernels(library, seed, device, n_rows, n_repeats):
    rng, n_classes = np.random.default_rng(seed), 4 * (seed % 2)
    X = rng.normal(size=(300 + n_rows, 5))
    X[:, 3] = rng.integers(6, size=len(X))
    y = X[:, 0] * X[:, 1] + X[:, 3] % 2 + X[:, 2] - X[:, 4] + rng.normal(size=len(X))
    y = y.argsort().argsort() * n_classes // len(y) if n_classes else y
    codes = X[:, 3].copy()
    tree_cases.put_on_edges(rng, X[300:], X[:300])
    X[:, 3] = codes
    X[rng.random(X.shape) < 0.1] = np.nan
    model = random_model(library, rng, n_classes).set_params(max_depth=12)
    if library == "xgboost":
        model.set_params(feature_types=list("qqqcq"))
    model, X, y = model.fit(X[:300], y[:300]), X[300:], y[300:]
    metric = "brier" if n_classes else "mse"
    options = {"metric": metric, "features": dict(enumerate(MIXED)), "n_repeats": n_repeats}
    results = []
    for kernel in FOREST_KERNELS[device]:
        with forcing(kernel):
            results.append(run(model, X, y, device, **options))
        np.testing.assert_array_equal(results[-1].scores, results[0].scores)
    expected = reference.loop(
        lambda X: reference.model_score(model, X, y, metric), X, MIXED, n_repeats
    )
    reference.assert_matches(results[0], expected, 1e-5)


@pytest.mark.parametrize(("seed", "n_rows"), [(0, 15), (1, 64), (2, 65), (3, 200)])
@pytest.mark.parametrize("library", ["xgboost", "RandomForest", "HistGradientBoosting"])
def test_singles_beside_groups_get_the_same_bits_from_every_kernel(library, seed, n_rows, device):
    check_all_kernels(library, seed, device, n_rows, n_repeats=[1, 16, 17][seed % 3])


def test_singles_keep_their_kernel_beside_a_group(device):
    _, X, y = regression("linear", 1500, 12)
    model = GradientBoostingRegressor(n_estimators=30, max_features=3, random_state=0)
    model.fit(X[:200], y[:200])
    groups = [[0, 1], [1], *([column] for column in range(2, 12))]
    with taking("steps" if device == "cpu" else "trace"), calls_of(launches, "plan_walk") as walks:
        result = run(model, X, y, device, features=dict(enumerate(groups)), n_repeats=10)
    assert {len(bundles) for _, bundles, *_ in walks} == {1}
    reference.assert_matches(result, squared_errors(model, X, y, groups, 10), ROUNDING)


def test_a_group_whose_nodes_would_jump_often_is_walked_while_another_is_merged():
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(3)[rng.integers(3, size=900)], rng.normal(size=(900, 12))])
    y = X[:, :2] @ [1, 2] + X[:, 3] * X[:, 4] + X[:, 4:].sum(axis=1)
    model = ExtraTreesRegressor(10, max_depth=5, random_state=0).fit(X, y)
    groups = [[0, 1, 2], [3, 4], *([column] for column in range(5, 15))]
    with calls_of(launches, "plan_walk") as walks, taking("steps"):
        result = run(model, X, y, "cpu", features=dict(enumerate(groups)), n_repeats=10)
    assert {tuple(each.columns) for _, bundles, *_ in walks for each in bundles} == {(3, 4)}
    reference.assert_matches(result, squared_errors(model, X, y, groups, 10), ROUNDING)


@pytest.mark.parametrize("shape", ["chain", "bush"])
def test_the_stack_stays_within_its_bound(shape, monkeypatch):
    rng, slack, lists = np.random.default_rng(0), 1000, []
    X = rng.normal(size=(1024, 3 if shape == "bush" else 40))
    if shape == "chain":  # Each split peels off one row, so paths are long and donors often leave.
        X, y = np.tile(np.eye(40), (4, 1)), np.tile(1.1 ** np.arange(40), 4)
    else:
        y = X.sum(axis=1)
    model, array = DecisionTreeRegressor(random_state=0).fit(X, y), Workspace.array

    def marked(workspace, name, *layout):
        made = array(workspace, name, *layout)
        if name == "lists":
            made[:] = -7
            lists.append(made[0])
        return made

    monkeypatch.setattr(Workspace, "array", marked)
    monkeypatch.setattr(launches, "lane_memory", lambda *sizes: lane_memory(*sizes) + slack)
    X, y = X[:128], y[:128] + 1
    with forcing("walk"):
        result = run(model, X, y, "cpu", n_repeats=16)
    assert all((each[-slack - MAX_VARIANTS : -MAX_VARIANTS] == -7).all() for each in lists)
    assert lists
    reference.assert_matches(result, squared_errors(model, X, y, None, 16), ROUNDING)
