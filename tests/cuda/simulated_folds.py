"""Folds whose rows are on a GPU."""

from tests.cross_validation import test_cv_importance as folds
from tests.cuda import cupy_double
from tests.cuda.simulated import pytestmark  # noqa: F401


def test_rows_on_a_gpu():
    folds.test_rows_on_a_gpu(cupy_double)
