"""Tiny versions of the tests of pruned trees and binned rows, through the whole CUDA path."""

import pytest

from tests.engines.forest.test_binned_rows import check_on_bins
from tests.engines.forest.test_narrow import check_sweeps

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


@pytest.mark.parametrize(("seed", "kernel"), [(0, "trace"), (1, "walk")])
def test_sweeps(seed, kernel):
    check_sweeps("RandomForest", seed, "cuda", 8, [kernel])


def test_on_bins():
    check_on_bins("cuda", 6)
