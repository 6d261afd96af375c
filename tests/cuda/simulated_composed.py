"""Tiny versions of the tests of wrappers, through the whole CUDA path, as in `simulated.py`."""

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.tree import DecisionTreeRegressor

from tests.engines.composed import test_wrappers as wrappers
from tests.support.wrapper_cases import Positional, assert_equals_loop, rows

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")

# The parts are linear, as that kernel is the quickest to simulate.
LINE, CLASSES = Ridge(), LogisticRegression()
CASES = {
    **{m: (CalibratedClassifierCV(CLASSES, method=m, cv=2), 3) for m in wrappers.METHODS},
    "against the rest": (OneVsRestClassifier(RidgeClassifier()), 3),
    "hard vote": (ensemble.VotingClassifier([("a", CLASSES), ("b", RidgeClassifier())]), 3),
    "bag": (ensemble.BaggingClassifier(RidgeClassifier(), 2, random_state=0), 2),
    "passthrough": (ensemble.StackingClassifier([("a", CLASSES)], cv=2, passthrough=True), 2),
    "boosted classes": (ensemble.AdaBoostClassifier(CLASSES, n_estimators=2), 2),
    "boosted": (ensemble.AdaBoostRegressor(LINE, n_estimators=2, random_state=0), 0),
    "log target": (wrappers.log_target(LINE), 0),
    "floored target": (
        TransformedTargetRegressor(LINE, func=abs, inverse_func=np.floor, check_inverse=False),
        0,
    ),
    "final tree": (
        ensemble.StackingRegressor([("a", LINE)], DecisionTreeRegressor(), cv=2, passthrough=True),
        0,
    ),
    "final tree by cell": (
        ensemble.StackingRegressor([("a", LINE)], DecisionTreeRegressor(), cv=2),
        0,
    ),
    "unknown part": (ensemble.VotingRegressor([("a", LINE), ("b", Positional())]), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_wrappers(name):
    model, task = CASES[name]
    train, targets, X, y = rows(task, 60)
    metrics = wrappers.metrics_for(model.fit(train, targets), task)[:2]
    engine = "linear+stacked" if name == "unknown part" else "linear"
    assert_equals_loop(model, X[:6], y[:6], metrics, engine, "cuda", features={0: [0]})


def test_a_tie_is_decided_by_the_model():
    train, targets, X, y = rows(2, 60)
    threshold = CLASSES.fit(train, targets).decision_function(X)[0] - 1e-13
    model = FixedThresholdClassifier(
        CLASSES, threshold=threshold, response_method="decision_function"
    )
    assert_equals_loop(model.fit(train, targets), X[:6], y[:6], ["accuracy"], "linear", "cuda")


def test_several_targets():
    train, _, X, _ = rows(0, 60)
    model = MultiOutputClassifier(CLASSES).fit(train, (train[:, :2] > 0) * [2, 5])
    assert_equals_loop(model, X[:6], (X[:6, :2] > 0) * [2, 5], ["accuracy"], "linear", "cuda")
