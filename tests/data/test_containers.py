"""Every kind of X and y, from the call to the result, against the plain loop."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier

import gpu_pfi
from gpu_pfi.backend.device_choice import count_gpus
from tests.support.reference import assert_matches, loop, model_score, score

RANDOM = np.random.default_rng(0)
N = 60
X = RANDOM.normal(size=(N, 3)) * (RANDOM.random((N, 3)) < 0.7)
Y = X[:, 0] * X[:, 1] + 2 * X[:, 2] + RANDOM.normal(size=N)
NAMES = ["a", "b", "c"]
COLUMNS = dict(zip(NAMES, X.T, strict=True))
RUN = {"n_repeats": 3, "seed": 0, "n_jobs": 1}  # models here note what they are given


def library(name):
    return pytest.importorskip(name)


def on_gpu(name):
    if not count_gpus():
        pytest.skip("needs a GPU")
    return library(name)


def plain(X):
    if sparse.issparse(X):
        return X.toarray()
    if hasattr(X, "columns"):
        return np.column_stack([X[name].to_numpy() for name in NAMES])
    return np.array(X.tolist())


def formula(X):
    return X[:, 0] * X[:, 1] + 2 * X[:, 2]


def read_only(X, _):
    X.flags.writeable = False
    return X


def mapped(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


CONTAINERS = {
    "numpy": lambda X, _: X,
    "read-only": read_only,
    "memory-mapped": mapped,
    "column-major": lambda X, _: np.asfortranarray(X),
    "strided": lambda X, _: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "big-endian": lambda X, _: X.astype(">f8"),
    "objects": lambda X, _: X.astype(object),
    "lists": lambda X, _: X.tolist(),
    "csr_matrix": lambda X, _: sparse.csr_matrix(X),
    "csc_array": lambda X, _: sparse.csc_array(X),
    "coo_array": lambda X, _: sparse.coo_array(X),
    "pandas": lambda X, _: pd.DataFrame(X, columns=NAMES),
    "polars": lambda X, _: library("polars").DataFrame(COLUMNS),
    "pyarrow": lambda X, _: library("pyarrow").table(COLUMNS),
    "torch": lambda X, _: library("torch").tensor(X),
    "cupy": lambda X, _: on_gpu("cupy").asarray(X),
    "torch-cuda": lambda X, _: on_gpu("torch").tensor(X, device="cuda"),
    "cudf": lambda X, _: on_gpu("cudf").DataFrame(COLUMNS),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_function_gets_the_container_it_was_given(kind, device, tmp_path):
    given, seen = CONTAINERS[kind](X.copy(), tmp_path), set()

    def model(X):
        seen.add(type(X))
        return formula(plain(X))

    result = gpu_pfi.permutation_importance(model, given, Y, metric="mse", device=device, **RUN)
    assert_matches(result, loop(lambda X: score("mse", Y, formula(X)), X), 1e-12)
    assert seen == {np.ndarray if kind in ("lists", "memory-mapped") else type(given)}
    assert result.features == (NAMES if hasattr(given, "columns") else [0, 1, 2])
    np.testing.assert_array_equal(given if kind == "lists" else plain(given), X)


@pytest.mark.parametrize("estimator", [Ridge, SVR])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_estimator_takes_every_container(kind, estimator, device, tmp_path):
    given = CONTAINERS[kind](X.copy(), tmp_path)
    host = pd.DataFrame(COLUMNS) if hasattr(given, "columns") else X
    model = estimator().fit(sparse.csr_matrix(X) if sparse.issparse(given) else host, Y)
    result = gpu_pfi.permutation_importance(model, given, Y, device=device, **RUN)
    assert_matches(result, loop(lambda X: model_score(model, X, Y, "rmse"), host), 1e-9)


def test_a_dlpack_array_of_another_library_is_read():
    class Foreign:
        def __dlpack__(self, **options):
            return X.__dlpack__(**options)

        def __dlpack_device__(self):
            return X.__dlpack_device__()

    result = gpu_pfi.permutation_importance(formula, Foreign(), Y, metric="mse", **RUN)
    assert_matches(result, loop(lambda X: score("mse", Y, formula(X)), X), 1e-12)


MIXED = pd.DataFrame(
    {
        "category": pd.Categorical(RANDOM.choice(["u", "v"], N), categories=["w", "v", "u"]),
        "text": RANDOM.choice(["x", "yy", "zzz"], N),
        "nullable": pd.array([None if i % 4 == 0 else i % 7 for i in range(N)], "Int64"),
        "date": pd.date_range("2024-01-01", periods=N),
        "large": 2**60 + RANDOM.integers(0, 5, N),
        "flag": RANDOM.random(N) < 0.5,
        "narrow": X[:, 0].astype(np.float32),
    }
)


def mixed_formula(frame):
    parts = [
        frame["category"] == "u",
        frame["text"].str.len(),
        frame["nullable"].fillna(-3),
        frame["date"].dt.day % 3,
        frame["large"] - 2**60,
        frame["flag"],
        frame["narrow"],
    ]
    return sum(part.to_numpy(float) for part in parts)


@pytest.mark.parametrize("kind", ["pandas", "polars", "pyarrow", "cudf"])
def test_names_and_dtypes_reach_the_model(kind, device):
    given = {
        "pandas": MIXED.copy,
        "polars": lambda: library("polars").from_pandas(MIXED),
        "pyarrow": lambda: library("pyarrow").Table.from_pandas(MIXED),
        "cudf": lambda: on_gpu("cudf").from_pandas(MIXED),
    }[kind]()

    def schema(frame):
        return frame.schema if hasattr(frame, "schema") else list(frame.dtypes.items())

    def model(frame):
        assert type(frame) is type(given)
        assert schema(frame) == schema(given)
        return mixed_formula(frame if kind == "pandas" else frame.to_pandas())

    y = mixed_formula(MIXED) + Y
    result = gpu_pfi.permutation_importance(model, given, y, metric="mae", device=device, **RUN)
    assert_matches(result, loop(lambda X: score("mae", y, mixed_formula(X)), MIXED), 1e-12)
    assert result.importances.any(axis=1).all()


def test_a_sparse_matrix_is_never_made_dense():
    n_rows, n_columns = 2000, 5_000_000  # 80 GB if dense
    places = np.arange(n_rows), np.arange(n_rows) % 3
    values = np.random.default_rng(1).normal(size=n_rows)
    wide = sparse.csr_array((values, places), (n_rows, n_columns))

    def model(X):
        return formula(X[:, :3].toarray())

    options = {"metric": "mse", "features": [0, 1, 2], **RUN}
    result = gpu_pfi.permutation_importance(model, wide, values, **options)
    expected = loop(lambda X: score("mse", values, formula(X)), wide[:, :3].toarray())
    assert_matches(result, expected, 1e-12)


@pytest.mark.parametrize("convert", [list, np.array, pd.Series])
def test_a_lone_column_of_text_is_one_feature(convert, device):
    texts, y = np.where(Y > 0, "good film", "bad film").tolist(), X[:, 2] > 0
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, y)
    result = gpu_pfi.permutation_importance(model, convert(texts), y, device=device, **RUN)
    assert_matches(result, loop(lambda X: model_score(model, X, y, "auc"), np.array(texts)), 1e-12)


@pytest.mark.parametrize("shape", [(N, 4, 3), (N, 2, 2, 3)])
def test_a_row_takes_its_donors_whole_sequence(shape, device):
    sequences = np.random.default_rng(1).normal(size=shape)

    def model(X):
        return np.tanh(X.reshape(len(X), -1) @ np.linspace(-1, 1, X[0].size))

    result = gpu_pfi.permutation_importance(model, sequences, Y, metric="mse", device=device, **RUN)
    assert_matches(result, loop(lambda X: score("mse", Y, model(X)), sequences), 1e-12)


@pytest.mark.parametrize("estimator", [Ridge, SVR])
@pytest.mark.parametrize("index", [np.arange(N)[::-1], np.arange(N) % 3, [f"r{y}" for y in Y]])
def test_rows_with_other_index_labels_pair_by_position(index, estimator):
    frame, weights = pd.DataFrame(COLUMNS, index), np.linspace(0, 2, N)
    model, y = estimator().fit(frame, Y), pd.Series(Y, np.arange(N) + 1)
    result = gpu_pfi.permutation_importance(
        model, frame, y, sample_weight=pd.Series(weights, np.arange(N) + 5), **RUN
    )
    assert_matches(result, loop(lambda X: model_score(model, X, Y, "rmse", weights), frame), 1e-9)


@pytest.mark.parametrize("kind", ["pandas", "polars", "pyarrow", "cudf"])
def test_y_may_name_a_column_which_is_then_no_feature(kind, device):
    module = on_gpu(kind) if kind == "cudf" else library(kind)
    frame = (module.table if kind == "pyarrow" else module.DataFrame)({"y": Y} | COLUMNS)
    model = Ridge().fit(pd.DataFrame(COLUMNS), Y)
    result = gpu_pfi.permutation_importance(model, frame, "y", device=device, **RUN)
    expected = loop(lambda X: model_score(model, X, Y, "rmse"), pd.DataFrame(COLUMNS))
    assert_matches(result, expected, 1e-9)
    assert result.features == NAMES
    assert frame.shape == (N, 4)


WORDS = np.array(["low", "middle", "high"])[np.digitize(Y, [-1, 1])]
TARGETS = {
    "text": (WORDS, np.ndarray.tolist),
    "booleans": (Y > 0, np.asarray),
    "nullable booleans": (Y > 0, lambda y: pd.Series(y, dtype="boolean")),
    "categories": (WORDS, pd.Categorical),
    "column vector": (WORDS, lambda y: y[:, None]),
    "one-column frame": (np.where(Y > 0, 7, -1), pd.DataFrame),
    "floats for whole numbers": (np.where(Y > 0, 7, -1), lambda y: y.astype(float)),
    "polars": (WORDS, lambda y: library("polars").Series(y)),
    "pyarrow": (WORDS, lambda y: library("pyarrow").array(y)),
    "torch": (Y > 0, lambda y: library("torch").tensor(y)),
    "cupy": (Y > 0, lambda y: on_gpu("cupy").asarray(y)),
}


@pytest.mark.parametrize("engine", ["auto", "stacked"])
@pytest.mark.parametrize("kind", TARGETS)
def test_labels_come_in_any_form(kind, engine, device):
    y, convert = TARGETS[kind]
    model, metrics = LogisticRegression().fit(X, y), ["logloss", "auc", "f1"]
    results = gpu_pfi.permutation_importance(
        model, X, convert(y), metric=metrics, engine=engine, device=device, **RUN
    )
    for metric in metrics:
        assert_matches(
            results[metric], loop(lambda X, m=metric: model_score(model, X, y, m), X), 1e-9
        )


@pytest.mark.parametrize("metric", ["logloss", "auc", "accuracy", "recall"])
def test_a_class_may_be_absent_from_the_sample(metric, device):
    model, kept = LogisticRegression().fit(X, WORDS), WORDS != "low"
    y = WORDS[kept]
    result = gpu_pfi.permutation_importance(model, X[kept], y, metric=metric, device=device, **RUN)
    assert_matches(result, loop(lambda X: model_score(model, X, y, metric), X[kept]), 1e-9)


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_a_model_may_have_several_outputs(convert, device):
    values = np.column_stack([Y, X[:, 0]])
    cases = (
        (Ridge(), values, "r2"),
        (DecisionTreeClassifier(random_state=0), values > 0, "accuracy"),
    )
    for model, y, metric in cases:
        model.fit(X, y)
        result = gpu_pfi.permutation_importance(
            model, X, convert(y), metric=metric, device=device, **RUN
        )
        expected = loop(lambda X, f=model, y=y, m=metric: score(m, y, f.predict(X), [0, 1]), X)
        assert_matches(result, expected, 1e-9)
