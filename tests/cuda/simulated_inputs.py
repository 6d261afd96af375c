"""Parts and regions on the CUDA path, in the simulator. Run it as `simulated.py` is run."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpu_pfi
from tests.cuda import cupy_double as cupy

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")

CUBE = np.random.default_rng(0).integers(0, 3, (6, 2, 3)).astype(float)
WEIGHTS, Y = np.arange(1.0, 7), np.arange(6.0)


def model(X):
    cube = X["cube"] if isinstance(X, dict) else X
    xp = cupy if isinstance(cube, cupy.ndarray) else np
    extra = xp.asarray(X["age"]) if isinstance(X, dict) else 0
    return cube.reshape(-1, 6) @ xp.asarray(WEIGHTS) + extra


@pytest.mark.parametrize("repeats", [{"n_repeats": 2}, {"n_repeats": "exact", "batch_size": 12}])
@pytest.mark.parametrize("in_dict", [False, True])
def test_parts_and_regions_equal_the_cpu(in_dict, repeats):
    features = {"both": ["cube[1]", "age"], "whole": "cube"}
    if not in_dict:
        features = {"top": np.s_[:1, 1:], "mask": np.eye(2, 3) > 0, "second": 1}
    options = {"metric": "mse", "seed": 0, "axis": 1, "features": features} | repeats

    def run(cube, device):
        X = {"age": Y**2, "cube": cube} if in_dict else cube
        return gpu_pfi.permutation_importance(model, X, Y, device=device, **options)

    result = run(cupy.asarray(CUBE), "cuda")
    assert result.device == "cuda:0"
    assert_allclose(result.scores, run(CUBE, "cpu").scores)
