"""What the stacked engine saves on a model whose classes it knows."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR

from tests.support import reference
from tests.support.engines import run, squared_errors
from tests.support.paths import calls_of, taking

N_ROWS, N_REPEATS = 400, 12
N_PASSES = 1 + 3 * N_REPEATS
"""The plain loop predicts all rows this many times."""


def case(model, n_values=None):
    rng = np.random.default_rng(0)
    X = rng.integers(n_values, size=(N_ROWS, 3)) if n_values else rng.normal(size=(N_ROWS, 3))
    y = X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=N_ROWS)
    return model.fit(X[:60], y[:60]), X, y


def rows_given(kind, method, model, X, y):
    """The rows in each call of the method, in a run that equals the loop."""
    with taking("any"), calls_of(kind, method) as calls:
        result = run(model, X, y, "cpu", n_repeats=N_REPEATS, n_jobs=1, engine="stacked")
    reference.assert_matches(result, squared_errors(model, X, y, None, N_REPEATS), 1e-12)
    return [given.shape[0] for _, given in calls]


def test_shuffles_are_stacked_into_few_calls():
    sizes = rows_given(SVR, "predict", *case(SVR()))
    assert sum(sizes) == N_PASSES * N_ROWS
    assert len(sizes) < N_PASSES / 4


@pytest.mark.parametrize("n_values", [2, 3])
def test_rows_that_keep_or_repeat_a_value_are_skipped(n_values):
    sizes = rows_given(SVR, "predict", *case(SVR(), n_values))
    assert sum(sizes) <= (1 + 3 * (n_values - 1)) * N_ROWS


@pytest.mark.parametrize(("step", "n_values"), [(StandardScaler, None), (OneHotEncoder, 5)])
def test_a_pipeline_is_stacked_after_its_transform(step, n_values):
    sizes = rows_given(step, "transform", *case(make_pipeline(step(), SVR()), n_values))
    # The rows are transformed once, and the checks of the split take a few times as many.
    assert sum(sizes) < 8 * N_ROWS
