"""Early stopping through the whole CUDA path."""

from tests.cuda.simulated import pytestmark  # noqa: F401
from tests.execution import test_stopping as stopping


def test_rounds_equal_the_loop():
    stopping.test_each_feature_equals_the_loop_on_its_own_rows("linear", "cuda", 400, 50)
