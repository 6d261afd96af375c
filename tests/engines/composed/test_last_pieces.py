"""Last pieces that jump or tie, where the rounding of a part's engine could show."""

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from gpu_pfi.engines.composed import final_trees
from gpu_pfi.engines.composed.calibration import _Isotonic
from gpu_pfi.engines.composed.ties import OwnPredictions
from tests.support.memory import peak_bytes
from tests.support.paths import calls_of
from tests.support.wrapper_cases import OPTIONS, assert_equals_loop, booster, forest, rows


def tree_on(*parts, **options):
    named = [(str(number), part) for number, part in enumerate(parts)]
    return ensemble.StackingRegressor(named, DecisionTreeRegressor(max_depth=4), cv=2, **options)


def test_trees_on_a_stack_are_called_once_for_a_cell():
    train, targets, X, y = rows(0)
    model = tree_on(forest(0), Ridge()).fit(train, targets)
    with calls_of(model.final_estimator_.__class__, "predict") as calls:
        gpu_pfi.permutation_importance(model, X, y, n_repeats=50, n_jobs=1)
    assert sum(len(X) for tree, X in calls if tree is model.final_estimator_) < len(X) * 200 / 50


@pytest.mark.parametrize("n_parts", [2, 12])
def test_cells_that_share_a_slot_or_are_too_many_to_number(n_parts, monkeypatch):
    monkeypatch.setattr(final_trees, "SLOTS_PER_ROW", 1)
    train, targets, X, y = rows(0)
    parts = [(str(n), forest(0, 2, random_state=n)) for n in range(n_parts)]
    model = ensemble.StackingRegressor(parts, forest(0, 5), cv=2).fit(train, targets)
    assert_equals_loop(model, X, y, ["mse"], "forest", memory_limit=1 << 21)


def test_trees_on_a_stack_of_several_classes(device):
    train, targets, X, y = rows(3)
    parts = [("votes", forest(3, 10)), ("line", LogisticRegression())]
    final = ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=3)
    model = ensemble.StackingClassifier(parts, final, cv=2).fit(train, targets)
    assert_equals_loop(model, X, y, ["brier", "accuracy"], "forest+linear", device)


def test_predictions_on_the_final_trees_thresholds_are_the_parts_own(device):
    xgboost, (train, targets, *_) = pytest.importorskip("xgboost"), rows(0)
    # XGBoost's thresholds are values that it was fitted on, and a small model has few values.
    part = xgboost.XGBRegressor(n_estimators=9, max_depth=2, n_jobs=1).fit(train, targets)
    parts = [("few", part), ("line", Ridge().fit(train, targets))]
    final = xgboost.XGBRegressor(n_estimators=5, n_jobs=1)
    model = ensemble.StackingRegressor(parts, final, cv="prefit").fit(train, targets)
    with calls_of(OwnPredictions, "__call__") as asked:
        assert_equals_loop(model, train, targets, ["mse"], "forest+linear", device, 1e-6)
    assert asked


def test_labels_on_the_final_trees_thresholds():
    train, targets, X, y = rows(2)
    final = pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1)
    model = ensemble.StackingClassifier([("votes", forest(2, 4))], final, cv=2)
    with calls_of(OwnPredictions, "__call__") as asked:
        assert_equals_loop(model.fit(train, targets), X, y, ["accuracy"], "forest")
    assert asked


def test_trees_on_a_stack_keep_to_the_memory_limit():
    train, targets, X, y = rows(0)
    model, limit = tree_on(forest(0), Ridge()).fit(train, targets), 3_000_000
    X, y = np.tile(X, (30, 1)), np.tile(y, 30)
    result, peak = peak_bytes(
        lambda: gpu_pfi.permutation_importance(model, X, y, memory_limit=limit, device="cpu")
    )
    assert result.engine == "forest+linear" and peak < limit


@pytest.mark.parametrize("inverse", [np.floor, lambda y: y // 1 + np.arange(len(y))[:, None] % 2])
def test_a_target_transform_that_jumps_where_rows_lie(inverse, device):
    train, targets, X, y = rows(0, 600)
    inner = forest(0, 4, bootstrap=False, max_features=1)
    model = TransformedTargetRegressor(inner, func=abs, inverse_func=inverse, check_inverse=False)
    # Tenths that add up to a whole number do so only within rounding.
    with calls_of(OwnPredictions, "__call__") as asked:
        assert_equals_loop(model.fit(train, targets.round(1)), X, y, ["mse"], "forest", device)
    assert asked


def test_a_threshold_that_impure_leaves_add_up_to():
    train, targets, X, y = rows(2, 400)
    inner = forest(2, 6, min_samples_leaf=3, max_leaf_nodes=200, bootstrap=False, max_features=1)
    model = FixedThresholdClassifier(inner, threshold=0.5).fit(train, targets)
    assert_equals_loop(model, X, y, ["accuracy"], "forest")


def test_trees_on_a_passthrough_that_jump_where_rows_lie_are_called_with_their_parts():
    xgboost, (train, targets, *_) = pytest.importorskip("xgboost"), rows(0)
    part = xgboost.XGBRegressor(n_estimators=9, max_depth=2, n_jobs=1).fit(train, targets)
    final = xgboost.XGBRegressor(n_estimators=5, n_jobs=1)
    model = ensemble.StackingRegressor([("few", part)], final, cv="prefit", passthrough=True)
    result = assert_equals_loop(model.fit(train, targets), train, targets, ["mse"], "stacked")
    assert result.engine_reason == "its last piece magnifies the rounding of its parts"


def test_an_isotonic_calibrator_is_known_code():
    train, targets, *_ = rows(2)
    model = CalibratedClassifierCV(forest(2), method="isotonic", cv=2).fit(train, targets)
    assert gpu_pfi.models.adapt(model).rowwise


@pytest.mark.parametrize("spread", [1.0, 30.0])
def test_the_isotonic_line_is_the_librarys(spread):
    random = np.random.default_rng(0)
    # With the larger spread, most knots share the grid's first cell.
    scores = np.exp(-spread * random.random(3000))
    fitted = IsotonicRegression(out_of_bounds="clip")
    fitted.fit(scores[:999], random.random(999) < scores[:999].argsort().argsort() / 999)
    line, scores = _Isotonic(fitted, "probability"), np.append(scores, [-1, 2])
    np.testing.assert_allclose(line(scores, False), fitted.predict(scores), atol=1e-9)
    assert np.isnan(line(np.array([np.nan]), False)).all()


@pytest.mark.parametrize("ensembled", [False, True])
def test_isotonic_levels_in_float32_rank_as_in_the_model(ensembled):
    train, targets, X, y = rows(2)
    inner = pytest.importorskip("xgboost").XGBClassifier(n_estimators=8, max_depth=2, n_jobs=1)
    model = CalibratedClassifierCV(inner, method="isotonic", cv=2, ensemble=ensembled)
    assert_equals_loop(model.fit(train, targets > 1), X, y > 1, ["auc"], None)


def test_levels_that_the_library_does_not_keep_flat(monkeypatch):
    train, targets, X, y = rows(2)
    model = CalibratedClassifierCV(booster(2), method="isotonic", cv=2, ensemble=False)
    model.fit(train, targets)
    own = IsotonicRegression.predict
    monkeypatch.setattr(
        IsotonicRegression, "predict", lambda self, T: own(self, T) * (1 + 1e-15 * np.sin(99 * T))
    )
    result = gpu_pfi.permutation_importance(model, X, y, metric="auc", **OPTIONS)
    assert result.engine == "stacked" and "isotonic level" in result.engine_reason
    assert_equals_loop(model, X, y, ["brier", "accuracy"], "forest")
