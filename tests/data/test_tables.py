"""Every container behaves like the same rows and columns, moved one cell at a time."""

import copy
import datetime
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gpu_pfi.data import Swap, as_table, as_vector

N_ROWS = 12
ALL = slice(None)


def numbers(*shape):
    return np.random.default_rng(0).integers(0, 3, shape or (N_ROWS, 5)).astype(np.float32)


def cuda_library(name="cupy"):
    if not pytest.importorskip("cupy").is_available():
        pytest.skip("needs a GPU")
    return pytest.importorskip(name)


def host(array):
    return array.get() if hasattr(array, "get") else array


def mixed_frame():
    def cycle(*values):
        return [values[row % len(values)] for row in range(N_ROWS)]

    return pd.DataFrame(
        {
            "float": cycle(0.0, -0.0, np.nan, 1.5),
            "large": 2**62 + np.arange(N_ROWS) % 5,
            "level": pd.Categorical(cycle("b", None, "a"), ["z", "b", "a"], ordered=True),
            "text": pd.array(cycle("x", "x\0y", None, "é", ""), dtype="string"),
            "count": pd.array(cycle(2**62, None, 2**62 + 1), dtype="Int64"),
            "flag": pd.array(cycle(True, None, False), dtype="boolean"),
            "when": pd.to_datetime(cycle("2020-01-01", None, "2021-05-05"), utc=True),
            "lists": cycle([1], [2, 3], [4, 5, 6]),
        }
    )


def object_frame():
    frame = mixed_frame().set_axis(list("abc") * 4)
    frame["words"] = pd.Series(list("uvw") * 4, frame.index, dtype=object)
    frame["anything"] = pd.Series([1, True, 1.0, None, np.nan, "1"] * 2, frame.index, dtype=object)
    frame["day"] = pd.to_datetime(np.arange(N_ROWS) % 4, unit="D")
    return frame


def arrow(frame):
    pa = pytest.importorskip("pyarrow")
    table = pa.Table.from_pandas(frame)
    table = table.append_column("gaps", pa.array([np.nan, None, 1.0] * 4))
    return pa.concat_tables([table[:5], table[5:]])


def tensor(dtype="float32", **options):
    torch = pytest.importorskip("torch")
    return torch.tensor(numbers(), dtype=getattr(torch, dtype), **options)


def read_only(values):
    values.flags.writeable = False
    return values


def with_stored_zeros(kind):
    rows, columns = np.nonzero(numbers())
    return kind(sparse.coo_array((numbers()[rows, columns] - 1, (rows, columns)), (N_ROWS, 5)))


class Foreign:
    """An array of a library known only through DLPack."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(np.from_dlpack(array))


TEXT = ["red fox", "", "blue jay"] * 4
CONTAINERS = {
    "array": numbers,
    "one column": lambda: numbers(N_ROWS, 1),
    "strided": lambda: read_only(numbers(10, 2 * N_ROWS).T[::-2, ::2]),
    "big-endian": lambda: numbers().astype(">f8"),
    "half": lambda: np.where(numbers() == 2, np.nan, numbers()).astype(np.float16),
    "boolean": lambda: numbers() > 0,
    "dates": lambda: numbers().astype(int).astype("M8[D]"),
    "characters": lambda: numbers().astype(str),
    "objects": lambda: object_frame().drop(columns=["when", "day"]).to_numpy(),
    "sequences": lambda: numbers(N_ROWS, 2, 5),
    "images": lambda: numbers(N_ROWS, 2, 3, 5),
    "dlpack": lambda: Foreign(numbers()),
    "tensor": lambda: tensor(requires_grad=True),
    "bfloat16": lambda: tensor("bfloat16", requires_grad=True),
    "cupy": lambda: cuda_library().asarray(numbers()),
    "cupy sequences": lambda: cuda_library().asarray(numbers(N_ROWS, 2, 5), order="F"),
    "cuda tensor": lambda: tensor(device=cuda_tensor_device()),
    "text list": lambda: list(TEXT),
    "text array": lambda: np.array(TEXT),
    "text series": lambda: pd.Series(TEXT, index=np.arange(N_ROWS)[::-1]),
    "text polars": lambda: pytest.importorskip("polars").Series("review", TEXT),
    "text arrow": lambda: pytest.importorskip("pyarrow").chunked_array([TEXT]),
    "numeric pandas": lambda: pd.DataFrame(numbers(), columns=[4, 2, 0, 1, 3]),
    "tuple labels": lambda: pd.DataFrame(
        numbers(), columns=pd.MultiIndex.from_arrays([list("aabbc"), range(5)])
    ).astype({("a", 1): int}),
    "pandas": object_frame,
    "arrow pandas": lambda: arrow(mixed_frame()).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow": lambda: arrow(mixed_frame()),
    "polars": lambda: pytest.importorskip("polars").from_arrow(arrow(mixed_frame())),
    "arrow views": lambda: pytest.importorskip("pyarrow").table(CONTAINERS["polars"]()),
    "cudf": lambda: cuda_library("cudf").from_pandas(mixed_frame().drop(columns="when")),
    "csr": lambda: with_stored_zeros(sparse.csr_matrix),
    "csc": lambda: with_stored_zeros(sparse.csc_array),
    "coo": lambda: with_stored_zeros(sparse.coo_matrix),
}


def cuda_tensor_device():
    if not cuda_library("torch").cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return "cuda"


@pytest.fixture(params=CONTAINERS)
def X(request):
    return CONTAINERS[request.param]()


def library(container):
    return type(container).__module__.partition(".")[0]


def cells(container):
    """Each cell as text that tells apart all that a model could, in an array of rows x columns."""
    if library(container) == "cudf":
        container = container.to_arrow(preserve_index=False)
    if isinstance(container, Foreign):
        container = container.values
    elif library(container) == "torch":
        container = container.detach().float().cpu().numpy()
    elif library(container) == "cupy":
        container = container.get()
    if sparse.issparse(container):
        entries = container.tocoo()
        result = np.full(container.shape, "absent", dtype=object)
        result[entries.row, entries.col] = [repr(value) for value in entries.data]
        return result
    if len(getattr(container, "shape", ())) < 2:
        columns = [container]
    elif isinstance(container, np.ndarray):
        columns = np.moveaxis(container, -1, 0)
    elif isinstance(container, pd.DataFrame):
        columns = [column for _, column in container.items()]
    else:
        columns = container.columns if library(container) == "pyarrow" else container.get_columns()
    columns = [column.tolist() if hasattr(column, "tolist") else column for column in columns]
    return np.array([[repr(cell) for cell in column] for column in columns], dtype=object).T


def dtypes(container):
    if hasattr(container, "schema"):
        return container.schema
    if hasattr(container, "columns"):
        return [(name, repr(dtype)) for name, dtype in container.dtypes.items()]
    return getattr(container, "dtype", None)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("rows", [ALL, slice(3, 9), np.array([7, 0, 7, 11], dtype=np.uint32)])
def test_a_stack_holds_the_swaps_asked_for_and_no_earlier_ones(X, rows, copies):
    original = cells(X)
    n_columns, size = original.shape[1], len(original[rows])
    stack = as_table(X).stack(rows, copies)
    rng = np.random.default_rng(1)
    groups = [[j] for j in range(n_columns)] + [[0, 1, 2], [4, 0, 3]] * (n_columns > 1)
    plans = [[group] * copies for group in groups for _ in range(2)]
    for plan in [[], *plans, groups[::-1][:copies], groups[:1], []]:
        expected = np.tile(original[rows], (copies, 1))
        swaps = []
        for number, group in enumerate(plan):
            at = slice(number * size, (number + 1) * size)
            donors = rng.integers(0, N_ROWS, size, dtype=np.int32)
            expected[at, group] = original[donors][:, group]
            swaps.append(Swap(at, np.array(group), donors))
        with stack.swapped(swaps[:: rng.choice([-1, 1])]) as container:
            assert type(container) is type(X)
            assert dtypes(container) == dtypes(X)
            assert_array_equal(cells(container), expected)
    assert_array_equal(cells(X), original)


def test_a_mixed_table_takes_each_cell_from_its_own_donor(X):
    original, rng = cells(X), np.random.default_rng(2)
    rows, columns = np.array([7, 0, 7, 11, 3]), np.arange(original.shape[1])[::2]
    donors = rng.integers(N_ROWS, size=(len(rows), len(columns)))
    expected = original[rows]
    expected[:, columns] = original[donors, columns]
    with as_table(X).mixed(rows, columns, donors).stack(slice(0, 5)).swapped([]) as container:
        assert type(container) is type(X)
        assert dtypes(container) == dtypes(X)
        assert_array_equal(cells(container), expected)
    assert_array_equal(cells(X), original)


def test_same_sees_a_swap_and_nothing_else(X):
    table = as_table(X)
    swap = Swap(ALL, np.array([0]), np.roll(np.arange(N_ROWS), 1))
    with table.stack(ALL).swapped([]) as plain:
        with table.stack(ALL).swapped([]) as again:
            assert table.same(plain, again)
        with table.stack(ALL).swapped([swap]) as changed:
            assert not table.same(plain, changed)


def test_codes_are_equal_only_for_equal_cells(X):
    table, original = as_table(X), cells(X)[1:]
    n_columns = original.shape[1]
    for group in [[j] for j in range(n_columns)] + [[0, 2], [3, 1, 4]] * (n_columns > 1):
        codes = host(table.codes(np.array(group), slice(1, None))).tolist()
        keys = [tuple(row) for row in original[:, group]]
        assert set(codes) == set(range(max(codes) + 1))
        assert len(set(zip(codes, keys, strict=True))) == len(set(codes))
        # Lists may be told apart even when they are equal.
        assert len(set(codes)) == len(set(keys)) or "[" in str(keys)


def test_take_and_drop_keep_the_rest(X):
    table, original = as_table(X), cells(X)
    assert as_table(table) is table
    assert (table.n_rows, len(table.names)) == original.shape
    assert table.row_bytes > 0
    for rows in (slice(2, 7), slice(1, None, 3), np.array([5, 1, 5])):
        assert_array_equal(cells(table.view(rows)), original[rows])
        with table.take(rows).stack(ALL).swapped([]) as container:
            assert type(container) is type(X)
            assert_array_equal(cells(container), original[rows])
    if original.shape[1] == 1:
        with pytest.raises(ValueError, match="no columns"):
            table.drop(0)
        return
    for position in (0, 2):
        rest = table.drop(position)
        assert_array_equal(cells(rest.view(ALL)), np.delete(original, position, axis=1))
        names = [name for j, name in enumerate(table.names) if j != position]
        assert list(rest.names) == (names if table.named else list(range(len(names))))


def test_on_host_keeps_the_values(X):
    table = as_table(X)
    moved = table.on_host()
    assert moved.gpu_index is None
    assert (moved is table) == (table.gpu_index is None)
    assert repr(moved.column(0).tolist()) == repr(table.column(0).tolist())


def scribble(container):
    if isinstance(container, pd.DataFrame):
        values = np.asarray(container.iloc[:, 0].array)
        values.flags.writeable = True  # As scikit-learn does under copy=False.
    else:
        values = container.data if sparse.issparse(container) else container
    values[0] = 99


@pytest.mark.parametrize("rows", [ALL, np.arange(N_ROWS)])
@pytest.mark.parametrize("name", ["array", "tensor", "numeric pandas", "pandas", "csr", "csc"])
def test_a_model_that_writes_to_its_input_is_seen_and_harms_nothing(name, rows):
    X = CONTAINERS[name]()
    table, original = as_table(X), cells(X)
    with table.stack(rows).swapped([]) as used, table.stack(rows).swapped([]) as fresh:
        scribble(used)
        assert not table.same(used, fresh)
    assert_array_equal(cells(X), original)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray])
def test_lists_in_cells_are_not_shared(convert, swapped):
    X = convert(pd.DataFrame({"tags": [[1], [2, 3]], "size": [1, 2]}))
    table = as_table(X)
    swaps = [Swap(ALL, np.array([0]), np.array([1, 0]))] * swapped
    with table.stack(ALL).swapped(swaps) as used, table.stack(ALL).swapped(swaps) as fresh:
        np.asarray(used)[0, 0].append(9)
        assert not table.same(used, fresh)
    assert np.asarray(X)[:, 0].tolist() == [[1], [2, 3]]


@pytest.mark.parametrize("name", ["strided", "sequences", "tensor"])
def test_an_array_stack_reuses_one_contiguous_buffer(name):
    stack = as_table(CONTAINERS[name]()).stack(ALL, 2)
    with stack.swapped([]) as first:
        buffer = np.asarray(first)
    with stack.swapped([Swap(slice(0, 2), np.array([1]), np.array([3, 4]))]) as second:
        assert np.asarray(second).flags.c_contiguous
        assert np.shares_memory(buffer, np.asarray(second))


@pytest.mark.parametrize("name", ["numeric pandas", "pandas"])
def test_a_swap_does_not_copy_a_frames_other_columns(name):
    stack = as_table(CONTAINERS[name]()).stack(ALL, 2)
    with stack.swapped([]) as first:
        untouched = first.iloc[:, 1].to_numpy()
    with stack.swapped([Swap(slice(0, 2), np.array([0]), np.array([3, 4]))]) as second:
        assert np.shares_memory(untouched, second.iloc[:, 1].to_numpy())
        assert np.shares_memory(untouched, np.asarray(second)) == (name == "numeric pandas")


@pytest.mark.parametrize("dtype", [float, object])
def test_a_slice_keeps_its_labels_and_no_stack_repeats_one(dtype):
    frame = pd.DataFrame(numbers(), np.arange(N_ROWS)[::-1]).astype(dtype)
    with as_table(frame).stack(slice(2, 5)).swapped([]) as one:
        assert one.index.tolist() == [9, 8, 7]
    with as_table(frame).stack(slice(2, 5), 2).swapped([]) as two:
        assert two.index.is_unique
    with as_table(frame.rename_axis("customer")).stack(np.array([2, 2])).swapped([]) as named:
        assert named.index.is_unique


@pytest.mark.parametrize("order", "CF")
def test_a_memory_map_is_never_copied(tmp_path, order):
    np.save(tmp_path / "X.npy", np.asarray(numbers(40_000, 50), order=order))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")[:, ::2]
    donors = np.array([39_999, 5])
    tracemalloc.start()
    table = as_table(X)
    swaps = [Swap(slice(0, 2), np.array([3]), donors), Swap(slice(2, 4), np.array([9, 1]), donors)]
    with table.stack(np.array([1, 2]), 2).swapped(swaps) as container:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_array_equal(container[:2, 3], X[donors, 3])
    assert peak < X[:, 0].nbytes
    assert np.shares_memory(table.view(slice(5, 50)), X)


def test_rows_past_two_billion_elements_are_gathered_on_the_gpu():
    cupy = cuda_library()
    X = cupy.zeros((2**21 + 8, 2**10), np.int8)
    X[-1] = 7
    last = cupy.asarray([len(X) - 1], np.int32)
    assert (as_table(X).view(last) == 7).all()
    swaps = [Swap(slice(0, 1), np.array([5]), last), Swap(slice(1, 2), np.array([9, 2]), last)]
    with as_table(X).stack(slice(0, 2)).swapped(swaps) as container:
        assert np.argwhere(container.get() == 7).tolist() == [[0, 5], [1, 2], [1, 9]]


def test_lists_become_arrays_and_numbers_beside_text_stay_numbers():
    with as_table([[1, 2.5], [3, 4]]).stack(ALL).swapped([]) as container:
        assert_array_equal(container, np.array([[1, 2.5], [3, 4]]), strict=True)
    assert as_table([[1, "a"], [2.5, "b"]]).view(ALL).tolist() == [[1, "a"], [2.5, "b"]]


def test_integers_wider_than_numpys_stay_exact():
    polars = pytest.importorskip("polars")
    wide = [2**100, 2**100 + 1, 2**100]
    table = as_table(polars.Series(wide, dtype=polars.Int128).to_frame())
    assert table.column(0).tolist() == wide
    assert table.codes(np.array([0]), ALL).tolist() == [0, 1, 0]


def test_every_nan_shares_a_code_and_the_two_zeros_do_not():
    codes = as_table(np.array([[np.nan], [-np.nan], [0.0], [-0.0]])).codes(np.array([0]), ALL)
    assert codes[0] == codes[1]
    assert len(set(codes)) == 3


@pytest.mark.parametrize("layout", ["lil", "dok", "dia", "bsr"])
def test_other_sparse_formats_arrive_as_csr(layout):
    table = as_table(sparse.csr_array(numbers()).asformat(layout))
    assert_array_equal(table.column(3), numbers()[:, 3])
    with table.stack(ALL).swapped([]) as container:
        assert isinstance(container, sparse.csr_array)
        assert_array_equal(container.toarray(), numbers())


def test_an_untidy_sparse_matrix_is_read_but_not_tidied():
    X = sparse.csr_array(([1.0, 2, 4, 8], np.array([2, 0, 2, 1]), np.array([0, 3, 4])), (2, 3))
    before = copy.deepcopy(X)
    with as_table(X).stack(ALL).swapped([Swap(ALL, np.array([2]), np.array([1, 0]))]) as container:
        assert container.toarray().tolist() == [[2, 0, 0], [0, 8, 5]]
        assert container.indices.dtype == container.indptr.dtype == np.int32
    assert_array_equal(X.indices, before.indices, strict=True)
    assert_array_equal(X.data, before.data)


@pytest.mark.parametrize(
    "make",
    [
        mixed_frame,
        lambda: pd.DataFrame({"a": pd.Categorical([1, 2])}),
        lambda: pd.DataFrame({"a": [2**53 + 1, 0], "b": [0.5, 1]}),
        lambda: pd.DataFrame({"a": pd.arrays.SparseArray([0.0, 1.0])}),
        *(CONTAINERS[name] for name in ("polars", "arrow", "csr", "objects", "text list")),
    ],
)
def test_what_an_array_would_lose_stays_off_the_gpu(make):
    table = as_table(make())
    assert table.on_gpu() is table


@pytest.mark.parametrize("name", ["array", "bfloat16", "numeric pandas", "tuple labels"])
def test_numbers_move_to_the_gpu_with_their_names(name):
    cupy = cuda_library()
    table = as_table(CONTAINERS[name]())
    moved = table.on_gpu()
    assert (list(moved.names), moved.named) == (list(table.names), table.named)
    assert moved.on_gpu() is moved
    with moved.stack(cupy.arange(N_ROWS)).swapped([]) as container:
        assert_array_equal(container.get(), numbers())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: None, TypeError, "X must be an array.*NoneType"),
        (lambda: 3.0, TypeError, "X must be an array.*float"),
        (lambda: "data.csv", TypeError, r"X is a path.*pandas.read_csv\('data.csv'"),
        (lambda: {1, 2}, TypeError, "X must be an array.*set"),
        (lambda: np.array(3.0), ValueError, "rows and columns"),
        (lambda: [1.0, 2.0], ValueError, "single feature"),
        (lambda: pd.Series([1.0, 2.0]), ValueError, "single feature"),
        (lambda: sparse.coo_array(np.ones(3)), ValueError, "single feature"),
        (lambda: [[1, 2], [3]], ValueError, "differ in length"),
        (lambda: np.empty((3, 0)), ValueError, "no columns"),
        (lambda: pd.DataFrame(index=range(3)), ValueError, "no columns"),
        (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "duplicated.*'a'"),
        (lambda: arrow(mixed_frame()).select([0, 0]), ValueError, "duplicated.*'float'"),
        (lambda: np.ma.masked_equal(numbers(), 0), TypeError, "filled"),
        (lambda: numbers().view(np.matrix), TypeError, "asarray"),
        (lambda: np.zeros(3, "f4,i4"), TypeError, "structured"),
        (lambda: tensor().to_sparse(), TypeError, "to_dense"),
        (lambda: CONTAINERS["polars"]().lazy(), TypeError, "collect"),
        (lambda: pytest.importorskip("dask.array").ones((3, 2)), TypeError, "compute"),
    ],
)
def test_bad_data_is_refused_with_the_cause(make, error, message):
    X = make()
    with pytest.raises(error, match=message):
        as_table(X)


VECTOR_KINDS = {
    "list": list,
    "nullable": lambda values: pd.Series(pd.array(values)),
    "extension array": pd.array,
    "categorical": lambda values: pd.Series(pd.array(values)).astype("category"),
    "polars": lambda values: pytest.importorskip("polars").Series(values),
    "arrow": lambda values: pytest.importorskip("pyarrow").array(values),
    "arrow pandas": lambda values: pd.arrays.ArrowExtensionArray(VECTOR_KINDS["arrow"](values)),
    "dictionary": lambda values: pytest.importorskip("pyarrow").chunked_array(
        [VECTOR_KINDS["arrow"](values).dictionary_encode()]
    ),
    "cudf": lambda values: cuda_library("cudf").Series(values),
}


@pytest.mark.parametrize("kind", VECTOR_KINDS)
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([30, 10, 30], np.array([30, 10, 30])),
        ([30, None, 10], np.array([30, np.nan, 10])),
        ([0.5, None, 1.5], np.array([0.5, np.nan, 1.5])),
        ([True, False], np.array([True, False])),
        ([True, None], np.array([True, None])),
        ([2**62 + 1, None], np.array([2**62 + 1, None])),
        (["b", "a"], np.array(["b", "a"], dtype=object)),
        (["b", None, "a"], np.array(["b", None, "a"])),
    ],
)
def test_vectors_give_their_values_and_mark_the_missing(kind, values, expected):
    assert_array_equal(host(as_vector(VECTOR_KINDS[kind](values), "y")), expected, strict=True)


def test_other_ways_to_write_a_gap_are_understood():
    assert as_vector(["a", np.nan, pd.NA], "y").tolist() == ["a", None, None]
    assert as_vector(pd.Series(["a", np.nan], dtype=object), "y").tolist() == ["a", None]
    assert_array_equal(as_vector(np.ma.masked_equal([[1, 2]], 2), "y"), [[1, np.nan]])
    days = as_vector(pd.Series(pd.to_datetime(["2020-01-01", None])), "by")
    assert days.astype("M8[D]").tolist() == [datetime.date(2020, 1, 1), None]


@pytest.mark.parametrize("name", ["pandas", "polars", "pyarrow"])
def test_frames_of_targets_keep_two_dimensions(name):
    module = pytest.importorskip(name)
    frame = module.table if name == "pyarrow" else module.DataFrame
    assert as_vector(frame({"a": [1, 2]}), "y").tolist() == [[1], [2]]
    assert as_vector(frame({"a": [1, 2], "b": [0.5, 1.0]}), "y").tolist() == [[1, 0.5], [2, 1]]
    assert as_vector(frame({"a": [1, 2], "b": ["x", None]}), "y").tolist() == [[1, "x"], [2, None]]


def test_vectors_are_not_copied():
    values = numbers()
    for given in (values, Foreign(values), pd.DataFrame(values, copy=False)):
        assert np.shares_memory(as_vector(given, "y"), values)
    assert np.shares_memory(as_vector(pd.Series(values[0], copy=False), "y"), values)


@pytest.mark.parametrize("bad", [3, "name", {1, 2}, [[1], [2, 3]], np.ones((2, 2, 2)), np.array(1)])
def test_errors_about_a_vector_name_the_argument(bad):
    with pytest.raises((TypeError, ValueError), match="sample_weight"):
        as_vector(bad, "sample_weight")
