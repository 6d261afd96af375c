"""Modules that keep state in tensors, pack their inputs, or are scored by a loss function."""

import copy
from functools import partial

import numpy as np
import pytest

from tests.support import reference
from tests.support.engines import run

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

RANDOM = np.random.default_rng(0)
X, CODES = RANDOM.normal(size=(40, 3)).astype(np.float32), RANDOM.integers(4, size=40)
Y = X[:, 0] + CODES


class Two(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embedding, self.last = nn.Embedding(4, 2, **options), nn.Linear(5, 1)

    def forward(self, numbers, codes):
        return self.last(torch.cat([numbers, self.embedding(codes)], 1))


class Packed(Two):
    def forward(self, inputs):
        return super().forward(*inputs)


class Watching(Two):
    """As an observer of quantisation does, it notes its inputs in eval mode too."""

    def __init__(self):
        super().__init__(max_norm=0.1)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("largest", torch.zeros(3))
        self.register_buffer("unset", torch.tensor(torch.nan).expand(2))
        self.register_buffer("absent", None)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.is_cached = False

    def forward(self, numbers, codes):
        self.calls += 1
        self.largest = self.largest.maximum(numbers.amax(0))
        if not self.is_cached:
            self.cache += 1
            self.is_cached = True
        return super().forward(numbers, codes) * self.cache


def loop(model):
    def error(X):
        with torch.no_grad():
            made = Two.forward(model, torch.tensor(X[:, :3]).float(), torch.tensor(X[:, 3]).long())
        return np.mean((made[:, 0].numpy() - Y) ** 2)

    return reference.loop(error, np.column_stack([X, CODES]))


@pytest.mark.parametrize("in_function", [False, True])
def test_tensors_that_a_call_changes_are_put_back(in_function):
    model = Watching()
    before, buffers = copy.deepcopy(model.state_dict()), [model.calls, model.largest]
    given = (lambda X: model(*map(torch.tensor, X)).detach()) if in_function else model
    result = run(given, (X, CODES), Y, "cpu")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert model.calls is buffers[0] and model.largest is buffers[1]
    assert model.is_cached and model.cache == 1
    reference.assert_matches(result, loop(model), 1e-5)


def test_buffers_that_cannot_be_copied_are_left_alone():
    model = Two()
    model.register_buffer("packed", torch.empty(2, dtype=torch.uint4))
    model.register_buffer("edges", torch.eye(2).to_sparse())
    reference.assert_matches(run(model, (X, CODES), Y, "cpu"), loop(model), 1e-5)


@pytest.mark.parametrize("kind", [Two, Packed])
@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_inputs_may_be_one_argument_and_codes_may_be_narrow(kind, dtype):
    model = kind()
    reference.assert_matches(run(model, (X, CODES.astype(dtype)), Y, "cpu"), loop(model), 1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": X, "codes": CODES}, r"keys \['x', 'codes'\], but the model takes \['numbers', "),
        ((X, CODES, CODES), "3 parts, but"),
        ([X, CODES], r"pass tuple\(X\)"),
    ],
)
def test_parts_that_do_not_fit_are_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(Two(), given, Y, "cpu")


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (F.smooth_l1_loss, X),
        (F.binary_cross_entropy_with_logits, (X > 0).astype(np.float32)),
        (partial(F.cross_entropy, ignore_index=3, label_smoothing=0.2), CODES),
    ],
)
def test_a_loss_function_is_a_metric(loss, y):
    model = nn.Linear(3, 3).requires_grad_(False)
    result = run(model, X, y, "cpu", metric=loss, confidence=0.9)
    expected = reference.loop(lambda X: float(loss(model(torch.tensor(X)), torch.tensor(y))), X)
    reference.assert_matches(result, expected, 1e-6)
    assert np.isfinite(result.interval).all()


def test_the_class_of_a_loss_is_refused():
    with pytest.raises(TypeError, match=r"Pass MSELoss\(\)"):
        run(nn.Linear(3, 1), X, Y, "cpu", metric=nn.MSELoss)
