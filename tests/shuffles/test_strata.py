"""The strata within which `conditional=True` shuffles."""

import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpu_pfi.data import as_table
from gpu_pfi.shuffles.columns import Sample
from gpu_pfi.shuffles.conditional import find_strata
from tests.support.memory import peak_bytes
from tests.support.related_columns import MIXED_GROUPS, mixed_frame


def strata_of(X, groups=None, n_jobs=1):
    groups = groups or [[position] for position in range(X.shape[1])]
    return find_strata(as_table(X), [np.array(group) for group in groups], n_jobs)


def share_left(values, X, group=(0,)):
    """The mean squared change of the values within the group's strata, against a plain shuffle."""
    (strata,) = strata_of(X, [group])
    if strata is None:
        return 1
    assert np.bincount(strata).all()
    frame = pd.DataFrame(np.asarray(values, float))
    return frame.groupby(strata).transform("var").fillna(0).mean().sum() / frame.var().sum()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n_columns", [100, 400])
def test_copies_and_sums_are_found_among_many_columns(n_columns, seed):
    X = normal(300, n_columns, seed=seed)
    X[:, 0] = X[:, 1] + 0.1 * X[:, 0]
    X[:, 2] = X[:, 3:6] @ [1, 0.5, 0.25]
    assert share_left(X[:, 0], X) < 0.05 and share_left(X[:, 2], X, [2]) < 0.05
    assert all(share_left(X[:, at], X, [at]) > 0.8 for at in range(6, 9))


@pytest.mark.parametrize("draw", [lambda z: z, lambda z: np.exp(2 * z), lambda z: 1.0 * (z > 2)])
def test_independent_columns_seldom_get_strata(draw):
    strata = strata_of(draw(normal(300, 100)))
    assert sum(labels is not None for labels in strata) <= 10


@pytest.mark.parametrize("shape", [np.square, lambda x: np.cos(6 * x)])
def test_a_dependence_with_no_correlation_is_found(shape):
    X = np.random.default_rng(0).uniform(-2, 2, size=(300, 30))
    X[:, 0] = shape(X[:, 1])
    assert share_left(X[:, 0], X) < 0.05


def test_a_size_fixed_by_another_column_is_kept_and_its_side_is_not():
    X = normal(2_000, 10)
    X[:, 1] = X[:, 0] ** 2
    assert share_left(np.abs(X[:, 0]), X) < 0.05 and share_left(np.sign(X[:, 0]), X) > 0.9


@pytest.mark.parametrize("n_levels", [3, 30, 100])
def test_a_category_that_mirrors_another_stays_as_it_is(n_levels):
    rng = np.random.default_rng(0)
    level = rng.integers(n_levels, size=300)
    code = pd.Categorical(rng.permutation(n_levels)[level])
    X = pd.DataFrame({"name": level.astype(str), "code": code, "other": normal(300)})
    assert share_left(np.eye(n_levels)[level], X) == 0


def test_bands_of_a_number_and_one_hot_columns_stay_as_they_are():
    X = pd.DataFrame({"band": pd.qcut(normal(300), 10).astype(str), "number": normal(300)})
    one_hot = pd.get_dummies(X.band)
    assert share_left(one_hot, X) == 0
    assert share_left(one_hot.iloc[:, 0], one_hot) == 0


@pytest.mark.parametrize("seed", range(3))
def test_missing_values_do_not_hide_a_copy(seed):
    a, b, noise, gaps = normal(4, 300, seed=seed)
    gaps, skewed = np.where(gaps > 0.8, np.nan, 0), np.exp(a)
    both = np.c_[skewed + 0.02 * noise + gaps, skewed + gaps]
    assert share_left(np.nan_to_num(both[:, 0]), both) < 0.05
    assert share_left(skewed, np.c_[both[:, 0], skewed]) < 0.05
    assert share_left(a + b, np.c_[a + b + gaps, a, b]) < 0.05


def test_gaps_that_no_other_column_shows_still_move():
    a, gaps = normal(2, 2_000)
    assert share_left(gaps > 0.8, np.c_[np.where(gaps > 0.8, np.nan, a), a]) > 0.9


def test_an_outlier_that_no_other_column_shows_still_moves():
    X = normal(300, 1).repeat(2, axis=1)
    X[0, 0] = 100
    assert share_left(X[:, 0], X) > 0.9


def test_rows_sorted_by_the_feature_do_not_give_it_away():
    x = np.sort(normal(3_000))
    flag = x + 3 * normal(3_000, seed=1) > 0
    expected = 1 - np.corrcoef(x, flag)[0, 1] ** 2
    assert share_left(x, np.c_[x, flag]) == pytest.approx(expected, abs=0.04)


def test_copies_of_rows_do_not_predict_each_other():
    X = normal(1_000, 4)
    X[:, 0] = 0.8 * X[:, 0] + 0.6 * X[:, 1]
    X = X.repeat(3, axis=0)
    assert share_left(X[:, 0], X) == pytest.approx(0.64, abs=0.08)
    assert strata_of(X, [[2], [3]]) == [None, None]


def test_columns_of_any_type_get_strata_only_if_related():
    X = mixed_frame(1_500)
    strata = dict(zip(X.columns, strata_of(X), strict=True))
    found = {name for name, labels in strata.items() if labels is not None}
    assert found == set(itertools.chain(*MIXED_GROUPS))
    assert X.city.groupby(strata["city"]).nunique().max() == 1
    assert share_left(X.rent, X, [X.columns.get_loc("rent")]) < 0.3


@pytest.mark.parametrize("dtype", ["datetime64[s]", "timedelta64[s]", "Int64", "int8", object])
def test_sums_are_seen_in_other_kinds_of_number(dtype):
    start, length = np.random.default_rng(0).integers(60, size=(2, 300))
    X = pd.DataFrame({"start": start, "end": start + length}).astype(dtype).assign(length=length)
    assert share_left(length, X, [2]) < 0.01


def test_infinite_values_are_ordered():
    X = normal(300, 1).repeat(2, axis=1)
    finite = X[:, 0].copy()
    X[np.abs(X) > 2.5] *= np.inf
    assert share_left(finite, X) < 0.05


def test_a_group_is_predicted_from_outside_it_whatever_else_is_asked():
    X = normal(4_000, 50)
    X[:, 1:42] = X[:, :1] + 0.1 * X[:, 1:42]
    groups = [[1, 2], list(range(41)), list(range(42)), list(range(50))]
    pair, _, closed, everything = strata_of(X, groups, n_jobs=2)
    assert closed is None and everything is None
    assert all(share_left(X[:, 1], X, group) < 0.05 for group in groups[:2])
    np.testing.assert_array_equal(strata_of(X, [[2, 1]])[0], pair)


@pytest.mark.parametrize("shape", [np.positive, np.exp])
def test_each_column_of_a_group_keeps_what_the_others_do_not_fix(shape):
    X = shape(normal(1_000, 2))
    X = np.c_[X + 0.02 * normal(1_000, 2, seed=1), X]
    assert share_left(X[:, :2], X, [0, 1]) < 0.05
    assert share_left(X[:, 0], X[:, :3], [0, 1]) < 0.05
    assert share_left(X[:, 1], X[:, :3], [0, 1]) > 0.8


def test_sparse_data_gets_the_strata_of_dense_data():
    rng = np.random.default_rng(0)
    X = rng.random((900, 8)) * (rng.random((900, 8)) < 0.3)
    X[:, 1] = 2 * X[:, 0]
    strata = strata_of(sparse.csr_array(X))
    assert [labels is not None for labels in strata] == [True] * 2 + [False] * 6
    np.testing.assert_array_equal(strata[0], strata_of(X)[0])


def test_wide_sparse_data_stays_sparse_and_few_columns_are_read_whole():
    rng = np.random.default_rng(0)
    X = sparse.csc_array((rng.random(30_000), rng.integers([[3_000], [2_500]], size=(2, 30_000))))
    X = sparse.hstack([2 * X[:, [0]], X], format="csr")
    read = Sample.whole_column
    with mock.patch.object(Sample, "whole_column", autospec=True, side_effect=read) as whole:
        share, peak = peak_bytes(lambda: share_left(X[:, [0]].toarray(), X))
    assert share < 0.05 and peak < 3_000 * 2_500 and whole.call_count <= 6


@pytest.mark.parametrize(
    "X", [np.eye(2), np.ones((99, 2)), np.zeros((99, 2)), np.full((99, 2), np.nan), np.eye(99, 1)]
)
def test_too_little_to_go_by_gives_no_strata(X):
    assert strata_of(X) == [None] * X.shape[1]
