"""Code that looks at other rows in ways that a few rows, or unshuffled ones, do not show."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, minmax_scale

import gpu_pfi
from tests.support.reference import assert_matches, loop, score

RUN = {"metric": "mse", "n_repeats": 3, "seed": 0}


def assert_equals_the_loop(model, predict, X, y, tolerance=1e-9):
    expected = loop(lambda X: score("mse", y, predict(X)), X)
    assert_matches(gpu_pfi.permutation_importance(model, X, y, **RUN), expected, tolerance)


@pytest.mark.parametrize("seed", range(4))
def test_scaling_by_extremes_that_only_the_unshuffled_rows_hold(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(300, 1)) + 0.3 * random.normal(size=(300, 3))
    steps = map(FunctionTransformer, [lambda X: X.sum(axis=1, keepdims=True), minmax_scale])
    model = make_pipeline(*steps, LinearRegression()).fit(X, X.sum(axis=1))
    assert_equals_the_loop(model, model.predict, X, X.sum(axis=1))


def test_a_step_that_has_only_transform_is_unknown_code():
    class Ranks:
        def transform(self, X):
            return rankdata(X, axis=0)

    X = np.random.default_rng(0).normal(size=(300, 2))
    last = LinearRegression().fit(Ranks().transform(X), X @ [1, 2])
    model = Pipeline([("ranks", Ranks()), ("last", last)])
    assert_equals_the_loop(model, model.predict, X, X @ [1, 2])


def sorted_levels(n_rows):
    noise = np.random.default_rng(0).normal(size=n_rows)
    return np.c_[np.repeat([1.0, 2, 3, 4], n_rows // 4), noise], noise


def by_the_largest(X):
    return 5 * X[:, 0] / X[:, 0].max() + X[:, 1]


def by_durations(X):
    """Only a shuffle makes a duration negative, and it is then filled with the mean."""
    durations = X[:, 1] - X[:, 0]
    return np.where(durations > 0, durations, np.abs(durations).mean())


@pytest.mark.parametrize("function", [by_the_largest, by_durations])
def test_rows_are_not_cut_into_blocks_to_fit_the_memory(function):
    X, y = sorted_levels(40_000)
    X[:, 1] = X[:, 0] + np.exp(X[:, 1])
    frame, options = pd.DataFrame(X), RUN | {"memory_limit": 4e6}
    gpu_pfi.permutation_importance(lambda X: X[0] + X[1], frame, y, **options)
    with pytest.raises(ValueError, match="bytes is too small"):
        gpu_pfi.permutation_importance(lambda X: function(X.to_numpy()), frame, y, **options)


def test_a_module_that_scales_by_its_batch_gets_all_rows():
    torch = pytest.importorskip("torch")

    class Scaling(torch.nn.Module):
        def forward(self, X):
            return by_the_largest(X)

    X, y = sorted_levels(40_000)
    assert_equals_the_loop(Scaling(), by_the_largest, X.astype(np.float32), y, 1e-5)
