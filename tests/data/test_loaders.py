"""A DataLoader gives what its tensors give, and training cannot tell that it was read."""

import pickle
import random
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpu_pfi
from gpu_pfi.data.conversion import parts_of

torch = pytest.importorskip("torch")
data = torch.utils.data

N = 50
RANDOM = np.random.default_rng(0)
A, B = torch.tensor(RANDOM.normal(size=(N, 2))).float(), torch.tensor(RANDOM.integers(0, 3, N))
Y = 2 * A[:, 0] + A[:, 1] * B + torch.tensor(RANDOM.normal(size=N)).float()
WEIGHTS = RANDOM.uniform(0.5, 2, N)
Pair = namedtuple("Pair", "a b")
OPTIONS = {"metric": "mse", "n_repeats": 2, "seed": 0}


def model(X):
    a, b = parts_of(X).values() or (X, 1)
    return 2 * a[:, 0] + a[:, 1] * b


def run(X, y=None, function=model, **options):
    return gpu_pfi.permutation_importance(function, X, y, **OPTIONS | options)


def loader(make=lambda a, b, y: (a, b, y), **options):
    return data.DataLoader(list(map(make, A, B, Y)), **{"batch_size": 8} | options)


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make, self.passes = make, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.make())


def stream():
    return data.DataLoader(Stream(lambda: zip(A, B, Y, strict=True)), batch_size=8)


FORMS = {
    "tensor": (lambda a, b, y: (a, y), A),
    "tuple": (lambda a, b, y: ((a, b), y), (A, B)),
    "flat": (lambda a, b, y: (a, b, y), (A, B)),
    "dict": (lambda a, b, y: ({"a": a, "b": b}, y), {"a": A, "b": B}),
    "named tuple": (lambda a, b, y: (Pair(a, b), y), Pair(A, B)),
}


@pytest.mark.parametrize("options", [{}, {"n_samples": 0.5, "sample_weight": WEIGHTS}])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_loader_gives_what_its_tensors_give(form, shuffle, options):
    make, X = FORMS[form]

    def watching(given):
        assert type(given) is type(X)
        assert [p.dtype for p in parts_of(given).values()] == [
            p.dtype for p in parts_of(X).values()
        ]
        return model(given)

    result = run(loader(make, shuffle=shuffle), function=watching, confidence=0.9, **options)
    plain = run(X, Y, confidence=0.9, **options)
    assert result.features == plain.features
    for field in ("scores", "rows", "interval"):
        assert_array_equal(getattr(result, field), getattr(plain, field))


def test_y_may_be_a_key_and_text_stays_text():
    batches = loader(lambda a, b, y: {"y": y, "a": a, "b": str(int(b))})
    result = run(batches, "y", lambda X: model((X["a"], torch.tensor([*map(int, X["b"])]))))
    assert_array_equal(result.scores, run((A, B), Y).scores)


def test_as_many_rows_as_parts_are_still_parts():
    batches = loader(lambda a, b, y: (a[0], a[1], y))
    result = run(batches, function=lambda X: 2 * X[0] + X[1], n_samples=2, n_repeats="exact")
    assert_allclose(result.scores, run(A, Y, n_samples=2, n_repeats="exact").scores)


def test_only_the_rows_that_it_would_give_are_gathered():
    assert run(loader(drop_last=True)).n_rows == 48
    half = loader(sampler=data.SubsetRandomSampler(range(N // 2)))
    assert run(half).baseline == pytest.approx(
        run((A[: N // 2], B[: N // 2]), Y[: N // 2]).baseline
    )
    thinned = loader(collate_fn=lambda rows: data.default_collate(rows[::2]), shuffle=True)
    assert_array_equal(run(thinned).scores, run((A[::2], B[::2]), Y[::2]).scores)


def test_only_sampled_rows_of_an_indexed_data_set_are_loaded():
    loaded = []

    class Noting(data.TensorDataset):
        def __getitem__(self, row):
            loaded.append(row)
            return super().__getitem__(row)

    result = run(data.DataLoader(Noting(A, Y), batch_size=4, shuffle=True), n_samples=10)
    assert loaded == result.rows.tolist()


@pytest.mark.parametrize(("n_samples", "count"), [(10, 10), (0.2, 10), (1000, N), (-1, N)])
def test_a_stream_is_sampled_in_one_pass(n_samples, count):
    batches = stream()
    result = run(batches, n_samples=n_samples)
    rows = np.arange(N) if result.rows is None else result.rows
    assert (len(rows), batches.dataset.passes) == (count, 1)
    assert_array_equal(result.scores, run((A[rows], B[rows]), Y[rows]).scores)


@pytest.mark.parametrize("n_samples", [400, 0.02])
def test_the_sample_of_a_long_stream_is_small_and_fair(n_samples):
    def batches():
        buffer = np.empty((200, 100))
        for start in range(0, 20_000, 200):
            buffer[:] = np.arange(start, start + 200)[:, None]
            yield buffer, buffer[:, 0]

    long = data.DataLoader(Stream(batches), batch_size=None, collate_fn=tuple)
    tracemalloc.start()
    evaluator = gpu_pfi.Evaluator(long, n_samples=n_samples, features=[0], **OPTIONS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 800 / 4
    seen = []
    result = evaluator(lambda X: seen.append(X[:, 1].copy()) or X[:, 0])
    assert_array_equal(seen[-1], result.rows)
    assert result.n_rows == 400
    for place in result.rows // 5000, result.rows % 200 // 50:  # In the stream, and in a batch.
        assert_allclose(np.bincount(place), 100, atol=30)  # The standard deviation is 8.6.


class Noisy(data.TensorDataset):
    def __getitem__(self, row):
        a, y = super().__getitem__(row)
        return a + torch.rand(2) + random.random() + np.random.rand(), y  # noqa: NPY002


class Epochs(data.Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(np.arange(N), self.epoch).tolist())


def generator():
    return torch.Generator().manual_seed(1)


ORDERS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": generator()},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(WEIGHTS, N)},
    "sampler's generator": lambda: {"sampler": data.SubsetRandomSampler(range(N), generator())},
    "counting": lambda: {"sampler": Epochs()},
}


@pytest.mark.parametrize("order", ORDERS)
def test_training_sees_the_same_batches_and_a_seed_repeats_the_result(order):
    def train(evaluate):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
        batches = data.DataLoader(Noisy(A, Y), batch_size=20, **ORDERS[order]())
        seen = [(a, evaluate(batches)) for _ in range(2) for a, _ in batches]
        return torch.cat([a for a, _ in seen]), [result for _, result in seen]

    seen, results = train(lambda batches: run(batches, n_samples=30))
    assert torch.equal(seen, train(lambda batches: None)[0])
    assert_array_equal(results[0].scores, results[2 if order == "counting" else -1].scores)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_persistent_workers_go_on_with_their_epoch():
    batches = loader(batch_size=25, num_workers=1, persistent_workers=True)
    epoch = iter(batches)
    next(epoch)
    assert_array_equal(run(batches).scores, run((A, B), Y).scores)
    assert torch.equal(next(epoch)[0], A[25:])


def test_an_evaluator_gathers_once_and_pickles_its_rows():
    batches = stream()
    evaluator = gpu_pfi.Evaluator(batches, n_samples=20, **OPTIONS)
    first, again = evaluator(model), evaluator(model)
    opened = pickle.loads(pickle.dumps(evaluator))(model)
    assert batches.dataset.passes == 1
    for result in again, opened:
        assert_array_equal(result.scores, first.scores)
        assert_array_equal(result.rows, first.rows)


def test_the_comparisons_and_the_plot_take_a_loader():
    batches, options = loader(shuffle=True), OPTIONS | {"n_samples": 10, "sample_weight": WEIGHTS}
    models = gpu_pfi.compare_models({"one": model}, batches, **options)
    assert_array_equal(models["one"].scores, run((A, B), Y, **options).scores)
    for by in 1, B.numpy():
        groups, rows = gpu_pfi.compare_subgroups(model, batches, by=by, **options), B == 2
        plain = run((A[rows], B[rows]), Y[rows], **options | {"sample_weight": WEIGHTS[rows]})
        assert_array_equal(groups[2].scores, plain.scores)
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    gpu_pfi.plot_permuted(gpu_pfi.Predictor(model, output="value"), batches, feature=0, ax=axes)
    assert len(axes.collections[0].get_offsets()) == N


def padded(rows):
    return torch.zeros(len(rows), 3 + len(rows)), torch.zeros(len(rows))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (loader, {"y": Y}, "y is given, but X is a DataLoader"),
        (loader, {"y": "target"}, "y is given, but X is a DataLoader"),
        (lambda: loader(collate_fn=padded), {}, r"\(8, 11\) in one and \(2, 5\) in another.* pad"),
        (lambda: loader(lambda a, b, y: a), {}, "hold no targets"),
        (lambda: loader(lambda a, b, y: (a,)), {}, "hold no targets"),
        (lambda: loader(lambda a, b, y: {"a": a, "y": y}), {}, r"keys \['a', 'y'\]. Pass y="),
        (lambda: loader(lambda a, b, y: (a, (b, y))), {}, "y is a list with no axis of rows"),
        (lambda: loader(batch_size=None), {}, "with a batch_size"),
        (lambda: loader(collate_fn=lambda rows: (A.T, Y)), {}, "rows the first axis"),
        (lambda: data.DataLoader([]), {}, "gives no rows"),
        (lambda: data.TensorDataset(A, Y), {}, r"Pass DataLoader\(X"),
        (stream, {"sample_weight": WEIGHTS}, "sample_weight cannot be paired"),
        (loader, {"sample_weight": WEIGHTS[1:]}, "has 49 rows but the DataLoader gives 50"),
    ],
)
def test_a_bad_loader_is_named(make, options, message):
    state = torch.get_rng_state()
    with pytest.raises((TypeError, ValueError), match=message):
        run(make(), **options)
    assert torch.equal(torch.get_rng_state(), state)
