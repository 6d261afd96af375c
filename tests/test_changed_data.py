"""An `Evaluator` or a callback whose data changes in place scores the data as it is now."""

import copy
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

import gpu_pfi
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.data import checksum as checksums
from gpu_pfi.data.checksum import checksum
from gpu_pfi.data.dataset import Dataset
from tests.cuda import cupy_double

N = 160
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 3))
X[:, 2] += X[:, 0]
Y = X[:, 0] - 2 * X[:, 1] + RANDOM.normal(size=N)
WEIGHTS = RANDOM.uniform(1, 2, N)
RIDGE = Ridge().fit(X, Y)
RUN = {"metric": "mse", "n_repeats": 2, "seed": 0, "device": "cpu"}


@pytest.fixture
def preparations(monkeypatch):
    made, checked = [], Dataset.checked
    monkeypatch.setattr(Dataset, "checked", lambda *data: made.append(1) or checked(*data))
    return made


def assign(container, values):
    container[:] = values


def over_memory(wrap, order="C"):
    """A container that shares an array's memory, and is changed through the array."""

    def make(values, folder):
        memory = np.array(values, order=order)
        return wrap(memory), lambda _, new: assign(memory, new)

    return make


def memory_map(values, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, values)
    return np.load(path, mmap_mode="r"), lambda _, new: assign(np.load(path, mmap_mode="r+"), new)


def pandas_of(values):
    return pd.DataFrame(values, copy=True) if values.ndim == 2 else pd.Series(values, copy=True)


def set_cells(frame, values):
    frame.iloc[:] = values


def polars_of(values, folder):
    polars = pytest.importorskip("polars")
    if values.ndim == 1:
        return polars.Series(values.copy()), lambda series, new: series.scatter(range(N), new)

    def write(frame, new):
        for position, name in enumerate(frame.columns):
            frame.replace_column(position, polars.Series(name, new[:, position]))

    return polars.DataFrame(values.copy()), write


def arrow_of(memory):
    pyarrow = pytest.importorskip("pyarrow")
    if memory.ndim == 1:
        return pyarrow.array(memory)
    return pyarrow.table(dict(zip("abc", memory.T, strict=True)))


def sparse_of(kind):
    def make(values, folder):
        if values.ndim == 1:
            return values.copy(), assign
        return kind(values), lambda matrix, new: assign(matrix.data, kind(new).data)

    return make


CONTAINERS = {
    "array": over_memory(lambda memory: memory),
    "column-major": over_memory(lambda memory: memory, "F"),
    "strided": lambda values, _: (np.repeat(values, 2, axis=0)[::2], assign),
    "objects": lambda values, _: (values.astype(object), assign),
    "memory map": memory_map,
    "tensor": over_memory(lambda memory: pytest.importorskip("torch").from_numpy(memory)),
    "list": lambda values, _: (values.tolist(), lambda rows, new: assign(rows, new.tolist())),
    "pandas": lambda values, _: (pandas_of(values), set_cells),
    "nullable": lambda values, _: (pandas_of(values).astype("Float64"), set_cells),
    "polars": polars_of,
    "arrow": over_memory(arrow_of, "F"),
    "csr": sparse_of(sparse.csr_array),
    "csc": sparse_of(sparse.csc_matrix),
    "coo": sparse_of(sparse.coo_array),
}


def predict(rows):
    if hasattr(rows, "column_names"):
        rows = rows.to_pandas()
    rows = rows.toarray() if sparse.issparse(rows) else np.asarray(rows).astype(float)
    return rows @ RIDGE.coef_


def assert_same(found, expected):

    np.testing.assert_allclose(found.baseline, expected.baseline, rtol=1e-12)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-12)


@pytest.mark.parametrize("options", [{}, {"n_samples": 12}, {"n_samples": 0.5}], ids=str)
@pytest.mark.parametrize("name", CONTAINERS)
def test_each_change_is_followed_and_nothing_else_prepares(name, options, tmp_path, preparations):
    values = [X.copy(), Y.copy(), WEIGHTS.copy()]
    given, writers = zip(*(CONTAINERS[name](each, tmp_path) for each in values), strict=True)
    evaluator = gpu_pfi.Evaluator(*given[:2], sample_weight=given[2], **RUN, **options)
    last, random = evaluator(predict), np.random.default_rng(1)
    assert len(preparations) == 1
    for changed in [0], [1], [2], [0, 1, 2]:
        row = random.choice(N if last.rows is None else last.rows)
        order = random.permutation(N)
        for part in changed:
            if len(changed) > 1:
                values[part] = values[part][order]
            else:
                values[part].reshape(N, -1)[row, 0] += 3
            writers[part](given[part], values[part])
        preparations.clear()
        found, again = evaluator(predict), evaluator(predict)
        assert len(preparations) == 1
        expected = gpu_pfi.permutation_importance(
            predict, *values[:2], sample_weight=values[2], **RUN, **options
        )
        assert not np.array_equal(found.scores, last.scores)
        assert_same(found, expected)
        assert_same(again, expected)
        last = found


@pytest.mark.parametrize("options", [{}, {"conditional": True}, {"n_samples": 15}], ids=str)
def test_labels_shuffled_with_their_rows(options, device):
    rows, labels = X.copy(), np.where(Y > 0, "yes", "no").astype(object)
    model, options = LogisticRegression().fit(X, labels), options | {"device": device}
    evaluator = gpu_pfi.Evaluator(rows, labels, **options)
    seed, order = evaluator(model).seed, RANDOM.permutation(N)
    rows[:], labels[:] = rows[order], labels[order]
    expected = gpu_pfi.permutation_importance(model, rows, labels, seed=seed, **options)
    assert_same(evaluator(model), expected)


def restore_a_column(frame):
    saved = frame["a"].copy()
    frame.loc[:, "a"] = 0.0
    frame["a"] = saved


FRAME_CHANGES = {
    "sort": lambda frame: frame.sort_values("b", inplace=True),
    "drop rows": lambda frame: frame.drop(index=range(100, N), inplace=True),
    "new column": lambda frame: frame.insert(0, "new", 1.0),
    "swap names": lambda frame: frame.rename(columns={"a": "b", "b": "a"}, inplace=True),
    "target": lambda frame: frame.__setitem__("y", -frame["y"]),
    "text": lambda frame: frame.loc.__setitem__((frame["b"] > 0, "text"), "longer"),
    "category": lambda frame: frame.loc.__setitem__((frame["b"] > 0, "kind"), "u"),
    "category names": lambda frame: frame.__setitem__(
        "kind", frame["kind"].cat.rename_categories(["v", "u"])
    ),
    "restore a column": restore_a_column,
}


@pytest.mark.filterwarnings("ignore:The inplace keyword")
@pytest.mark.parametrize("n_samples", [None, 12])
@pytest.mark.parametrize("change", FRAME_CHANGES)
def test_a_frame_that_holds_its_target(change, n_samples, preparations):
    kind = pd.Categorical(np.where(X[:, 2] > 0, "u", "v"))
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": kind, "text": "t", "y": Y})
    frame["when"] = pd.date_range("2020", periods=N, tz="UTC")

    def model(rows):
        return rows["a"] - 2 * rows["b"] + (rows["kind"] == "u") + rows["text"].str.len()

    options = RUN | {"n_samples": n_samples}
    evaluator = gpu_pfi.Evaluator(frame, "y", **options)
    evaluator(model), evaluator(model)
    assert len(preparations) == 1
    FRAME_CHANGES[change](frame)
    assert evaluator(model).features == frame.columns.drop("y").tolist()
    assert_same(evaluator(model), gpu_pfi.permutation_importance(model, frame, "y", **options))


def test_a_target_named_by_a_tuple(preparations):
    frame = pd.DataFrame(np.c_[X, Y], columns=pd.MultiIndex.from_product([["a", "b"], ["c", "d"]]))
    evaluator = gpu_pfi.Evaluator(frame, ("b", "d"), n_samples=12, **RUN)
    before = evaluator(predict)
    assert len(preparations) == 1
    frame["b", "d"] += 10
    assert evaluator(predict).baseline > before.baseline + 50


def test_the_options_stay_as_they_were_given():
    y, group, metric = Y.copy(), [0, 1], ["mse"]
    evaluator = gpu_pfi.Evaluator(X, y, features={"one": iter([2]), "two": group}, metric=metric)
    seed = evaluator(RIDGE)["mse"].seed
    y += 1
    group.pop(), metric.clear()
    expected = gpu_pfi.permutation_importance(
        RIDGE, X, y, features={"one": [2], "two": [0, 1]}, metric="mse", seed=seed
    )
    assert_same(evaluator(RIDGE)["mse"], expected)


def test_data_that_became_wrong_is_refused_until_it_is_mended():
    y = Y.copy()
    evaluator = gpu_pfi.Evaluator(X, y, **RUN)
    expected, y[3] = evaluator(RIDGE), np.nan
    for _ in range(2):
        with pytest.raises(ValueError, match="first in row 3"):
            evaluator(RIDGE)
    y[3] = Y[3]
    assert_same(evaluator(RIDGE), expected)


def test_cells_that_do_not_pickle_and_cells_that_change_inside(preparations):
    odd = [threading.Lock(), lambda: 0, (each for each in ()), np]
    frame = pd.DataFrame({"list": [[value] for value in X[:, 0]], "odd": odd * (N // 4)})

    def model(rows):
        return np.array([cell[0] for cell in rows["list"]])

    evaluator = gpu_pfi.Evaluator(frame, Y, **RUN)
    evaluator(model)
    assert len(preparations) == 1
    frame["list"][5][0] = 50.0
    found = evaluator(model)
    assert len(preparations) == 2
    assert_same(found, gpu_pfi.permutation_importance(model, frame, Y, **RUN))


def test_data_with_no_checksum_is_prepared_for_each_call(monkeypatch, preparations):
    monkeypatch.setattr(checksums, "_host_blocks", None)
    evaluator = gpu_pfi.Evaluator(X, Y, **RUN)
    assert_same(evaluator(RIDGE), evaluator(RIDGE))
    assert len(preparations) == 3


def test_threads_prepare_a_change_once(preparations):
    y = Y.copy()
    evaluator = gpu_pfi.Evaluator(X, y, **RUN)
    y *= 2
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(evaluator, [RIDGE] * 8))
    assert len(preparations) == 2
    for result in results:
        assert_same(result, gpu_pfi.permutation_importance(RIDGE, X, y, **RUN))


@pytest.mark.parametrize("name", ["array", "pandas", "csr"])
def test_a_copy_follows_the_data_and_a_pickle_keeps_its_own(name):
    (rows, write), y = CONTAINERS[name](X, None), Y.copy()
    evaluator = gpu_pfi.Evaluator(rows, y, **RUN)
    evaluator(predict)
    twin = copy.copy(evaluator)
    write(rows, 2 * X)
    expected = gpu_pfi.permutation_importance(predict, 2 * X, Y, **RUN)
    loaded_rows, loaded = pickle.loads(pickle.dumps((rows, evaluator)))
    (assign if name == "array" else write)(loaded_rows, 3 * X)
    assert_same(twin(predict), expected)
    assert_same(loaded(predict), expected)


def test_a_pickle_holds_only_the_sampled_rows():
    rows = np.zeros((100_000, 3))
    evaluator = gpu_pfi.Evaluator(rows, rows[:, 0], sample_weight=rows[:, 0] + 1, n_samples=100)
    assert len(pickle.dumps(evaluator)) < 8000


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_callback_follows_changes_during_training(library):
    booster = pytest.importorskip(library)
    module = pytest.importorskip(f"gpu_pfi.integrations.{library}")
    rows, labels, order = X.copy(), (Y > 0).astype(int), RANDOM.permutation(N)
    options = RUN | {"metric": "logloss"}

    def shuffle(step, result):
        rows[:], labels[:] = rows[order], labels[order]

    callback = module.ImportanceCallback(rows, labels, every=2, on_result=shuffle, **options)
    if library == "xgboost":
        model = booster.XGBClassifier(n_estimators=4, callbacks=[callback]).fit(X, Y > 0)
    else:
        model = booster.LGBMClassifier(n_estimators=4, verbose=-1)
        model.fit(X, Y > 0, callbacks=[callback])
    expected = gpu_pfi.permutation_importance(model, X[order], (Y > 0)[order], **options)
    np.testing.assert_allclose(callback.history[4].scores, expected.scores, rtol=1e-6)


def check_small_changes_are_seen(move):
    """`move` gives the array on a device, where it is changed."""
    random = np.random.default_rng(2)
    for dtype in np.float64, np.float32, np.float16, np.int8:
        for view in (lambda a: a, lambda a: a.T, lambda a: a[::2, 1:], lambda a: a[:, 0]):
            array = view(move(random.permutation(120).reshape(20, 6).astype(dtype) + 1))
            seen = [checksum(array)]
            for _ in range(4):
                first, second = random.choice(len(array), 2, replace=False).tolist()
                array[[first, second]] = array[[second, first]]
                assert checksum(array) == checksum(array) != seen[-1]
                seen.append(checksum(array))
                array[[first, second]] = -array[[first, second]]
                assert checksum(array) != seen[-1]
                seen.append(checksum(array))


def test_swaps_and_signs_are_seen_across_blocks(device, monkeypatch):
    monkeypatch.setattr(checksums, "HOST_BLOCK", 7)
    monkeypatch.setattr(checksums, "GPU_BLOCK", 7)
    check_small_changes_are_seen(np.array if device == "cpu" else Gpu(0).put)


def test_only_sums_leave_the_stand_in_for_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy_double)
    monkeypatch.setattr(checksums, "GPU_BLOCK", 7)
    check_small_changes_are_seen(cupy_double.asarray)
    monkeypatch.setattr(checksums, "GPU_BLOCK", X.size // 4)
    rows = cupy_double.asarray(X)
    monkeypatch.setattr(cupy_double, "to_host", [])
    before = checksum(rows), checksum(rows, np.array([3, 5]))
    rows[4, 1] = 0
    assert checksum(rows) != before[0]
    assert checksum(rows, np.array([3, 5])) == before[1]
    assert cupy_double.to_host == [4, 1, 4, 1]


def test_other_kinds_of_column():
    polars, pyarrow = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    makers = [
        lambda cells: np.array(cells),
        lambda cells: np.array(cells, np.dtypes.StringDType()),
        lambda cells: np.array([len(cell) for cell in cells], "M8[D]").repeat(2)[::2],
        lambda cells: np.ma.masked_array([1, 1, 1], [cell == "a" for cell in cells]),
        lambda cells: pd.array(cells, "string[pyarrow]"),
        lambda cells: pd.Index(cells),
        lambda cells: polars.Series(cells),
        lambda cells: polars.Series(cells, dtype=polars.Categorical),
        lambda cells: polars.Series(cells, dtype=polars.Object),
        lambda cells: polars.Series([None if cell == "a" else np.nan for cell in cells]),
        lambda cells: pyarrow.array(cells).dictionary_encode(),
        lambda cells: pyarrow.chunked_array([cells], pyarrow.string_view()),
    ]
    for make in makers:
        first, second = make(["a", "bb", "a"]), make(["bb", "a", "a"])
        for rows in None, np.array([0, 2]):
            assert checksum(first, rows) == checksum(first, rows) != checksum(second, rows)


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: a[:, 1:], pd.DataFrame, sparse.csr_array])
def test_a_checksum_copies_little(wrap):
    data = wrap(np.ones((100_000, 10)))
    tracemalloc.start()
    try:
        checksum(data)
        assert tracemalloc.get_traced_memory()[1] < 600_000
    finally:
        tracemalloc.stop()


def test_a_cudf_frame(cupy, preparations):
    frame = pytest.importorskip("cudf").DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2]})
    frame["y"] = Y
    options, model = RUN | {"device": "cuda"}, Ridge().fit(frame.to_pandas()[["a", "b", "c"]], Y)
    evaluator = gpu_pfi.Evaluator(frame, "y", **options)
    evaluator(model)
    assert len(preparations) == 1
    frame.iloc[3, 0] = 9.0
    assert_same(evaluator(model), gpu_pfi.permutation_importance(model, frame, "y", **options))
