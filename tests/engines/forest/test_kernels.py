"""The kernels of the forest engine, at sizes that strain them."""

from contextlib import nullcontext

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor

from gpu_pfi.backend.arrays import to_host
from gpu_pfi.backend.devices import device_of
from gpu_pfi.engines import check
from gpu_pfi.engines.forest import costs
from gpu_pfi_kernels.forest.binning import Search, find_bins, search_trees
from tests.support import reference
from tests.support.engines import (
    FOREST_KERNELS,
    ROUNDING,
    forcing,
    regression,
    run,
    squared_errors,
)
from tests.support.paths import calls_of, spilling, taking


@pytest.mark.parametrize(("n_columns", "n_repeats"), [(3, 70), (300, 1)])
def test_many_groups_and_many_repeats_of_groups_equal_the_loop(n_columns, n_repeats, device):
    model, X, y = regression("forest", 20, n_columns)
    groups = [[0, 1], *([column] for column in range(n_columns))]
    with forcing("walk"):
        result = run(model, X, y, device, features=dict(enumerate(groups)), n_repeats=n_repeats)
    reference.assert_matches(result, squared_errors(model, X, y, groups, n_repeats), ROUNDING)


@pytest.mark.parametrize("n_columns", [1, 3])
def test_more_thresholds_than_shared_memory_holds_equal_the_loop(n_columns, device):
    _, X, y = regression("linear", 14_000, n_columns)
    model = ExtraTreesRegressor(1, random_state=0).fit(X, y)
    assert model.estimators_[0].get_n_leaves() > 48 * 1024 // 4
    X, y = X[:70] + 0.01, y[:70]
    expected = squared_errors(model, X, y)
    for kernel in FOREST_KERNELS[device]:
        # Three columns' tables fit one at a time, and a walk has no tables.
        spills = (kernel, n_columns) == ("trace", 1)
        with forcing(kernel), spilling(kernel, device) if spills else nullcontext():
            result = run(model, X, y, device, engine="forest")
        reference.assert_matches(result, expected, ROUNDING)


def test_a_group_too_wide_for_shared_memory_equals_the_loop(device):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1400))
    y = X.sum(axis=1)
    model = ExtraTreesRegressor(8, max_features=1, random_state=0).fit(X, y)
    X, y, groups = X[:9], y[:9] + 1, [list(range(1300)), [3, 1390]]
    tested = np.unique(np.concatenate([tree.tree_.feature for tree in model.estimators_]))
    assert 4 * 16 * (tested < 1300).sum() > 48 * 1024
    with forcing("walk"), spilling("walk", device):
        result = run(model, X, y, device, features=dict(enumerate(groups)), n_repeats=16)
    reference.assert_matches(result, squared_errors(model, X, y, groups, 16), ROUNDING)


@pytest.mark.parametrize("features", [None, {0: [0, 1], 1: [1, 2]}], ids=["single", "groups"])
@pytest.mark.parametrize(
    ("n_classes", "options"),
    [(2, {"n_estimators": 6}), (3, {"n_estimators": 6}), (2, {"n_estimators": 2, "max_depth": 2})],
    ids=["votes", "three-way votes", "shared leaves"],
)
def test_ties_in_a_forest_stay_ties(n_classes, options, features, device):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = (X.sum(axis=1) + 2 * rng.normal(size=600)).argsort().argsort() * n_classes // 600
    model = RandomForestClassifier(random_state=0, **options).fit(X[:300], y[:300])
    X, y = X[300:], y[300:]
    assert len(np.unique(model.predict_proba(X)[:, 1])) <= 16
    groups = features and list(features.values())
    results = run(model, X, y, device, metric=["accuracy", "auc", "pr_auc"], features=features)
    for metric, result in results.items():
        assert result.engine == "forest"
        expected = reference.loop(
            lambda X, m=metric: reference.model_score(model, X, y, m), X, groups
        )
        reference.assert_matches(result, expected, 1e-12)


@pytest.mark.parametrize(
    ("depth", "n_repeats", "kernel"), [(3, 3, "steps"), (None, 3, "walk"), (None, "exact", "trace")]
)
def test_the_kernel_suits_the_trees(depth, n_repeats, kernel, device):
    _, X, y = regression("linear", 5000)
    X = X.round(1)  # Few thresholds leave the trees' size to decide.
    model = RandomForestRegressor(2, max_depth=depth, random_state=0).fit(X, y)
    with taking(kernel if device == "cpu" else "trace"):
        run(model, X[:50], y[:50] + 1, device, n_repeats=n_repeats)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_count_the_cuts_below_at_every_height_of_search_tree(dtype, device, n_rows=300):
    rng, place = np.random.default_rng(0), device_of(0 if device == "cuda" else None)
    counts = [1, 15, 16, 17, 255, 256, 257, 4096]
    cuts = [np.sort(rng.normal(size=count)).astype(dtype).astype(float) for count in counts]
    cuts[1][0], cuts[2][-1], cuts[3][-1] = -np.inf, np.inf, np.inf
    values = np.column_stack([rng.choice(each, n_rows) for each in cuts]).astype(dtype)
    values[::3], values[1::3] = (
        np.nextafter(values[::3], np.inf),
        np.nextafter(values[1::3], -np.inf),
    )
    values[0], values[1], values[2, ::2] = np.inf, -np.inf, np.nan
    first_cut = np.cumsum([0, *counts])
    search = Search(*map(place.put, search_trees(np.concatenate(cuts), first_cut)))
    missing, bins = place.xp.zeros(len(counts), np.int32), place.xp.empty(values.shape, np.int32)
    place.run_threads(find_bins, 9, place.put(values), search, place.put(first_cut), missing, bins)
    for own, column, found in zip(cuts, values.T, to_host(bins).T, strict=True):
        below = (own < column[:, None]).sum(axis=1)
        np.testing.assert_array_equal(found, np.where(np.isnan(column), len(own) + 1, below))
    assert to_host(missing).tolist() == [1, 0] * 4


def test_threads_share_the_rows_of_a_large_check(monkeypatch):
    times = costs.kernel_nanoseconds
    slow = lambda *given: {name: 1e4 * time for name, time in times(*given).items()}  # noqa: E731
    monkeypatch.setattr(costs, "kernel_nanoseconds", slow)
    model, X, y = regression("forest", 300)
    X[::7, 0] = np.nan
    with calls_of(check, "in_order") as calls:
        result = run(model, X, y, "cpu", n_jobs=3, engine="forest")
    assert [len(parts) for _, parts, *_ in calls] == [3]
    reference.assert_matches(result, squared_errors(model, X, y), ROUNDING)
