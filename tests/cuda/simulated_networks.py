"""Tiny versions of the network engine's tests, through the whole CUDA path."""

import numpy as np
import pytest

import gpu_pfi
from tests.engines.networks import test_perceptrons as perceptrons
from tests.support import reference
from tests.support.engines import run

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


@pytest.mark.parametrize(("activation", "dtype"), [("relu", np.float32), ("tanh", np.float64)])
def test_regressors(activation, dtype):
    perceptrons.test_regressors_equal_the_loop((24, 19), activation, dtype, "cuda", n_rows=21)


def test_classifiers():
    perceptrons.test_classifiers_equal_the_loop((24,), 3, "logloss", "cuda")


def test_a_pipeline():
    perceptrons.test_a_pipeline_of_scalers_and_one_hot_columns_equals_the_loop("cuda")


def test_a_torch_module_of_dense_layers():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    X, y = perceptrons.rows(21, 4, np.float32)
    case = gpu_pfi.Predictor(model, output="logit"), X, y > 0
    ours = run(*case, "cuda", metric="logloss", engine="network")
    theirs = run(*case, "cpu", metric="logloss", engine="stacked")
    reference.assert_matches(ours, (theirs.baseline, theirs.scores), 1e-6)
