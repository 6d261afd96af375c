import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from gpu_pfi.conditional import find_strata
from gpu_pfi.correlation import correlated_groups
from gpu_pfi.data import as_table


def joined(X, **options):
    return [group for group in correlated_groups(X, **options).values() if len(group) > 1]


def mixed_frame(n, seed=0):
    rng = np.random.default_rng(seed)
    x, other, gappy = rng.normal(size=(3, n))
    city, shop, day = rng.integers(12, size=n), rng.integers(6, size=n), rng.integers(900, size=n)
    return pd.DataFrame(
        {
            "id": [f"row {i}" for i in range(n)],
            "x": x,
            "city": [f"city {i}" for i in city],
            "falling": np.where(rng.random(n) < 0.4, np.nan, -np.exp(x)),
            "constant": 1.0,
            "city code": pd.Categorical(rng.permutation(12)[city]),
            "shop": pd.Series([f"shop {i}" for i in shop]).where(rng.random(n) < 0.8),
            "rent": rng.permutation(6)[shop] + 0.1 * rng.normal(size=n),
            "date": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(day, "D"),
            "age": pd.Series(900 - day, dtype="Int64").where(rng.random(n) < 0.9),
            "other": other,
            "gappy": np.where(rng.random(n) < 0.7, np.nan, gappy),
            "empty": np.nan,
            "colour": rng.choice(["red", "green", "blue"], n),
            "flag": rng.random(n) < 0.5,
        }
    )


MIXED_GROUPS = [["x", "falling"], ["city", "city code"], ["shop", "rent"], ["date", "age"]]


@pytest.mark.parametrize("n", [150, 2_000, 15_000])
def test_columns_of_any_type_group_by_their_information(n):
    X = mixed_frame(n)
    groups = correlated_groups(X)
    assert [group for group in groups.values() if len(group) > 1] == MIXED_GROUPS
    assert sorted(itertools.chain(*groups.values())) == sorted(X.columns)
    assert groups["id"] == ["id"] and groups["x + falling"] == ["x", "falling"]
    pd.testing.assert_frame_equal(X, mixed_frame(n))


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_frames_give_the_same_groups(library):
    module = pytest.importorskip(library)
    X = mixed_frame(400).astype({"city code": str})
    convert = module.from_pandas if library == "polars" else module.table
    assert joined(convert(X)) == MIXED_GROUPS


def test_an_identifier_stays_alone_when_rows_repeat():
    X = mixed_frame(600)
    assert joined(pd.concat([X, X[:100]])) == MIXED_GROUPS


def test_categories_in_sorted_rows_do_not_group_with_the_order():
    X = pd.DataFrame({"time": np.arange(900), "shift": np.tile(list("abc"), 300)})
    assert joined(X) == []


@pytest.mark.parametrize("threshold", [0.3, 0.6, 0.8, 0.95])
def test_groups_are_complete_linkage_on_spearman(threshold):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4)).repeat(5, axis=1) + rng.normal(size=(300, 20)) * rng.random(20)
    X = X.round(1) * rng.choice([-1, 1], 20)
    strength = np.abs(stats.spearmanr(X).statistic)
    expected = [[position] for position in range(20)]
    while True:
        pairs = itertools.combinations(expected, 2)
        weakest, first, second = max((strength[np.ix_(a, b)].min(), a, b) for a, b in pairs)
        if weakest < threshold:
            break
        expected.remove(second)
        first += second
    assert len(expected) < 20
    assert list(correlated_groups(X, threshold).values()) == sorted(map(sorted, expected))


def test_sparse_data_groups_as_dense_data_does():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 30)) * (rng.random((500, 30)) < 0.1)
    X[:, 7], X[:, 9], X[:, 11], X[::9, 2] = -3 * X[:, 2], X[:, 4] > 0, X[:, 4] <= 0, np.nan
    assert joined(sparse.csr_array(X)) == joined(sparse.coo_matrix(X)) == [[2, 7], [9, 11]]
    assert joined(X) == joined(X, threshold=1) == [[2, 7], [9, 11]]


def test_groups_are_found_across_many_columns_with_few_shared_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1_200))
    X[:, 1_100] = X[:, 3]
    X[:, 100:600][rng.random((200, 500)) < 0.85] = np.nan
    assert joined(X) == [[3, 1_100]]


def test_sequences_are_compared_step_by_step():
    X = np.random.default_rng(0).normal(size=(50, 6, 3))
    X[..., 2] = X[..., 0] ** 3
    assert correlated_groups(X) == {"0 + 2": [0, 2], "1": [1]}


def test_a_joined_name_does_not_replace_a_column():
    a, other = np.random.default_rng(0).normal(size=(2, 50))
    groups = correlated_groups(pd.DataFrame({"a": a, "b": a, "a + b": other}))
    assert groups == {"(a + b)": ["a", "b"], "a + b": ["a + b"]}


@pytest.mark.parametrize("threshold", [0, -0.5, 1.5, np.nan, "high", None, True])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(ValueError, match="threshold"):
        correlated_groups(np.eye(3), threshold)


def strata_of(X, groups=None, n_jobs=1):
    groups = groups or [[position] for position in range(X.shape[1])]
    return find_strata(as_table(X), [np.array(group) for group in groups], n_jobs)


def importance(X, y, weights, position, strata):
    """The rise in a linear model's RMSE when a column is shuffled within strata."""
    rng = np.random.default_rng(0)
    strata = np.zeros(len(X)) if strata is None else strata
    errors = []
    for _ in range(5):
        shuffled = X.copy()
        for leaf in np.unique(strata):
            rows = np.flatnonzero(strata == leaf)
            shuffled[rows, position] = X[rng.permutation(rows), position]
        errors.append(np.sqrt(np.mean((shuffled @ weights - y) ** 2)))
    return np.mean(errors) - np.sqrt(np.mean((X @ weights - y) ** 2))


def spread_left(values, strata):
    values = pd.Series(values)
    return (values - values.groupby(strata).transform("mean")).var() / values.var()


@pytest.mark.parametrize("noise", [0.05, 0.1])
@pytest.mark.parametrize("n", [500, 2_000, 10_000])
def test_a_near_copy_loses_its_importance_and_an_independent_feature_keeps_it(n, noise):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 100))
    X[:, 1] = X[:, 0] + noise * rng.normal(size=n)
    weights = 1.0 * (np.arange(100) < 3)
    y = X @ weights + 0.1 * rng.normal(size=n)
    strata = strata_of(X, n_jobs=2)
    kept = [
        importance(X, y, weights, position, strata[position])
        / importance(X, y, weights, position, None)
        for position in range(3)
    ]
    assert max(kept[:2]) < 0.2 and kept[2] >= 0.95
    assert all(labels is None for labels in strata[2:])
    for labels in strata[:2]:
        assert labels.dtype == np.uint8 and np.bincount(labels).min() >= 30


@pytest.mark.parametrize("shape", [np.square, lambda x: np.cos(6 * x)])
def test_a_dependence_with_no_correlation_is_found(shape):
    X = np.random.default_rng(0).uniform(-2, 2, size=(2_000, 30))
    X[:, 1] = shape(X[:, 0])
    assert spread_left(X[:, 1], strata_of(X, [[1]])[0]) < 0.1


def test_a_size_fixed_by_another_column_is_kept():
    X = np.random.default_rng(0).normal(size=(2_000, 10))
    X[:, 1] = X[:, 0] ** 2
    assert spread_left(np.abs(X[:, 0]), strata_of(X, [[0]])[0]) < 0.2


def test_columns_of_any_type_get_strata_only_if_related():
    X = mixed_frame(1_500)
    strata = dict(zip(X.columns, strata_of(X), strict=True))
    found = {name for name, labels in strata.items() if labels is not None}
    assert found == set(itertools.chain(*MIXED_GROUPS))
    assert X.city.groupby(strata["city"]).nunique().max() == 1
    assert spread_left(X.rent, strata["rent"]) < 0.3


def test_a_group_is_predicted_from_outside_it_whatever_else_is_asked():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4_000, 50))
    X[:, 1:42] = X[:, :1] + 0.1 * X[:, 1:42]
    groups = [[1, 2], list(range(41)), list(range(42)), list(range(50))]
    pair, many, closed, everything = strata_of(X, groups, n_jobs=2)
    assert closed is None and everything is None
    assert spread_left(X[:, 1], pair) < 0.05 and spread_left(X[:, 1], many) < 0.05
    np.testing.assert_array_equal(strata_of(X, [[2, 1]])[0], pair)


def test_sparse_data_gets_the_strata_of_dense_data():
    rng = np.random.default_rng(0)
    X = rng.random((900, 8)) * (rng.random((900, 8)) < 0.3)
    X[:, 1] = 2 * X[:, 0]
    strata = strata_of(sparse.csr_array(X))
    assert [labels is not None for labels in strata] == [True] * 2 + [False] * 6
    np.testing.assert_array_equal(strata[0], strata_of(X)[0])


@pytest.mark.parametrize("X", [np.arange(118.0).reshape(59, 2), np.ones((99, 2)), np.eye(99, 1)])
def test_too_little_to_split_gives_no_strata(X):
    assert strata_of(X) == [None] * X.shape[1]


def test_sequences_are_refused_with_a_way_out():
    with pytest.raises(ValueError, match="correlated_groups"):
        strata_of(np.zeros((100, 4, 3)), [[0]])
