import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn import preprocessing as prep
from sklearn import random_projection
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.dummy import DummyRegressor
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline

import gpu_pfi
from gpu_pfi.backend.memory import Budget
from gpu_pfi.data import as_table
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.pipelines import ownership, split_pipeline
from gpu_pfi.models.pipelines.known import Layout
from tests.support.pipeline_cases import CASES, dense, fitted, mixed, tree, usual_columns

UNSPLIT = {"mixing_first", "mixing_in_a_branch", "transformed_target"}
PARTLY_SPLIT = {"mixing_after_scaling", "function_after_encoding"}


def names_of(X):
    return list(X.columns) if hasattr(X, "columns") else range(X.shape[1] if X.ndim > 1 else 1)


def assert_not_split(model, names, reason):
    split = split_pipeline(model, names)
    assert split.transform is None
    assert re.search(reason, split.reason)


def sources_of(split, X, limit=1 << 30):
    return ownership.find_owners(split.transform, split.layout, as_table(X), Budget(limit)).sources


def as_array(X):
    return X.toarray() if sparse.issparse(X) else np.array(X)


def shuffled(X, position):
    order = np.random.default_rng(position).permutation(X.shape[0])
    if isinstance(X, pd.Series):
        return X.iloc[order], order
    if isinstance(X, pd.DataFrame):
        return X.assign(**{X.columns[position]: X.iloc[:, position].array[order]}), order
    values = as_array(X)
    values[:, position] = values[order, position]
    return (type(X)(values) if sparse.issparse(X) else values), order


def assert_sources_hold(model, X):
    """Shuffling a raw column is shuffling the columns made from it, and no others."""
    split = split_pipeline(model, names_of(X))
    transform = split.transform or (lambda rows: rows)
    before = as_array(transform(X)).astype(float)
    sources = sources_of(split, X)
    assert sources.shape == (before.shape[1],)
    for position in range(len(names_of(X))):
        rows, order = shuffled(X, position)
        expected = np.where(sources == position, before[order], before)
        np.testing.assert_allclose(as_array(transform(rows)).astype(float), expected, atol=1e-12)
        np.testing.assert_array_equal(split.final.predict(transform(rows)), model.predict(rows))
    return split


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNSPLIT))
def test_each_transformed_column_follows_its_source_alone(name):
    model, X, _, _ = CASES[name](0)
    split = assert_sources_hold(model, X)
    assert isinstance(split.final, Pipeline) == (name in PARTLY_SPLIT)
    assert (split.transform is None) == (name == "search_alone")


@pytest.mark.parametrize("name", sorted(UNSPLIT))
def test_a_model_that_mixes_from_the_start_is_not_split(name):
    model, X, _, _ = CASES[name](0)
    if name == "transformed_target":
        assert split_pipeline(model, names_of(X)) is None
    else:
        assert_not_split(model, names_of(X), r"step .* (mixes columns|is not known)")


@pytest.mark.parametrize("name", ["steps_that_write_in_place", "sparse_input", "bins_and_splines"])
def test_threads_transform_blocks_without_changing_rows_or_model(name):
    model, X, _, _ = CASES[name](1)
    split = split_pipeline(model, names_of(X))
    rows_before, whole = as_array(X), as_array(split.transform(X))
    model_before = pickle.dumps(model)
    with ThreadPoolExecutor(4) as pool:
        blocks = list(pool.map(split.transform, [X[at : at + 5] for at in range(0, 80, 5)]))
    np.testing.assert_allclose(np.vstack([as_array(block) for block in blocks]), whole, atol=1e-12)
    np.testing.assert_array_equal(as_array(X), rows_before)
    assert pickle.dumps(model) == model_before


def test_columns_chosen_by_name_are_found_in_any_order():
    model, X, _, _ = CASES["one_hot_forest"](0)
    assert_sources_hold(model, X[X.columns[::-1]].drop(columns="note").assign(extra=1.0))


def test_steps_fitted_apart_on_another_order_are_not_traced_by_position():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    scaler = prep.StandardScaler().set_output(transform="pandas").fit(X)
    rest = make_pipeline(make_column_transformer(("passthrough", ["a"])), Ridge())
    assert_sources_hold(make_pipeline(scaler, rest.fit(X[["b", "a"]], X.a)), X)


def test_polars_frames_are_split():
    pl = pytest.importorskip("polars")
    X, y = dense(np.random.default_rng(0))
    frame = pl.DataFrame(X, schema=list("abcde"))
    columns = make_column_transformer((prep.StandardScaler(copy=False), ["d", "a"]))
    model = make_pipeline(columns, Ridge()).fit(frame, y)
    split = split_pipeline(model, frame.columns)
    assert sources_of(split, frame).tolist() == [3, 0]
    np.testing.assert_array_equal(split.final.predict(split.transform(frame)), model.predict(frame))


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize("keep", [False, True])
def test_an_empty_column_is_followed_through_an_imputer(keep):
    X, y = dense(np.random.default_rng(0))
    training = X.copy()
    training[:, 1] = training[::3, 3] = X[::2, 1] = X[::4, 3] = np.nan
    imputer = SimpleImputer(keep_empty_features=keep, add_indicator=True)
    assert_sources_hold(make_pipeline(imputer, Ridge()).fit(training, y), X)


@pytest.mark.parametrize(
    "mixer",
    [
        PCA(2),
        prep.Normalizer(),
        prep.PolynomialFeatures(),
        RBFSampler(n_components=4, random_state=0),
        random_projection.GaussianRandomProjection(2, random_state=0),
        random_projection.SparseRandomProjection(2, random_state=0),
    ],
)
def test_a_mixing_step_is_traced_only_within_one_raw_column(mixer):
    def build(columns):
        branch = make_pipeline(prep.SplineTransformer(), mixer)
        model = make_pipeline(
            make_column_transformer((branch, columns), ("passthrough", [0])), Ridge()
        )
        return fitted(model, 0, dense)[:2]

    assert_sources_hold(*build([2]))
    assert_not_split(build([2, 3])[0], range(5), "mixes columns")


class Reversed(prep.StandardScaler):
    def transform(self, X):
        return super().transform(X)[:, ::-1]


@pytest.mark.parametrize(
    "step",
    [
        Reversed(),
        prep.FunctionTransformer(np.fliplr),
        prep.FunctionTransformer(np.frompyfunc(abs, 1, 1)),
        prep.FunctionTransformer(np.exp, kw_args={"dtype": float}),
    ],
)
def test_an_unknown_step_ends_the_split(step):
    assert_not_split(fitted(make_pipeline(step, Ridge()), 0, dense)[0], range(5), "not known")
    model, X, _ = fitted(make_pipeline(prep.MinMaxScaler(), step, Ridge()), 0, dense)
    assert assert_sources_hold(model, X).final[0] is step


class OwnPipeline(Pipeline):
    pass


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (make_pipeline(PCA(2), tree()), "step 'pca' (PCA) mixes columns"),
        (make_pipeline(prep.MinMaxScaler(), PCA(2), tree()), "step 'pca' (PCA) mixes columns"),
        (
            GridSearchCV(Pipeline([("mine", Reversed()), ("last", Ridge())]), {}, cv=2),
            "step 'mine' (Reversed) is not known to work column by column",
        ),
        (
            Pipeline([("prep", make_column_transformer((PCA(1), [0, 1]))), ("last", Ridge())]),
            "step 'prep__pca' (PCA) mixes columns",
        ),
        (
            Pipeline([("flip", prep.FunctionTransformer(np.fliplr)), ("last", Ridge())]),
            "step 'flip' (FunctionTransformer) has a function that is not known to work value by",
        ),
        (make_pipeline(prep.MinMaxScaler(), DummyRegressor()), "DummyRegressor is not a class"),
        (OwnPipeline([("last", Ridge())]), "OwnPipeline may run its steps in its own way"),
    ],
)
def test_a_result_names_the_step_that_stopped_a_fast_engine(model, reason):
    model, X, y = fitted(model, 0, dense)
    result = gpu_pfi.permutation_importance(model, X[:6], y[:6], metric="mse", n_repeats="exact")
    assert result.engine == "stacked"
    assert reason in result.engine_reason


def test_what_is_no_plain_fitted_wrapper_is_not_split():
    class Custom(Pipeline):
        pass

    subclass = fitted(Custom([("scale", prep.StandardScaler()), ("last", Ridge())]), 0, dense)[0]
    patched = fitted(make_pipeline(prep.StandardScaler(), Ridge()), 0, dense)[0]
    assert split_pipeline(patched, range(5)) is not None
    patched.predict = np.sum
    unfitted = GridSearchCV(Ridge(), {})
    for model in [subclass, patched, unfitted, make_pipeline("passthrough"), Ridge(), len, None]:
        assert split_pipeline(model, range(5)) is None


def test_the_callers_output_setting_reaches_other_threads():
    with sklearn.config_context(transform_output="pandas"):
        model, X, _ = fitted(make_pipeline(usual_columns(), Ridge()), 0, mixed)
        split = split_pipeline(model, names_of(X))
    with ThreadPoolExecutor(1) as pool:
        transformed = pool.submit(split.transform, X).result()
    assert list(transformed.columns) == list(split.final.feature_names_in_)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize(("width", "limit"), [(4, 1 << 30), (4, 1), (16, 1 << 30)])
def test_values_that_one_late_row_holds_find_their_owners(container, width, limit, monkeypatch):
    """All flags are set in the same row, and all gaps are in another, so that only a move of each
    by its own distance tells them apart."""
    monkeypatch.setattr(ownership, "FIRST_ROWS", 8)
    monkeypatch.setattr(ownership, "LONGEST_MOVE", 8)
    X = np.zeros((200, width))
    X[150], X[199] = 1e-9, np.nan
    model = make_pipeline(SimpleImputer(add_indicator=True), prep.OneHotEncoder(), Ridge())
    split = split_pipeline(model.fit(container(X), np.arange(200)), range(width))
    expected = np.arange(width).repeat(3), np.arange(width).repeat(2)
    assert sources_of(split, container(X), limit).tolist() == np.concatenate(expected).tolist()
    assert set(sources_of(split, container(X[:100]), limit)) == {ownership.CONSTANT}


def test_an_output_of_two_columns_is_given_to_neither():
    table = as_table(np.outer([0.0, 1], [1, 1, 1]))
    with pytest.raises(Unsupported, match="does not follow one column"):
        ownership.find_owners(
            lambda X: X[:, 1:] * X[:, :2], Layout(None, False), table, Budget(1 << 30)
        )
