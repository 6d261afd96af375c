"""A model that finds its columns by name is read in whatever order X has them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import inspection
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler

import gpu_pfi
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.stacked.engine import StackedEngine
from gpu_pfi.errors import Unsupported
from gpu_pfi.integrations.sklearn import permutation_importance as drop_in
from gpu_pfi.models.readers import read
from tests.support import reference

NAMES = ["age", "fraud", "news", "staff", "flat"]


def flags(seed):
    """One smooth column, three flags that 1% of the rows have, and a constant."""
    rng = np.random.default_rng(seed)
    values = np.column_stack([rng.normal(size=1000), rng.random((1000, 3)) < 0.01, np.ones(1000)])
    return pd.DataFrame(values, columns=NAMES), values @ [1, 10, 0, -5, 0]


def mixed_up(X, seed, extra=()):
    rng = np.random.default_rng(seed)
    X = X.copy()
    for name in extra:
        X[name] = 1.0 * (rng.random(len(X)) < 0.01)
    return X.iloc[:, rng.permutation(X.shape[1])]


def catboost(X, y=None, **options):
    library = pytest.importorskip("catboost")
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return library.CatBoostRegressor(30, 0.3, 3, **quiet, **options).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return catboost(*flags(0))


def assert_equals_loop(model, X, y, device="cpu", engine="forest", convert=lambda X: X):
    result = gpu_pfi.permutation_importance(
        model, convert(X), y, metric="mse", n_repeats=3, seed=0, device=device
    )
    expected = reference.loop(lambda X: reference.score("mse", y, model.predict(convert(X))), X)
    assert result.engine == engine, result.engine_reason
    reference.assert_matches(result, expected, 1e-5)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("seed", range(1, 7))
def test_catboost_takes_any_order_and_extra_columns(model, seed, library, device):
    X, y = flags(seed)
    X = mixed_up(X.drop(columns=["flat"][: seed % 2]), seed, ["x", "z"][: seed % 3])
    convert = pytest.importorskip("polars").from_pandas if library == "polars" else pd.DataFrame
    assert_equals_loop(model, X, y, device, convert=convert)


@pytest.mark.parametrize("output", ["pandas", "polars", "default"])
@pytest.mark.parametrize("seed", range(1, 4))
def test_catboost_behind_steps_that_were_fitted_apart(model, seed, output):
    pytest.importorskip("polars")
    X, y = flags(seed)
    X = mixed_up(X, seed, ["x"])
    # An array has no names, so the model reads it by position.
    chosen = NAMES if output == "default" else list(mixed_up(X, seed + 9))
    columns = make_column_transformer(("passthrough", chosen), verbose_feature_names_out=False)
    front = make_pipeline(columns, MaxAbsScaler()).set_output(transform=output).fit(X)
    assert_equals_loop(make_pipeline(front, FrozenEstimator(model)), X, y)


def test_catboost_behind_a_step_that_keeps_the_frame(model):
    X, y = flags(1)
    X = mixed_up(X, 1, ["x"])
    assert_equals_loop(make_pipeline(FunctionTransformer(np.abs).fit(X), model), X, y)


def test_a_step_that_names_its_columns_but_gives_an_array_is_not_believed(model):
    X, y = flags(1)
    X = X[["age", "staff", "news", "fraud", "flat"]]
    assert_equals_loop(make_pipeline(MaxAbsScaler().fit(X), model), X, y)


@pytest.mark.parametrize("seed", range(1, 4))
def test_the_drop_in_takes_any_order(model, seed, monkeypatch):
    X, y = flags(seed)
    X, built = mixed_up(X, seed, ["x"]), []
    for kind in ForestEngine, StackedEngine:

        def noted(engine, *arguments, build=kind.__init__, **keywords):
            built.append(engine)
            build(engine, *arguments, **keywords)

        monkeypatch.setattr(kind, "__init__", noted)
    found = drop_in(model, X, y, n_repeats=2, random_state=0)
    expected = inspection.permutation_importance(model, X, y, n_repeats=2, random_state=0)
    assert [engine.name for engine in built] == ["forest"]
    np.testing.assert_allclose(found.importances, expected.importances, atol=1e-6)


@pytest.mark.parametrize(
    "labels",
    [
        range(5),
        [3, 0, 4, 1, 2],
        [0, 1, "news", "staff", 4],
        list(zip("aabbc", "uvuvu", strict=True)),
    ],
    ids=["counted", "numbers", "mixed", "levels"],
)
def test_numbers_and_tuples_are_names_to_catboost(labels):
    X, y = flags(0)
    X = X.set_axis(pd.Index(labels), axis=1)
    model = catboost(X, y)
    assert_equals_loop(model, mixed_up(X, 1), y)
    assert_equals_loop(model, X.to_numpy(), y)
    if X.columns.nlevels == 1:
        assert_equals_loop(model, mixed_up(X, 2, ["x"]), y)
        assert_equals_loop(model, X[sorted(X, key=str)], y)


def test_catboost_fitted_on_an_array_goes_by_position():
    X, y = flags(0)
    model = catboost(X.to_numpy(), y)
    for labels in NAMES[::-1], [0, 3, 2, 1, 4]:
        assert_equals_loop(model, X.set_axis(labels, axis=1), y)
    wider = mixed_up(X.set_axis(range(5), axis=1), 0, ["x"])
    with pytest.raises(ValueError, match="6 columns, but the model was fitted on 5"):
        gpu_pfi.permutation_importance(model, wider, y)


def test_catboost_with_some_names_goes_by_position():
    library = pytest.importorskip("catboost")
    X, y = flags(0)
    model = catboost(library.Pool(X.to_numpy(), y, feature_names=["age", "", "news", "staff", "f"]))
    assert_equals_loop(model, X, y)
    with pytest.raises(library.CatBoostError, match="position"):
        gpu_pfi.permutation_importance(model, X[NAMES[::-1]], y)


@pytest.mark.parametrize("named", [True, False])
def test_catboost_after_dropping_its_unused_features(named):
    X, y = flags(0)
    X = X[NAMES[::-1]] if named else X.to_numpy()[:, ::-1].copy()
    model = catboost(X, y)
    model.drop_unused_features()
    for each in model, pickle.loads(pickle.dumps(model)):
        assert_equals_loop(each, np.array(X), y)
        if named:
            assert_equals_loop(each, mixed_up(X, 0), y)


def test_catboost_names_the_column_that_it_lacks(model):
    X, y = flags(1)
    with pytest.raises(ValueError, match=r"lacks \['fraud'\]"):
        gpu_pfi.permutation_importance(model, X.drop(columns="fraud"), y)


def test_a_form_refuses_rows_in_another_order_than_it_was_read_for(model):
    X, _ = flags(1)
    encode = read(model, model, NAMES).encode
    np.testing.assert_array_equal(encode(X, np.array([1]))[:, 0], X["fraud"])
    with pytest.raises(Unsupported, match="where they were expected"):
        encode(X[NAMES[::-1]], np.array([1]))


@pytest.mark.parametrize("fitted_with_qid", [True, False])
@pytest.mark.parametrize("position", range(6))
def test_a_rankers_qid_column_may_lie_anywhere(position, fitted_with_qid, device):
    xgboost = pytest.importorskip("xgboost")
    X, y = flags(position)
    y, queries = np.digitize(y, [-2, 0, 2]), np.arange(1000) // 50
    model = xgboost.XGBRanker(n_estimators=10, max_depth=3, min_child_weight=0, n_jobs=1)
    if fitted_with_qid:
        model.fit(X.assign(qid=queries), y)
    else:
        model.fit(X, y, qid=queries)
    assert_equals_loop(model, X, y, device)
    X.insert(position, "qid", queries)
    assert_equals_loop(model, X, y, device)


@pytest.mark.parametrize("seed", range(1, 4))
def test_histogram_boosting_with_categories_goes_by_name_too(seed):
    model = HistGradientBoostingRegressor(
        max_iter=10, min_samples_leaf=2, categorical_features=["news"]
    ).fit(*flags(0))
    X, y = flags(seed)
    X = X[["age", "staff", "news", "fraud", "flat"]]
    front = MaxAbsScaler().set_output(transform="pandas").fit(X)
    assert_equals_loop(make_pipeline(front, model), X, y, engine="stacked")


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_numbers_in_another_order_are_refused_for_a_model_that_goes_by_position(library):
    X, y = flags(0)
    X = X.set_axis([3, 0, 4, 1, 2], axis=1)
    module = pytest.importorskip(library)
    model = module.LGBMRegressor(verbose=-1) if library == "lightgbm" else module.XGBRegressor()
    model.set_params(n_estimators=5, n_jobs=1).fit(X, y)
    with pytest.raises(ValueError, match="Put them in the order"):
        gpu_pfi.permutation_importance(model, X.sort_index(axis=1), y)
    assert_equals_loop(model, X, y)
