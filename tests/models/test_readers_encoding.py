"""Whatever holds X, `encode` gives what the model sees, and refuses what the model refuses."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gpu_pfi.errors import Unsupported
from gpu_pfi.models.readers import read
from tests.support import tree_cases
from tests.support.flat_forms import assert_predicts_like, fitted

ALL_COLUMNS, NO_COLUMNS = np.arange(6), np.arange(0)
NUMERIC = [
    "xgboost-regressor",
    "xgboost-missing-marker",
    "lightgbm-regressor",
    "lightgbm-zero-as-missing",
    "catboost-nan-max",
    "forest-regressor",
    "boosting-regressor",
    "histogram-regressor",
    "histogram-category-codes",
    "linear-Ridge",
]
CATEGORICAL = [
    "xgboost-categories",
    "lightgbm-categories",
    "histogram-categories",
    "forest-categories",
]


def polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


def arrow(frame):
    pyarrow = pytest.importorskip("pyarrow")
    halves = (frame.iloc[:50], frame.iloc[50:])
    return pyarrow.concat_tables(pyarrow.Table.from_pandas(h, preserve_index=False) for h in halves)


def mixed(X):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    whole = frame[["d", "e", "f"]].fillna(0).clip(0, 99).round()
    return frame.assign(**whole).astype({"b": "float32", "d": "int8", "e": "uint64", "f": "bool"})


def nullable(X):
    frame = mixed(X).astype({"a": "Float64", "b": "Float32", "d": "Int32", "f": "boolean"})
    return frame.mask(np.isnan(X))


CONTAINERS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[::-1, ::2],
    "int16": lambda X: np.nan_to_num(X).clip(-99, 99).astype(np.int16),
    "bool": lambda X: X > 0,
    "float16": lambda X: X.clip(-999, 999).astype(np.float16),
    "object": lambda X: X.astype(object),
    "csr": scipy.sparse.csr_matrix,
    "csr-array": scipy.sparse.csr_array,
    "csr-integers": lambda X: scipy.sparse.csr_matrix(X > 0, dtype=np.int64),
    "pandas": lambda X: pd.DataFrame(X, columns=list("abcdef")),
    "pandas-mixed": mixed,
    "pandas-nullable": nullable,
    "polars": lambda X: polars(mixed(X)),
    "polars-nulls": lambda X: polars(nullable(X)),
    "arrow": lambda X: arrow(mixed(X)),
    "arrow-nulls": lambda X: arrow(nullable(X)),
}


def model_refuses(model, X):
    try:
        model.predict(X)
    except Exception:
        return True
    return False


def assert_matches_or_both_refuse(model, X):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about feature names, conversions and overflow
        if not model_refuses(model, X):
            assert_predicts_like(model, X)
            return
    with pytest.raises(Unsupported):
        read(model).encode(X, NO_COLUMNS)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", NUMERIC)
def test_every_container_of_numbers_is_read_as_the_model_reads_it(name, container):
    skip_if_sklearn_lacks_arrow(name, container)
    model, X, _ = fitted(name)
    X = np.where(abs(X) < 1e-30, 0, X) if container.startswith("csr") else X
    assert_matches_or_both_refuse(model, CONTAINERS[container](X[:-8]))


def test_sparse_values_that_lightgbm_may_round_to_zero_are_unsupported():
    model, X, _ = fitted("lightgbm-regressor")
    with pytest.raises(Unsupported, match="round to zero"):
        read(model).encode(scipy.sparse.csr_matrix(X), NO_COLUMNS)


@pytest.mark.parametrize("container", ["fortran", "csr", "pandas-mixed", "polars"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e300])
@pytest.mark.parametrize("name", NUMERIC[2:])
def test_values_that_the_model_refuses_are_refused_in_any_column(name, value, container):
    model, X, _ = fitted(name)
    X = np.nan_to_num(X[:-8]).round(3)
    X[3, 0] = value
    assert_matches_or_both_refuse(model, CONTAINERS[container](X))


@pytest.mark.parametrize("value", [np.inf, -1e300])
def test_xgboost_is_left_to_judge_infinity(value):
    model, X, _ = fitted("xgboost-regressor")
    with pytest.raises(Unsupported, match="infinity"):
        read(model).encode(np.where(X > 2, value, X), NO_COLUMNS)


def polars_enums(frame):
    pl = pytest.importorskip("polars")
    return polars(frame).cast({name: pl.Enum(list(frame[name].cat.categories)) for name in "de"})


def as_text(frame):
    return frame.astype({"d": "string", "e": "string"})


CATEGORY_CONTAINERS = {
    "polars-enum": polars_enums,
    "polars-categorical": polars,
    "polars-text": lambda frame: polars(as_text(frame)),
    "arrow-dictionary": lambda frame: arrow(frame.dropna(subset=["d", "e"])),
    "arrow-text": lambda frame: arrow(as_text(frame)),
    "objects": lambda frame: frame.to_numpy(),
}


def with_text_categories(frame):
    return frame.assign(e=frame["e"].cat.rename_categories(str))


def skip_if_sklearn_lacks_arrow(name, container):
    if name.startswith("histogram-categor") and container.startswith("arrow"):
        pytest.importorskip("sklearn", minversion="1.7")


def refitted(model, X):
    from sklearn.base import clone

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about feature names
        model = clone(model)
        if type(model).__name__.startswith("Hist"):
            model.set_params(categorical_features=[3, 4])
        return model.fit(X, np.random.default_rng(0).integers(2, size=len(X)))


@pytest.mark.parametrize("fitted_on_pandas", [False, True])
@pytest.mark.parametrize(
    ("name", "container"),
    [
        ("xgboost-categories", "polars-enum"),
        *((name, container) for name in CATEGORICAL[2:] for container in CATEGORY_CONTAINERS),
    ],
)
def test_categories_of_other_containers_are_recoded(name, container, fitted_on_pandas):
    skip_if_sklearn_lacks_arrow(name, container)
    model, X, _ = fitted(name)
    X, convert = with_text_categories(X), CATEGORY_CONTAINERS[container]
    model = refitted(model, X if fitted_on_pandas else convert(X))
    reordered = X.assign(d=X["d"].cat.reorder_categories(sorted(X["d"].cat.categories)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about feature names
        assert_predicts_like(model, convert(reordered.iloc[::-1]))


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("xgboost-categories", polars),
        ("xgboost-categories", arrow),
        ("lightgbm-categories", polars_enums),
        ("lightgbm-categories", arrow),
        ("histogram-categories", arrow),
    ],
)
def test_categories_that_a_library_refuses_or_misreads_are_unsupported(name, convert):
    model, X, _ = fitted(name)
    X = with_text_categories(X)
    with pytest.raises(Unsupported):
        read(refitted(model, X)).encode(convert(X), NO_COLUMNS)


def test_none_in_a_column_of_objects_is_not_taken_for_nan():
    model, X, _ = fitted("histogram-categories")
    X = X.assign(d=X["d"].astype(object).where(X["d"].notna(), None))
    with pytest.raises(Unsupported, match="None"):
        read(refitted(model, X)).encode(X, NO_COLUMNS)


CHANGES = {
    "unseen": lambda X: X.assign(d=X["d"].cat.rename_categories({"oak": "teak"})),
    "unseen-unused": lambda X: X.assign(d=X["d"].cat.add_categories("teak")),
    "fewer": lambda X: X.assign(d=X["d"].cat.remove_categories(["oak", "elm"])),
    "ordered": lambda X: X.assign(d=X["d"].cat.as_ordered()),
    "objects": lambda X: X.astype({"d": object}),
    "strings": lambda X: X.astype({"d": "string"}),
    "one-as-numbers": lambda X: X.astype({"e": float}),
    "nullable-numbers": lambda X: X.astype({"e": float}).astype({"e": "Int64"}),
    "more-categorical": lambda X: X.assign(f=pd.Categorical(["x"] * len(X))),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", CATEGORICAL)
def test_changed_categories_are_read_as_the_model_reads_them(name, change):
    model, X, _ = fitted(name)
    if name.startswith("xgboost") and change.startswith("unseen"):
        # XGBoost 3.2 takes some unseen categories for others, where later versions refuse.
        with pytest.raises(Unsupported, match="not fitted on"):
            read(model).encode(CHANGES[change](X), NO_COLUMNS)
    else:
        assert_matches_or_both_refuse(model, CHANGES[change](X))


def test_lightgbm_refuses_a_frame_without_its_categories():
    model, X, _ = fitted("lightgbm-categories")
    assert_matches_or_both_refuse(model, X.assign(d=1.0, e=3.0))


def test_many_categories_span_several_words_of_a_bitset():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=900), "c": pd.Categorical(rng.integers(90, size=900))})
    y = rng.normal(size=90)[X["c"]] + X["x"]
    for name in ("xgboost-categories", "lightgbm-regressor", "histogram-regressor"):
        model = tree_cases.CASES[name](0)[0].fit(X, y)
        assert read(model).category_codes.max() > 64
        assert_predicts_like(model, X)


def test_categories_beyond_ascii_are_never_misread():
    xgboost = pytest.importorskip("xgboost")
    model, X, y = tree_cases.CASES["xgboost-categories"](0)
    X["d"] = X["d"].cat.rename_categories({"oak": "chêne", "elm": "楡"})
    model.fit(X, y)
    try:
        assert_predicts_like(model, X)
    except Unsupported:
        # These versions store such names cut short.
        assert tuple(map(int, xgboost.__version__.split(".")[:2])) < (3, 4)


LABELS = {
    "empty text": ["", "a", "ab"],
    "beyond ascii": ["é", "日本", "a🙂"],
    "signed": [7, -3, 2**40],
    "uint8": np.array([7, 200, 5], np.uint8),
    "uint16": np.array([7, 40000, 5], np.uint16),
    "uint32": np.array([7, 2**31 + 5, 5], np.uint32),
}


@pytest.mark.parametrize("kind", LABELS)
def test_xgboost_categories_of_every_type_are_recoded(kind):
    xgboost = pytest.importorskip("xgboost", minversion="3.2" if kind == "empty text" else "3.4")
    rng = np.random.default_rng(0)
    codes = rng.integers(-1, 3, size=(2, 200))
    first, last = (pd.Categorical.from_codes(each, pd.Index(LABELS[kind])) for each in codes)
    X = pd.DataFrame({"first": first, "size": rng.normal(size=200), "last": last})
    model = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1)
    model.fit(X, X["size"] + codes[0] ** 2 - codes[1])
    assert len(read(model).category_nodes)
    assert_predicts_like(model, X)
    assert_predicts_like(model, X.assign(last=last.reorder_categories(last.categories[::-1])))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda X: X[:, :, None],
        lambda X: X.astype(str),
        lambda X: X.astype(complex),
        lambda X: np.full(X.shape, "text", object),
        lambda X: np.ma.masked_less(X, 0),
        lambda X: X.tolist(),
        lambda X: mixed(X).assign(a="text"),
        lambda X: mixed(X).astype({"a": object}),
        lambda X: mixed(X).assign(a=pd.Timestamp(0)),
        lambda X: scipy.sparse.csr_matrix(([1.0, 2.0], [1, 1], [0, 2]), shape=(1, 6)),
    ],
)
@pytest.mark.parametrize("name", NUMERIC)
def test_input_that_is_not_a_table_of_numbers_is_unsupported(name, spoil):
    model, X, _ = fitted(name)
    with pytest.raises(Unsupported):
        read(model).encode(spoil(np.nan_to_num(X[:-8])), NO_COLUMNS)


@pytest.mark.parametrize(
    "name",
    [
        *NUMERIC,
        *CATEGORICAL,
        *("xgboost-category-codes", "xgboost-missing-zero", "xgboost-sparse", "linear-sparse"),
        "lightgbm-category-codes",
    ],
)
def test_some_columns_are_those_of_the_whole_and_x_is_unchanged(name):
    model, X, _ = fitted(name)
    encode, before = read(model).encode, pd.DataFrame(dense(X), copy=True)
    whole = encode(X, ALL_COLUMNS)
    subsets = [NO_COLUMNS, np.array([3]), np.array([0, 2, 4]), ALL_COLUMNS]
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda columns: encode(X, columns), subsets))
    for columns, part in zip(subsets, parts, strict=True):
        np.testing.assert_array_equal(part, whole[:, columns], strict=True)
    pd.testing.assert_frame_equal(pd.DataFrame(dense(X)), before)


def dense(X):
    return X.toarray() if scipy.sparse.issparse(X) else X


@pytest.mark.parametrize("name", ["xgboost-float32", "lightgbm-float32", "linear-float32"])
def test_float32_rows_are_not_copied(name):
    model, X, _ = fitted(name)
    assert np.shares_memory(read(model).encode(X, ALL_COLUMNS), X)
