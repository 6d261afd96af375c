"""Boosters' fits get their offsets and queries, each under the library's own name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import clone
from sklearn.model_selection import GroupKFold, KFold

from gpu_pfi import cv_importance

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
