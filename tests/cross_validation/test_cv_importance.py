"""`cv_importance` against a plain loop over folds, and what it refuses."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import clone
from sklearn import model_selection as ms
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from gpu_pfi import cv_importance, permutation_importance
from gpu_pfi.backend.arrays import to_host
from tests.support import reference

N = 122
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 4))
Y = X @ [1.0, 0.5, 0, 0] + RANDOM.normal(size=N)
WEIGHTS = RANDOM.uniform(0.2, 3, N)
CLUSTERS = RANDOM.permutation(np.array([f"c{row // 3}" for row in range(N)]))
RUN = {"metric": "mse", "n_repeats": 3, "seed": 0}


def plain_folds(estimator, y, splits, metric, weights):
    """The weighted means over the folds of the baseline and of the scores."""
    found, totals = [], []
    for train, test in splits:
        model = clone(estimator).fit(X[train], y[train], sample_weight=weights[train])

        def evaluate(rows, model=model, test=test):
            return reference.model_score(model, rows, y[test], metric, weights[test])

        found.append(reference.loop(evaluate, X[test]))
        totals.append(weights[test].sum())
    return [np.average(each, axis=0, weights=totals) for each in zip(*found, strict=True)]


@pytest.mark.parametrize(
    "cv",
    [
        ms.KFold(3),
        ms.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
        ms.ShuffleSplit(3, test_size=0.3, random_state=0),
        ms.TimeSeriesSplit(3, gap=2),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_every_kind_of_splitter_equals_a_plain_loop(cv, device):
    splits, options = list(cv.split(X)), RUN | {"sample_weight": WEIGHTS, "device": device}
    result = cv_importance(Ridge(), X, Y, cv, per_row=True, **options)
    reference.assert_matches(result, plain_folds(Ridge(), Y, splits, "mse", WEIGHTS), 1e-9)
    tested = np.unique(np.concatenate([test for _, test in splits]))
    assert_array_equal(np.arange(N) if result.rows is None else result.rows, tested)
    assert_array_equal(result.options["sample_weight"], WEIGHTS[tested])
    parts = np.average(result.row_importances, axis=0, weights=WEIGHTS[tested])
    assert_allclose(parts, result.importances_mean)
    assert result.n_rows == len(tested) and result.confidence == 0.95 and result.engine == "linear"
    assert result.select(0.05)[0] == 0 and not {2, 3} & set(result.select(0.05))
    assert_array_equal(result.p_values < 0.025, result.interval[:, 0] > 0)
    for (_, test), fold in zip(splits, result.folds.values(), strict=True):
        assert_array_equal(fold.rows, test)


def test_a_number_of_folds_is_stratified_for_a_classifier():
    y, model = np.where(Y > 0.5, "yes", "no"), LogisticRegression()
    result = cv_importance(model, X, list(y), 3, n_repeats=3, seed=0)
    expected = plain_folds(model, y, ms.StratifiedKFold(3).split(X, y), "auc", np.ones(N))
    reference.assert_matches(result, expected, 1e-9)
    assert not hasattr(model, "coef_")


def test_fitted_folds_are_not_fitted_again(monkeypatch):
    cv = ms.GroupKFold(3)
    found = ms.cross_validate(Ridge(), X, Y, cv=cv, groups=CLUSTERS, return_estimator=True)
    expected = cv_importance(Ridge(), X, Y, 3, clusters=CLUSTERS, **RUN)
    monkeypatch.delattr(Ridge, "fit")
    functions = [model.predict for model in found["estimator"]]
    for models, folds in (found["estimator"], cv), (functions, cv.split(X, Y, CLUSTERS)):
        result = cv_importance(models, X, Y, folds, clusters=CLUSTERS, **RUN)
        assert_allclose(result.interval, expected.interval)


@pytest.mark.parametrize("extra", [{}, {"n_samples": 30}, {"tolerance": 0.1}])
def test_each_fold_equals_a_plain_call_with_its_rows_options(extra):
    of_rows = {"sample_weight": WEIGHTS, "within": X[:, 3] > 0, "clusters": CLUSTERS}
    result = cv_importance(Ridge(), X, Y, 3, **RUN, **of_rows, **extra)
    for fold, (train, test) in enumerate(ms.GroupKFold(3).split(X, Y, CLUSTERS)):
        model = Ridge().fit(X[train], Y[train], WEIGHTS[train])
        own = {name: values[test] for name, values in of_rows.items()} | RUN | extra
        plain = permutation_importance(model, X[test], Y[test], confidence=0.95, **own)
        assert_allclose(result.folds[fold].scores, plain.scores)
        assert_allclose(result.folds[fold].interval, plain.interval)
        assert_array_equal(result.folds[fold].rows, test[plain.rows].ravel())
    assert np.isfinite(result.p_values).all()


def test_one_fold_is_a_plain_call_and_repeats_add_no_evidence():
    splits = list(ms.KFold(3).split(X))
    one = cv_importance(Ridge(), X, Y, splits[:1], **RUN)
    once, thrice = (cv_importance(Ridge(), X, Y, splits * times, **RUN) for times in (1, 3))
    for name in "interval", "ratio_interval", "p_values":
        assert_allclose(getattr(one, name), getattr(one.folds[0], name))
        assert_allclose(getattr(thrice, name), getattr(once, name))


def test_a_pooled_interval_leaves_zero_at_the_level_of_the_p_value():
    options = RUN | {"cv": ms.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)}
    alpha = 2 * cv_importance(Ridge(), X, Y, **options).p_values[1]
    for factor, sign in (1.001, 1), (0.999, -1):
        result = cv_importance(Ridge(), X, Y, confidence=1 - factor * alpha, **options)
        assert np.sign(result.interval[1, 0]) == sign


def test_rows_on_a_gpu(cupy):
    class OnHost(Ridge):
        def fit(self, X, y, sample_weight=None):
            return super().fit(to_host(X), y, sample_weight)

        def predict(self, X):
            return super().predict(to_host(X))

    rows, y, weights = map(cupy.asarray, (X, Y, WEIGHTS))
    result = cv_importance(OnHost(), rows, y, 2, sample_weight=weights, **RUN)
    expected = cv_importance(Ridge(), X, Y, 2, sample_weight=WEIGHTS, **RUN)
    assert_allclose(result.interval, expected.interval)


def test_the_pooled_error_adds_the_folds_variances():
    rows = np.random.default_rng(1).normal(size=(40_000, 3))
    result = cv_importance(Ridge(), rows[:, :2], rows.sum(axis=1), 4, **RUN)
    halves = np.array([np.diff(fold.interval)[:, 0] / 2 for fold in result.folds.values()])
    independent = np.sqrt((halves**2).sum(axis=0)) / 4
    reach = abs(result.interval - result.importances_mean[:, None])
    assert_allclose(reach, independent[:, None] * np.sqrt([1.4, 2]), rtol=0.03)


def test_small_folds_pool_their_clusters_and_tiny_ones_withhold():
    result = cv_importance(Ridge(), X, Y, 8, clusters=CLUSTERS, **RUN)
    assert np.isnan(result.folds[0].interval).all() and 0 in result.select()
    result = cv_importance(Ridge(), X, Y, ms.LeaveOneGroupOut(), clusters=np.arange(N) % 3, **RUN)
    assert result.select(0.9) == [] and "In fold 0" in result.interval_reasons[0]


def test_a_feature_that_only_some_folds_use():
    splits = list(ms.KFold(2).split(X))
    models = [
        Lasso(alpha).fit(X[train], Y[train])
        for alpha, (train, _) in zip((0.3, 9), splits, strict=True)
    ]
    result = cv_importance(models, X, Y, 2, **RUN)
    assert_allclose(result.importances, result.folds[0].importances / 2, atol=1e-12)
    assert result.interval[0, 0] > 0
    assert (result.importances[3] == 0).all() and (result.interval[3] == 0).all()
    assert result.p_values[3] == 1


def test_several_metrics_pickle_and_show_their_folds():
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(N)[::-1]).assign(target=Y)
    found = cv_importance(Ridge(), frame, "target", 3, **RUN | {"metric": ["mse", "r2"]})
    found = pickle.loads(pickle.dumps(found))
    assert_allclose(found["mse"].interval, cv_importance(Ridge(), X, Y, 3, **RUN).interval)
    assert found["r2"].select(0.01)[0] == "a" and "122 held-out rows in 3 folds" in repr(found)
    assert found["r2"].folds.to_frame().columns.name == "fold"


def test_sparse_rows_and_a_shared_time_limit():
    result = cv_importance(Ridge(), sparse.csr_matrix(X), Y, 3, time_limit=300, **RUN)
    assert result.options["time_limit"] == 300 and result.folds[0].options["time_limit"] == 100
    assert result.feature_rows.tolist() == [N] * 4 and result.select(0.01)[0] == 0


def test_a_fold_that_cannot_be_scored_is_named():
    y, rows = (Y > 0.5) & (np.arange(N) < 100), np.arange(N)
    result = cv_importance(
        LogisticRegression(), X, y, [(rows[:50], rows[100:]), (rows[:50], rows[50:100])]
    )
    assert list(result.folds) == [1] and result.n_rows == 50
    assert "Skipped fold 0: metric 'auc' needs rows of two classes" in repr(result)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: make_pipeline(StandardScaler(with_mean=False, with_std=False), model),
        lambda model: TransformedTargetRegressor(make_pipeline(model)),
        lambda model: ms.GridSearchCV(model, {"alpha": [1.0]}, cv=2),
    ],
)
def test_weights_reach_the_fit_inside_a_wrapper(wrap):
    found, plain = (
        cv_importance(model, X, Y, 2, sample_weight=WEIGHTS, **RUN)
        for model in (wrap(Ridge()), Ridge())
    )
    assert_allclose(found.scores, plain.scores)


def test_weights_follow_scikit_learns_routing():
    plain = cv_importance(Ridge(), X, Y, 2, sample_weight=WEIGHTS, **RUN)
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_pipeline(Ridge().set_fit_request(sample_weight=True))
        found = cv_importance(model, X, Y, 2, sample_weight=WEIGHTS, **RUN)
    assert_allclose(found.scores, plain.scores)


@pytest.mark.parametrize("by", ["y", "column 'a'", "column 'site'"])
def test_a_number_of_folds_is_refused_for_sorted_rows_and_the_advice_works(by):
    frame = pd.DataFrame({"site": CLUSTERS, "a": X[:, 2], "b": X[:, 0], "y": Y})
    frame = frame.sort_values(by.removeprefix("column ").strip("'"))
    model = make_pipeline(make_column_transformer(("passthrough", ["a", "b"])), Ridge())
    with pytest.raises(ValueError, match=f"{by} changes along them.*shuffle=True.*TimeSeriesSplit"):
        cv_importance(model, frame, "y", **RUN)
    result = cv_importance(model, frame, "y", ms.KFold(5, shuffle=True, random_state=0), **RUN)
    assert result.select() == ["b"]


class Deaf(Ridge):
    def fit(self, X, y, **ignored):
        raise AssertionError("A call that is refused must fit nothing.")


ROWS, FITTED = np.arange(N), [Ridge().fit(X, Y) for _ in range(5)]


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (Deaf(), {"sample_weight": WEIGHTS}, "sample_weight cannot be passed to the fit of Deaf"),
        (make_pipeline(KNeighborsRegressor()), {"sample_weight": WEIGHTS}, "sample_weight cannot"),
        (Deaf(), {"offset": WEIGHTS}, "offset cannot be passed"),
        (Deaf(), {"clusters": CLUSTERS[1:]}, "clusters has 121 rows"),
        (Deaf(), {"clusters": CLUSTERS, "cv": ms.KFold(3)}, "same clusters.*GroupKFold"),
        (Deaf(), {"cv": ms.GroupKFold(3)}, "Pass the groups as clusters"),
        (Deaf(), {"cv": ms.LeaveOneOut()}, "Fold 0 of cv tests 1 of the rows"),
        (Deaf(), {"cv": [(ROWS, ROWS[:9])]}, "also trains on"),
        (Deaf(), {"cv": [(ROWS[9:], [1, 2, 2])]}, "a row twice"),
        (Deaf(), {"cv": [(ROWS[9:], [1, 500])]}, "cv must give"),
        (Deaf(), {"cv": []}, "cv=.*at least one fold"),
        (Deaf(), {"cv": 1}, "cv=1"),
        (Deaf(), {"cv": "prefit"}, "cv='prefit'"),
        (Deaf(), {"cv": 500}, "cv cannot split"),
        (Deaf(), {"conditional": True, "confidence": 0.9}, "confidence does not go with"),
        (SVR(kernel="precomputed"), {}, "precomputed"),
        (np.sum, {}, "cannot be cloned"),
        (FITTED, {"cv": 3}, "5 models, but cv has 3 folds"),
        (FITTED, {"cv": ms.KFold(5, shuffle=True)}, "other folds each time"),
        (FITTED, {"clusters": CLUSTERS}, "does not say which folds"),
    ],
)
def test_bad_input_is_refused_before_any_fit(estimator, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cv_importance(estimator, X, Y, **options)


@pytest.mark.parametrize(
    "options", [{"metric": "f1"}, {"n_repeats": 1}, {"conditional": True}, {"confidence": None}]
)
def test_the_default_interval_gives_way_where_there_can_be_none(options):
    result = cv_importance(LogisticRegression(), X, Y > 0, 2, seed=0, **options)
    assert result.interval is None and result.importances_mean.argmax() == 0
    assert result.options["confidence"] is None


def test_an_interval_that_was_asked_for_is_given_or_refused():
    with pytest.raises(ValueError, match="confidence needs a loss for each row"):
        cv_importance(LogisticRegression(), X, Y > 0, metric="f1", confidence=0.9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": "neg_median_absolute_error"}, "needs a loss for each row"),
        ({"conditional": True}, "does not go with conditional"),
        ({"confidence": None}, "again with confidence=0.95"),
    ],
)
def test_select_says_why_there_is_no_interval(options, cause):
    result = pickle.loads(pickle.dumps(cv_importance(Ridge(), X, Y, 2, **RUN | options)))
    with pytest.raises(ValueError, match=cause):
        result.select()


def test_rows_that_a_fold_leaves_alone_with_their_label_are_counted():
    labels = np.r_[np.arange(N // 2) // 2, np.arange(N // 2) // 2]  # The last is once in each half.
    printed = repr(cv_importance(Ridge(), X, Y, 2, within=labels, **RUN))
    assert "31 labels; 2 rows had no other row to take a value from in the same fold" in printed


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"groups": CLUSTERS}, "Did you mean 'clusters'"),
        ({"base_margin": Y}, "Did you mean 'offset'"),
        ({"clusters": "customer"}, r"Pass clusters=X\['customer'\]"),
    ],
)
def test_other_libraries_habits_get_our_way(options, advice):
    with pytest.raises(TypeError, match=advice):
        cv_importance(Ridge(), X, Y, **options)


def test_one_model_that_a_loop_fitted_for_every_fold_is_refused():
    model = Ridge()
    models = [model.fit(X[train], Y[train]) for train, _ in ms.KFold(3).split(X)]
    with pytest.raises(ValueError, match="the same model for several folds"):
        cv_importance(models, X, Y, 3)
    with pytest.raises(TypeError, match=r"Pass an instance, as in Ridge\(\)"):
        cv_importance(Ridge, X, Y)


def test_clusters_may_have_several_levels_or_mixed_types():
    numbers = np.arange(N) // 3
    mixed = np.array([at if at % 2 else str(at) for at in numbers.tolist()], object)
    expected = cv_importance(Ridge(), X, Y, 2, clusters=numbers, **RUN)
    for clusters in pd.MultiIndex.from_arrays([numbers // 5, numbers % 5]), mixed:
        found = cv_importance(Ridge(), X, Y, 2, clusters=clusters, **RUN)
        assert_allclose(found.interval, expected.interval)
