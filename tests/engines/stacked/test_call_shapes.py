"""With `batch_size` every call has one shape. Without it, a network's activations decide."""

import numpy as np
import pandas as pd
import pytest

import gpu_pfi
from tests.support.paths import taking
from tests.support.reference import assert_matches, every_donor, loop


def case(n_rows):
    random = np.random.default_rng(n_rows)
    X = np.c_[random.normal(size=(n_rows, 2)), random.integers(2, size=n_rows)]
    return X, formula(X) + random.normal(size=n_rows) > 0


def formula(X):
    X = getattr(X, "values", X)
    return X[:, 0] * X[:, 1] + 2 * X[:, 2] - 1


def brier(logits, y):
    return np.mean((1 / (1 + np.exp(-logits)) - y) ** 2)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("n_repeats", [7, "exact"])
@pytest.mark.parametrize(("n_rows", "size"), [(33, 64), (64, 64), (70, 32), (20, 1000)])
def test_every_call_has_batch_size_rows(n_rows, size, n_repeats, container, device):
    (X, y), shapes = case(n_rows), set()

    def function(X):
        shapes.add(X.shape)
        return formula(X)

    model = gpu_pfi.Predictor(function, output="logit")
    options = {"metric": "brier", "n_repeats": n_repeats, "seed": 0, "confidence": 0.9}
    with taking("any"):
        result = gpu_pfi.permutation_importance(
            model, container(X), y, batch_size=size, device=device, **options
        )
    assert shapes == {(size, 3)}
    donors = every_donor(n_rows) if n_repeats == "exact" else None
    baseline, scores = loop(lambda X: brier(formula(X), y), X, n_repeats=7, donors=donors)
    scores = scores.mean(axis=1, keepdims=True) if n_repeats == "exact" else scores
    assert_matches(result, (baseline, scores), 1e-12)


def test_code_that_reads_the_index_gets_stretches_of_one_length():
    (X, y), shapes = case(70), set()
    frame = pd.DataFrame(X, index=np.arange(70) * 3 + 5)

    def function(X):
        shapes.add(X.shape)
        return formula(X) * (X.index.to_numpy() % 4)

    with taking("blocks"):
        result = gpu_pfi.permutation_importance(
            function, frame, y, metric="mse", n_repeats=3, seed=0, batch_size=32
        )
    assert shapes == {(32, 3)}
    assert_matches(result, loop(lambda X: np.mean((function(X) - y) ** 2), frame), 1e-12)


@pytest.mark.parametrize(("width", "fewest", "most"), [(2, 2000, 20_000), (4096, 16, 300)])
def test_a_networks_batches_suit_its_activations(width, fewest, most, monkeypatch):
    torch, (X, y), sizes = pytest.importorskip("torch"), case(600), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    class Widening(torch.nn.Module):
        def forward(self, x):
            sizes.append(len(x))
            return formula(x.numpy()) + (x[:, :1] * torch.zeros(width)).sum(1).numpy()

    with taking("any"):
        result = gpu_pfi.permutation_importance(
            Widening(), X, y, metric="mse", n_repeats=3, seed=0, engine="stacked"
        )
    assert fewest <= max(sizes) <= most
    assert_matches(result, loop(lambda X: np.mean((formula(X) - y) ** 2), X), 1e-12)


def test_rounds_of_any_size_have_one_shape():
    (X, y), shapes = case(400), set()

    def function(X):
        shapes.add(X.shape)
        return formula(X)

    options = {"metric": "mse", "n_repeats": 4, "seed": 0, "time_limit": 600}
    gpu_pfi.permutation_importance(function, X, y, batch_size=8192, **options)
    assert shapes == {(8192, 3)}
