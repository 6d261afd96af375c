"""A model's flat form, walked plainly, predicts what the model does."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import Forest
from gpu_pfi.models.readers import read
from tests.support import tree_cases
from tests.support.flat_forms import assert_predicts_like, fitted, margins_of
from tests.support.tree_cases import CASES, UNSUPPORTED


@pytest.mark.parametrize("name", CASES)
def test_flat_form_predicts_like_the_model(name):
    model, X, _ = fitted(name)
    assert_predicts_like(model, X)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("linear")])
def test_forest_is_well_formed_and_right_on_its_own_thresholds(name):
    model, X, _ = fitted(name)
    forest = read(model)
    assert isinstance(forest, Forest)
    for array in (forest.roots, forest.first_output, forest.column, forest.left, forest.right):
        assert array.dtype == np.int32
    assert (forest.category_nodes.dtype, forest.category_codes.dtype) == (np.int32, np.int64)
    assert forest.threshold.dtype == forest.leaf_values.dtype == forest.base.dtype == np.float64
    assert forest.missing_left.dtype == bool
    assert forest.column.min() == -1
    assert (len(forest.category_nodes) > 0) == any(
        word in name for word in ("categor", "one-hot", "text")
    )
    if isinstance(X, np.ndarray) and X.dtype == np.float64:
        rng, X = np.random.default_rng(0), X.copy()
        for column in range(3):
            cuts = forest.threshold[(forest.column == column) & (abs(forest.threshold) < 1e30)]
            narrow = cuts.astype(np.float32)
            near = [np.nextafter(each, end) for each in (cuts, narrow) for end in (-9, 9)]
            X[:, column] = rng.choice(np.concatenate([[0], cuts, narrow, *near]), len(X))
        assert_predicts_like(model, X)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_other_models_are_unsupported(name):
    model, _, _ = UNSUPPORTED[name](0)
    with pytest.raises(Unsupported):
        read(model)


FAMILIES = [
    "xgboost-categories",
    "lightgbm-categories",
    "catboost-binary",
    "forest-regressor",
    "boosting-regressor",
    "histogram-categories",
    "linear-logistic",
    "linear-PoissonRegressor",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_unfitted_models_are_unsupported(name):
    with pytest.raises(Unsupported, match="not fitted"):
        read(type(fitted(name)[0])())


@pytest.mark.parametrize("name", FAMILIES)
def test_flat_form_shares_no_memory_with_the_model(name):
    model, X, _ = CASES[name](1)
    before = model.predict(X)
    for array in vars(read(model)).values():
        if isinstance(array, np.ndarray):
            array[...] = 0
    np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize("name", FAMILIES)
def test_pickled_models_are_read(name):
    model, X, _ = fitted(name)
    assert_predicts_like(pickle.loads(pickle.dumps(model)), X)


@pytest.mark.parametrize("name", ["forest-tied-votes", "forest-multiclass"])
def test_votes_of_pure_leaves_are_exact(name):
    model, X, _ = fitted(name)
    forest = read(model)
    assert set(np.unique(forest.leaf_values[forest.column < 0])) == {0, 1}
    assert (model.predict_proba(X) == 0.5).any()
    width = forest.leaf_values.shape[1]
    np.testing.assert_array_equal(margins_of(forest, X), model.predict_proba(X)[:, -width:])


def test_cases_have_the_quirks_they_are_named_for():
    pruned = fitted("xgboost-pruned")[0].get_booster().save_raw("json")
    assert pruned.count(b'"num_deleted":"0"') < pruned.count(b'"num_deleted"')
    stopped = fitted("boosting-early-stopping")[0]
    assert stopped.n_estimators_ < stopped.n_estimators
    assert fitted("lightgbm-booster-deep")[0].trees_to_dataframe()["node_depth"].max() > 64


def test_dart_scales_vector_leaves():
    pytest.importorskip("xgboost", minversion="3.4")
    options = tree_cases.DART | tree_cases.VECTOR_LEAVES
    model, X, _ = tree_cases.xgb_regressor("values", **options)(0)
    assert_predicts_like(model, X)


def test_trees_that_disagree_about_zero_are_unsupported():
    lightgbm = pytest.importorskip("lightgbm")
    X, y, _, _ = tree_cases.make_data(0)
    booster = None
    for zero_as_missing in (False, True):
        parameters = {"verbose": -1, "num_threads": 1, "zero_as_missing": zero_as_missing}
        booster = lightgbm.train(parameters, lightgbm.Dataset(X, y), 3, init_model=booster)
    with pytest.raises(Unsupported, match="zero as missing"):
        read(booster)


def test_coefficients_that_are_not_finite_are_unsupported():
    model, _, _ = CASES["linear-Ridge"](0)
    model.coef_[0] = np.nan
    with pytest.raises(Unsupported, match="not finite"):
        read(model)


def test_an_unknown_model_imports_nothing():
    script = """
import sys
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.readers import read
before = set(sys.modules)
try:
    read(lambda X: X)
except Unsupported:
    print(set(sys.modules) - before, before & {"xgboost", "lightgbm", "catboost", "sklearn"})
"""
    prelude = f"import sys; sys.path[:] = {sys.path!r}"
    printed = subprocess.check_output([sys.executable, "-c", prelude + script], text=True)
    assert printed.strip() == "set() set()"
