"""Tiny versions of the tests of pipelines' steps, through the whole CUDA path."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from tests.engines.test_model_families import check_case
from tests.support.pipeline_cases import dense, fitted, tree

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")

PRODUCT = FunctionTransformer(lambda X: np.c_[X, X[:, 0] * X[:, 2]])


@pytest.mark.parametrize(
    ("steps", "engine"),
    [
        ([PCA(2), Ridge()], "linear"),
        ([PRODUCT, StandardScaler(), Ridge()], "linear"),
        ([PRODUCT, tree().set_params(max_depth=3)], "forest"),
    ],
)
def test_steps(steps, engine):
    model, X, y = fitted(make_pipeline(*steps), 0, dense)
    check_case(model, X[:6], y[:6], engine, "cuda")
