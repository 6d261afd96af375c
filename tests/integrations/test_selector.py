"""`PermutationImportance` as scikit-learn's estimators and selectors use it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone
from sklearn.feature_selection import RFECV, SelectFromModel
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from gpu_pfi import cv_importance
from gpu_pfi.integrations.sklearn import PermutationImportance

RANDOM = np.random.default_rng(1)
X = pd.DataFrame(RANDOM.normal(size=(200, 5)), columns=list("abcde"))
Y = X.b - X.d + RANDOM.normal(size=200)
OF_ROWS = {"sample_weight": RANDOM.uniform(0.5, 2, 200), "clusters": np.arange(200) % 50}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [Ridge(), LogisticRegression()], ids=["values", "classes"])
def test_scikit_learns_own_checks(estimator):
    checks = check_estimator(PermutationImportance(estimator, cv=2, n_repeats=2))
    assert sum(each["status"] == "passed" for each in checks) > 40


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_a_pipeline_keeps_the_selected_columns_by_name(output):
    frame = X if output == "pandas" else pytest.importorskip("polars").DataFrame(X.to_dict("list"))
    selector = PermutationImportance(Ridge(), fdr=0.01)
    model = make_pipeline(selector, Ridge()).set_output(transform=output).fit(frame, Y)
    assert model[-1].feature_names_in_.tolist() == ["b", "d"] == selector.result_.features[1::2]
    assert b"integrations.selector" not in pickle.dumps(selector)
    assert_array_equal(pickle.loads(pickle.dumps(selector)).transform(frame), X[["b", "d"]])


def test_it_holds_the_result_and_a_fit_of_all_rows():
    selector = PermutationImportance(Ridge(), 3, metric="mae").fit(X, Y, **OF_ROWS)
    expected = cv_importance(Ridge(), X, Y, 3, metric="mae", seed=0, **OF_ROWS)
    assert_array_equal(selector.result_.interval, expected.interval)
    assert expected.importances_mean.min() < 0
    assert_array_equal(selector.feature_importances_, expected.importances_mean.clip(min=0))
    assert_allclose(selector.predict(X), Ridge().fit(X, Y, OF_ROWS["sample_weight"]).predict(X))
    assert not hasattr(selector, "predict_proba")
    assert selector.get_support().any() and not selector.set_params(fdr=1e-30).get_support().any()


def test_scikit_learn_routes_the_rows_options_to_it():
    plain = PermutationImportance(Ridge(), 3, **OF_ROWS).fit(X, Y)
    with sklearn.config_context(enable_metadata_routing=True):
        selector = PermutationImportance(Ridge(), 3)
        selector.set_fit_request(sample_weight=True, clusters=True)
        make_pipeline(selector, Ridge().set_fit_request(sample_weight=False)).fit(X, Y, **OF_ROWS)
    assert_array_equal(selector.result_.interval, plain.result_.interval)


def test_other_selectors_rank_by_it():
    ranker = PermutationImportance(LogisticRegression(), 2, n_repeats=2)
    assert SelectFromModel(ranker).fit(X, Y > 0).get_feature_names_out().tolist() == ["b", "d"]
    search = RFECV(ranker, cv=2, step=3, min_features_to_select=2, scoring="neg_log_loss")
    assert search.fit(X, Y > 0).get_feature_names_out().tolist() == ["b", "d"]


def test_sorted_rows_get_random_folds():
    order = np.argsort(X.b)
    rows, y = X.iloc[order], Y.iloc[order]
    expected = cv_importance(Ridge(), rows, y, KFold(5, shuffle=True, random_state=0), seed=0)
    assert_array_equal(PermutationImportance(Ridge()).fit(rows, y).result_.scores, expected.scores)


def test_options_are_parameters():
    selector = clone(PermutationImportance(Ridge(), 2, n_repeats=2))
    search = GridSearchCV(selector, {"metric": ["mae"], "estimator__alpha": [3]}, cv=2).fit(X, Y)
    best = search.best_estimator_
    assert (best.result_.metric, best.result_.scores.shape[1], best.estimator_.alpha) == (
        "mae",
        2,
        3,
    )
    assert "metric" not in selector.get_params()


def test_groups_are_kept_or_dropped_whole():
    groups = {"first": ["a", "b"], "noise": ["c", "e"], "d": "d"}
    selector = PermutationImportance(Ridge(), fdr=0.01, features=groups).fit(X, Y)
    assert selector.get_feature_names_out().tolist() == ["a", "b", "d"]
    assert_array_equal(selector.feature_importances_[:2], selector.result_.importances_mean[[0, 0]])


@pytest.mark.parametrize(
    ("options", "params", "message"),
    [
        ({"fdr": 5}, {}, "fdr=5"),
        ({"features": ["a"]}, {}, "features leaves out"),
        ({"metric": ["mse", "mae"]}, {}, "one metric"),
        ({"random_state": 0}, {}, "Did you mean 'seed'"),
        ({}, {"groups": Y}, "fit takes no 'groups'"),
        (OF_ROWS, OF_ROWS, "sample_weight was given to the constructor and to fit"),
    ],
)
def test_bad_input_is_refused_by_name(options, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PermutationImportance(Ridge(), **options).fit(X, Y, **params)


def test_it_says_when_too_few_clusters_keep_every_feature_out():
    selector = PermutationImportance(Ridge()).fit(X, Y, clusters=np.arange(200) % 10)
    with pytest.warns(UserWarning, match="No feature has an interval.*clusters"):
        assert not selector.get_support().any()
