"""Tiny versions of the tests of `walk`, through the whole CUDA path."""

import pytest

from tests.engines.forest.test_walk import check_all_kernels

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


@pytest.mark.parametrize(("library", "seed"), [("HistGradientBoosting", 2), ("RandomForest", 3)])
def test_singles_beside_groups(library, seed):
    check_all_kernels(library, seed, "cuda", n_rows=6, n_repeats=2)
