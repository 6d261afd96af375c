"""X as a dict or tuple gives what one array of all its columns gives."""

import pickle
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gpu_pfi
from gpu_pfi.data import as_table
from gpu_pfi.data.conversion import as_array, parts_of
from tests.support.reference import assert_matches, every_donor, loop, score

N = 40
RANDOM = np.random.default_rng(0)
WHOLE = np.c_[RANDOM.integers(-8, 8, (N, 5)) / 4, RANDOM.integers(0, 3, N)]
WEIGHTS = RANDOM.uniform(0.5, 2, N)
NAMES = ["a[0]", "a[1]", "a[2]", "b[0]", "b[1]", "c"]
Inputs = namedtuple("Inputs", "a b c")


def of_whole(X):
    return X[:, 0] * X[:, 3] + 2 * X[:, 1] - X[:, 4] * X[:, 5] + X[:, 2] ** 2


Y = of_whole(WHOLE) + RANDOM.normal(size=N)


def model(X):
    return of_whole(np.column_stack([as_array(part) for part in parts_of(X).values()]))


def arrays():
    a, b, c = WHOLE[:, :3].astype(np.float32), WHOLE[:, 3:5].copy(), WHOLE[:, 5].astype(np.int8)
    return {"a": a, "b": b, "c": c}


def tensors():
    torch = pytest.importorskip("torch")
    a, b, c = map(torch.tensor, arrays().values())
    return {"a": a, "b": b.bfloat16(), "c": c.bfloat16()}


def frames():
    a, b, c = arrays().values()
    return {"a": pd.DataFrame(a), "b": sparse.csr_array(b), "c": pd.Series(c)}


def columnar():
    polars, (a, b, c) = pytest.importorskip("polars"), arrays().values()
    return {"a": polars.DataFrame(a, schema=list("012")), "b": b, "c": polars.Series(c)}


KINDS = {
    "arrays": arrays,
    "tensors": tensors,
    "frames": frames,
    "columnar": columnar,
    "ordered": lambda: OrderedDict(arrays()),
    "user dict": lambda: UserDict(arrays()),
    "named tuple": lambda: Inputs(**frames()),
}


def run(X, function=model, y=Y, **options):
    options = {"metric": "mse", "n_repeats": 3, "seed": 0} | options
    return gpu_pfi.permutation_importance(function, X, y, **options)


def expected(groups=None, weights=None, **options):
    return loop(lambda X: score("mse", Y, of_whole(X), weights=weights), WHOLE, groups, **options)


def kinds(X):
    return type(X), [(type(part), str(getattr(part, "dtype", ""))) for part in parts_of(X).values()]


@pytest.mark.parametrize("batch_size", [None, 100, 16])
@pytest.mark.parametrize("kind", KINDS)
def test_each_part_keeps_its_container_and_dtype(kind, batch_size):
    X = KINDS[kind]()

    def watching(given):
        assert kinds(given) == kinds(X)
        return model(given)

    result = run(X, watching, batch_size=batch_size, sample_weight=WEIGHTS)
    assert result.features == NAMES
    assert_matches(result, expected(weights=WEIGHTS), 1e-12)
    assert_array_equal(model(X), of_whole(WHOLE))


def test_parts_may_lie_on_different_devices(device):
    X = arrays()
    if device == "cuda":
        X["b"] = pytest.importorskip("cupy").asarray(X["b"])

    def on_host(given):
        assert kinds(given) == kinds(X)
        return model({key: getattr(part, "get", part.copy)() for key, part in given.items()})

    assert_matches(run(X, on_host, device=device), expected(), 1e-12)
    exact = run(X, on_host, features={"g": ["b", "c"]}, n_repeats="exact", batch_size=N * N)
    assert_allclose(exact.scores[0], expected([[3, 4, 5]], donors=every_donor(N))[1].mean())


def test_a_key_is_its_whole_part():
    result = run(arrays(), features=["b", "a[1]", "c"])
    assert result.features == ["b", "a[1]", "c"]
    assert_matches(result, expected([[3, 4], [1], [5]]), 1e-12)
    result = run(arrays(), features={"one": "a", "both": ["a[0]", "b", "c"]})
    assert_matches(result, expected([[0, 1, 2], [0, 3, 4, 5]]), 1e-12)


def test_the_keys_of_a_tuple_are_its_positions():
    X = tuple(arrays().values())
    assert run(X).features == ["0[0]", "0[1]", "0[2]", "1[0]", "1[1]", 2]
    assert_matches(run(X, features=[1, "0[2]", 2]), expected([[3, 4], [2], [5]]), 1e-12)
    with pytest.raises(ValueError, match="features names 2"):
        run((WHOLE[:, :3], WHOLE[:, 3:]), features=[2])


@pytest.mark.parametrize("entry", [tuple, list, np.array, pd.Series])
@pytest.mark.parametrize("n_rows", [4, 6, N])
def test_a_tuple_of_rows_is_still_one_array(entry, n_rows):
    rows, y = WHOLE[:n_rows], Y[:n_rows]
    assert_array_equal(
        run(tuple(map(entry, rows)), of_whole, y).scores, run(rows, of_whole, y).scores
    )


@pytest.mark.parametrize("n_rows", [4, N])
def test_a_tuple_of_columns_is_parts(n_rows):
    rows, y = WHOLE[:n_rows], Y[:n_rows]
    assert_array_equal(run(tuple(rows.T), y=y).scores, run(rows, of_whole, y).scores)


@pytest.mark.parametrize(
    "options",
    [
        {"n_samples": 25, "confidence": 0.9, "sample_weight": WEIGHTS},
        {"n_repeats": "exact", "per_row": True},
        {"n_repeats": "exact", "batch_size": 1000},
        {"conditional": True},
    ],
)
@pytest.mark.parametrize("kind", ["arrays", "frames"])
def test_every_option_gives_what_it_gives_on_one_array(kind, options):
    result, plain = run(KINDS[kind](), **options), run(WHOLE, of_whole, **options)
    for field in ("scores", "rows", "interval", "row_importances"):
        if getattr(plain, field) is not None:
            assert_allclose(getattr(result, field), getattr(plain, field), rtol=1e-9, atol=1e-12)


def test_a_model_that_writes_to_its_parts_harms_nothing():
    def writing(X):
        answer = model(X)
        X["a"] *= 2
        del X["c"]
        return answer

    X = arrays()
    assert_matches(run(X, writing), expected(), 1e-12)
    assert_array_equal(model(X), of_whole(WHOLE))


def test_y_and_by_may_name_parts():
    X = {"target": Y} | arrays()
    assert_matches(run(X, y="target"), expected(), 1e-12)
    options = {"metric": "mse", "n_repeats": 3, "seed": 0}
    groups = gpu_pfi.compare_subgroups(model, X, "target", by="c", **options)
    rows = WHOLE[:, 5] == 1
    assert_allclose(groups[1].scores, run(WHOLE[rows], of_whole, Y[rows]).scores)


@pytest.mark.parametrize("kind", ["tensors", "named tuple", "user dict"])
def test_an_evaluator_pickles_its_parts(kind):
    options = {"metric": "mse", "n_samples": 30, "features": ["a", "b[1]", "c"]}
    evaluator = gpu_pfi.Evaluator(KINDS[kind](), Y, **options)
    stored = pickle.dumps(evaluator)
    assert b"gpu_pfi.data" not in stored
    before, after = evaluator(model), pickle.loads(stored)(model)
    assert after.features == ["a", "b[1]", "c"]
    assert_array_equal(before.scores, after.scores)


def test_an_evaluator_sees_a_part_changed_or_replaced(monkeypatch):
    X = arrays()
    evaluator = gpu_pfi.Evaluator(X, Y, metric="mse", n_repeats=3, seed=0)
    for _ in range(2):
        X["b"] = X["b"].copy()
        evaluator(model)
        X["b"][3] += 1
        assert_array_equal(evaluator(model).scores, run(X).scores)
    monkeypatch.delattr("gpu_pfi.evaluator.prepare")
    assert evaluator(model).baseline > 0


def test_a_mixed_table_takes_each_cell_from_its_own_donor():
    rows, columns = np.array([7, 0, 7]), np.array([5, 0, 2])
    donors, wanted = RANDOM.integers(N, size=(3, 3)), WHOLE[rows]
    wanted[:, columns] = WHOLE[donors, columns]
    with as_table(frames()).mixed(rows, columns, donors).stack(slice(0, 3)).swapped([]) as X:
        assert kinds(X) == kinds(frames())
        assert_array_equal(model(X), of_whole(wanted))


def test_related_columns_are_found_across_parts():
    X = {"a": WHOLE[:, :2], "twice": 2 * WHOLE[:, 1], "level": pd.Series(list("uv") * 20)}
    assert list(gpu_pfi.correlated_groups(X)) == ["a[0]", "a[1] + twice", "level"]


def test_a_shuffle_of_a_part_is_plotted():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    told = gpu_pfi.Predictor(model, output="value")
    drawn = gpu_pfi.plot_permuted(told, arrays(), Y, "b", seed=0, ax=figure.subplots())
    told = gpu_pfi.Predictor(of_whole, output="value")
    plain = gpu_pfi.plot_permuted(told, WHOLE, Y, [3, 4], seed=0, ax=figure.subplots())
    assert drawn.collections
    for ours, theirs in zip(drawn.collections, plain.collections, strict=True):
        assert_allclose(ours.get_offsets(), theirs.get_offsets())


BACKWARDS = pd.Series(Y, index=np.arange(N)[::-1])


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ({"a": WHOLE, "b": Y[1:]}, {}, "differ in their numbers of rows: {'a': 40, 'b': 39}"),
        ((WHOLE, WHOLE[2:]), {}, "differ in their numbers of rows: {0: 40, 1: 38}"),
        (((1, 2), (1, 2, 3)), {"y": [1, 2]}, "rows of X differ in length"),
        (tuple(WHOLE), {"y": Y[1:]}, "y has 39 rows but X has 40"),
        ({"a": WHOLE, "mask": None}, {}, "Part 'mask' of X is a NoneType"),
        ({"a": WHOLE, "more": {"b": Y}}, {}, "Part 'more' of X is a dict"),
        ({"a": np.ma.masked_equal(WHOLE, 0)}, {}, "Part 'a' of X .* masked"),
        ({"a": WHOLE, "a[0]": Y}, {}, r"duplicated column names: \['a\[0\]'\]"),
        ({"a": pd.DataFrame(WHOLE), "b": BACKWARDS}, {}, r"X\['b'\] has the same index labels"),
        (frames(), {"y": BACKWARDS}, r"y has the same index labels as X\['a'\]"),
        (arrays(), {"features": ["aa"]}, "features names 'aa'.*Did you mean 'a'"),
        (arrays(), {"features": ["a", "a"]}, "lists 'a' twice"),
        (arrays(), {"features": {"g": np.s_[1:]}}, "region, which needs X to be one array"),
        (arrays(), {"y": "a"}, "part of X with 3 columns"),
        (Inputs(**arrays()), {"y": "c"}, "Pass y apart from X"),
        ({"a": WHOLE.reshape(N, 2, 3)}, {"conditional": True}, "each part of X to have two"),
    ],
)
def test_bad_parts_are_named(X, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(X, lambda X: Y, **options)
