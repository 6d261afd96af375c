import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from gpu_pfi.shuffles import correlation
from gpu_pfi.shuffles.correlation import correlated_groups
from tests.support.memory import peak_bytes
from tests.support.related_columns import MIXED_GROUPS, mixed_frame


def joined(X, **options):
    return [group for group in correlated_groups(X, **options).values() if len(group) > 1]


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


def chain(n_rows, n_columns):
    """Each column is closely related to the next, and hardly to those far away."""
    noise = np.random.default_rng(0).normal(size=(n_rows, n_columns + 30)).cumsum(axis=1)
    return noise[:, 30:] - noise[:, :-30]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_groups_do_not_depend_on_the_tiles(seed, container, monkeypatch):
    rng = np.random.default_rng(seed)
    X = chain(200, 60)[:, rng.permutation(60)]
    X[:, :20][rng.random((200, 20)) < 0.1] = np.nan
    whole = joined(X)
    monkeypatch.setattr(correlation, "_BLOCK_COLUMNS", 7)
    assert joined(container(X)) == whole and len(whole) > 5


def test_linked_columns_of_several_types_are_clustered():
    X = mixed_frame(600)
    X = X.assign(till=X.shop + " till", cost=-X.rent)
    assert ["shop", "rent", "till", "cost"] in joined(X)


def test_related_columns_take_the_memory_of_their_condensed_distances(monkeypatch):
    monkeypatch.setattr(correlation, "_BLOCK_COLUMNS", 100)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 1)) + 0.4 * rng.normal(size=(60, 1_000))
    groups, peak = peak_bytes(lambda: joined(X))
    assert len(groups) > 1 and peak < 24 * 1_000**2 / 2


def test_unrelated_columns_take_no_memory_for_their_pairs(monkeypatch):
    monkeypatch.setattr(correlation, "_BLOCK_COLUMNS", 200)
    X = np.random.default_rng(0).normal(size=(100, 2_000))
    groups, peak = peak_bytes(lambda: joined(X))
    assert groups == [] and peak < 3 * X.nbytes


def test_too_many_linked_columns_are_refused_early_with_ways_out(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1)) + 0.3 * rng.normal(size=(200, 100))
    X[:, 1] = X[:, 0]
    expected = joined(X, threshold=0.995), joined(X[:, :25])
    tiles = mock.Mock(wraps=correlation._rank_correlations)
    monkeypatch.setattr(correlation, "_rank_correlations", tiles)
    monkeypatch.setattr(correlation, "_BLOCK_COLUMNS", 10)
    monkeypatch.setattr(correlation, "_MOST_LINKED", 25)
    with pytest.raises(ValueError, match=r"Raise threshold.*at most 25 columns at a time"):
        correlated_groups(X)
    assert tiles.call_count == 3  # of 55
    assert (joined(X, threshold=0.995), joined(X[:, :25])) == expected
    assert expected[0] == [[0, 1]]
