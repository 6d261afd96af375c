"""Tiny versions of the tests of CatBoost with categories, through the whole CUDA path."""

import pytest

from tests.engines.symmetric import cases
from tests.engines.symmetric import test_counters as counters
from tests.support import engines, reference

# The hashes are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


@pytest.mark.parametrize("name", counters.LAYOUTS)
def test_shuffles_and_exact(name):
    model = cases.unfitted(name, iterations=3, depth=4).fit(*cases.make_data(0, 200))
    X, y = cases.make_data(1, 9, unseen=1)
    counters.assert_equals_loop(model, X, y, "cuda")
    found, expected = (engines.run(model, X, y, at, n_repeats="exact") for at in ("cuda", "cpu"))
    reference.assert_matches(found, (expected.baseline, expected.scores), counters.ROUNDING)
