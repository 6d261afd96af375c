"""Groups with few combinations of values, which the forest engine turns into one column."""

from functools import partial

import numpy as np
import pytest

from gpu_pfi.backend.arrays import to_host
from gpu_pfi.backend.devices import device_of
from gpu_pfi.engines.forest import costs, launches, merging
from gpu_pfi.engines.forest import engine as forest
from tests.support import reference, tree_cases
from tests.support.engines import (
    FOREST_KERNELS,
    forcing,
    random_model,
    run,
    squared_errors,
)
from tests.support.exact import check_exact
from tests.support.paths import calls_of, taking

N_FITTED = 400
GROUPS = [[5, 6, 7, 8, 9], [3, 1], [0], [2, 4]]
"""A one-hot set; a category with a number; one number; a number with its sign of being missing."""


@pytest.fixture
def merges(monkeypatch):
    """The first columns of the groups that each attempt merged. It is always judged worth it."""
    found = []

    def merge_groups(packed, bins, features, most_jumps, *rest):
        merged = merging.merge_groups(packed, bins, features, [np.inf] * len(features), *rest)
        found.append(merged and sorted(merged.bins))
        return merged

    monkeypatch.setattr(forest, "merge_groups", merge_groups)
    times = costs.kernel_nanoseconds

    def biased(packed, features, n_repeats, gpu):
        return times(packed, features, n_repeats, gpu) | {"trace" if gpu else "steps": 1}

    monkeypatch.setattr(costs, "kernel_nanoseconds", biased)
    return found


def case(library, seed, n_rows=150, n_classes=0, on_edges=False):
    rng = np.random.default_rng(seed)
    size = N_FITTED + n_rows
    X = rng.normal(size=(size, 10))
    X[:, 3], X[:, 5:] = rng.integers(4, size=size), np.eye(5)[rng.integers(5, size=size)]
    y = X[:, [0, 1, 2, 5, 6, 7, 9]] @ rng.normal(size=7) + X[:, 3] % 2 * X[:, 1] + X[:, 8] * X[:, 0]
    if on_edges:
        tree_cases.put_on_edges(rng, X[N_FITTED:], X[:N_FITTED])
    X[:, 4] = rng.random(size) < 0.2
    X[X[:, 4] == 1, 2], y = np.nan, y + X[:, 4]
    X[rng.random(size) < 0.1, 3] = np.nan
    y = y.argsort().argsort() * n_classes // size if n_classes else y
    trees = {"max_iter" if library == "HistGradientBoosting" else "n_estimators": 8}
    model = random_model(library, rng, n_classes).set_params(max_depth=5, **trees)
    if library == "xgboost":
        model.set_params(feature_types=tree_cases.CODED["feature_types"][:5] + ["q"] * 5)
    categories = {"categorical_feature": [3]} if library == "lightgbm" else {}
    return model.fit(X[:N_FITTED], y[:N_FITTED], **categories), X[N_FITTED:], y[N_FITTED:]


def check(model, X, y, groups, metric="mse", kernel="steps", device="cpu"):
    with forcing(kernel):
        result = run(model, X, y, device, metric=metric, features=dict(enumerate(groups)))
    expected = reference.loop(lambda X: reference.model_score(model, X, y, metric), X, groups)
    reference.assert_matches(result, expected, 1e-5)
    assert result.importances.any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "RandomForest", "HistGradientBoosting"])
def test_merged_groups_equal_the_loop_on_every_kernel(library, seed, merges, device):
    n_classes = 3 * (seed % 2)
    model, X, y = case(library, seed, n_classes=n_classes)
    for kernel in FOREST_KERNELS[device]:
        check(model, X, y, GROUPS, "brier" if n_classes else "mse", kernel, device)
    assert len(merges) == len(FOREST_KERNELS[device])
    assert all(merges)


@pytest.mark.parametrize("library", ["lightgbm", "RandomForest"])
def test_exact_values_of_merged_groups_equal_all_pairs(library, merges):
    with taking("steps"):
        check_exact(*case(library, 1, 40), GROUPS, ["mse", "mae"], True, "forest", "cpu")
    assert merges and all(merges)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "RandomForest", "HistGradientBoosting"])
def test_merged_values_on_and_beside_thresholds_equal_the_loop(library, merges):
    model, X, y = case(library, 0, on_edges=True)
    check(model, X, y, GROUPS)
    assert merges and all(merges)


def test_ties_stay_ties_in_merged_groups(merges):
    model, X, y = case("RandomForest", 0, n_classes=2)
    model.set_params(n_estimators=2, max_depth=4).fit(X, y)
    assert len(np.unique(model.predict_proba(X)[:, 1])) < len(X) / 3
    for metric in "auc", "pr_auc", "accuracy":
        check(model, X, y, GROUPS, metric)
    assert merges and all(merges)


def test_a_group_with_one_combination_gets_zero(merges):
    model, X, y = case("RandomForest", 0)
    X[:, 5:] = X[0, 5:]
    check(model, X, y, GROUPS)
    assert merges and all(merges)
    assert not run(model, X, y, "cpu", features={"same": GROUPS[0]}).importances.any()


@pytest.mark.parametrize("kernel", FOREST_KERNELS["cpu"])
@pytest.mark.parametrize("overlapping", [[6], [0, 9]], ids=["single", "group"])
def test_only_groups_that_overlap_are_left_as_they_are(overlapping, kernel, merges):
    check(*case("RandomForest", 0), [*GROUPS, overlapping], kernel=kernel)
    assert len(merges[0]) == 2 and 5 not in merges[0]


def test_only_groups_with_too_many_combinations_are_left_as_they_are(merges, monkeypatch):
    monkeypatch.setattr(merging, "MAX_COMBINATIONS", 8)
    check(*case("RandomForest", 0), GROUPS)
    assert merges == [[5]]
    with taking("steps"):
        check_exact(*case("RandomForest", 1, 40), GROUPS, ["mse"], True, "forest", "cpu")


@pytest.mark.parametrize("most_numbers", [1, 30, 1 << 15])
def test_combinations_are_numbered_in_order(most_numbers, device, monkeypatch):
    monkeypatch.setattr(merging, "MOST_NUMBERS", most_numbers)
    rng, place = np.random.default_rng(most_numbers), device_of(0 if device == "cuda" else None)
    n_bins, columns = rng.integers(3, 9, size=24), rng.permutation(24)[:20]
    bins = rng.integers(n_bins, size=(9, 24), dtype=np.int32)[rng.integers(9, size=30)]
    bins[::2, columns[-1]] = 0
    expected, inverse = np.unique(bins[:, columns], axis=0, return_inverse=True)
    find = partial(merging._combinations, place.put(bins), columns, n_bins, device=place)
    combinations, numbers = find(len(expected), 1 << 20)
    np.testing.assert_array_equal(combinations, expected)
    np.testing.assert_array_equal(to_host(numbers), inverse.ravel())
    assert find(len(expected) - 1, 1 << 20) is find(len(expected), 64) is None


def test_a_one_hot_set_in_shallow_trees_is_merged_unasked(device, n_rows=150):
    model, X, y = case("RandomForest", 0, n_rows)
    groups = [GROUPS[0], *([column] for column in range(5))]
    with taking(FOREST_KERNELS[device][0]), calls_of(launches, "plan_walk") as walks:
        result = run(model, X, y, device, features=dict(enumerate(groups)), n_repeats=10)
    assert not walks
    reference.assert_matches(result, squared_errors(model, X, y, groups, 10), 1e-5)
