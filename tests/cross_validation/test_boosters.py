"""Boosters' fits get their offsets and queries, each under the library's own name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline

from gpu_pfi import compare_outputs, cv_importance
from gpu_pfi.integrations.sklearn import PermutationImportance

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(240, 3))
OFFSET, QUERIES = RANDOM.normal(size=240), RANDOM.permutation(np.arange(240) // 8)
Y = X[:, 0] + OFFSET + RANDOM.normal(size=240)
SMALL = {
    "xgboost": ("XGB", {"max_depth": 2}),
    "lightgbm": ("LGBM", {"verbose": -1}),
    "catboost": ("CatBoost", {"depth": 2, "verbose": 0, "allow_writing_files": False}),
}


def small(library, kind):
    prefix, options = SMALL[library]
    return getattr(pytest.importorskip(library), prefix + kind)(n_estimators=5, **options)


@pytest.mark.parametrize(
    ("library", "name"),
    [("xgboost", "base_margin"), ("lightgbm", "init_score"), ("catboost", "baseline")],
)
def test_the_offset_reaches_the_fit(library, name):
    model, splits = small(library, "Regressor"), list(KFold(2).split(X))
    fitted = [clone(model).fit(X[rows], Y[rows], **{name: OFFSET[rows]}) for rows, _ in splits]
    found, expected = (cv_importance(m, X, Y, 2, offset=OFFSET, seed=0) for m in (model, fitted))
    assert_allclose(found.scores, expected.scores)
    assert found.baseline < Y.std() and 0 in found.select()


@pytest.mark.parametrize(
    ("library", "name"), [("xgboost", "qid"), ("lightgbm", "group"), ("catboost", "group_id")]
)
def test_a_ranker_gets_its_queries(library, name):
    model, y, fitted = small(library, "Ranker"), np.digitize(Y - OFFSET, [0, 1]), []
    for train, _ in GroupKFold(2).split(X, y, QUERIES):
        first_seen = list(dict.fromkeys(QUERIES))
        rows = np.array(sorted(train, key=lambda row: first_seen.index(QUERIES[row])))
        queries = [8] * 15 if name == "group" else [first_seen.index(q) for q in QUERIES[rows]]
        fitted.append(clone(model).fit(X[rows], y[rows], **{name: queries}))
    found, expected = (
        cv_importance(each, X, y, GroupKFold(2), clusters=QUERIES, seed=0)
        for each in (model, fitted)
    )
    assert_allclose(found.scores, expected.scores)
    assert found.metric.startswith("ndcg") and found.importances_mean.argmax() == 0
    with pytest.raises(ValueError, match="Pass each row's query as clusters"):
        cv_importance(model, X, y)


def test_an_xgboost_ranker_gets_a_weight_for_each_query():
    model, y, queries = small("xgboost", "Ranker"), np.digitize(Y, [0, 1]), np.arange(240) // 8
    weights, fitted = np.exp(2 * X[:, 2]), []
    for rows, _ in KFold(2).split(X):
        means = weights[rows].reshape(-1, 8).mean(axis=1)
        fitted.append(clone(model).fit(X[rows], y[rows], qid=queries[rows], sample_weight=means))
    found, expected = (
        cv_importance(each, X, y, KFold(2), clusters=queries, sample_weight=weights, seed=0)
        for each in (make_pipeline(model), fitted)
    )
    assert_allclose(found.scores, expected.scores)


def test_a_search_cannot_hand_a_ranker_its_queries():
    search = GridSearchCV(small("xgboost", "Ranker"), {"max_depth": [1, 2]})
    with pytest.raises(ValueError, match="holds a ranker, and GridSearchCV cannot"):
        cv_importance(search, X, Y > 0, clusters=QUERIES)


def test_bounds_of_survival_times_are_one_target():
    model = small("catboost", "Regressor").set_params(loss_function="SurvivalAft")
    bounds = np.column_stack([np.exp(Y), np.where(X[:, 2] < 1, np.exp(Y), -1)])
    selector = PermutationImportance(model, 2).fit(X, bounds)
    assert selector.result_.metric == "c_index" and selector.get_support()[0]
    with pytest.raises(ValueError, match="predicts one value, so use permutation_importance"):
        compare_outputs(selector.estimator_, X, bounds)


def test_the_selector_gives_no_score_that_lacks_its_offset():
    selector = PermutationImportance(small("lightgbm", "Regressor"), 2).fit(X, Y, offset=OFFSET)
    with pytest.raises(ValueError, match="score would leave out the offset"):
        selector.score(X, Y)


def test_lightgbms_own_folds_are_passed_as_a_list():
    with pytest.raises(TypeError, match=r"Pass its list of models, estimator\.boosters"):
        cv_importance(pytest.importorskip("lightgbm").CVBooster(), X, Y)
