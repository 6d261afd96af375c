"""Tiny versions of the tests of offsets and out-of-bag importance, through the whole CUDA path."""

import pytest

from tests import test_out_of_bag as bags
from tests.engines import test_offsets as offsets
from tests.support import reference

# CatBoost's hashes are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


@pytest.mark.parametrize(
    ("name", "engine"),
    [("xgboost-value", "forest"), ("catboost-symmetric", "forest"), ("xgboost-classes", "stacked")],
)
def test_offsets(name, engine):
    case = offsets.rows_of(offsets.fitted(name), slice(6))
    result = offsets.run(case, device="cuda", engine=engine)
    reference.assert_matches(result, offsets.loop(case), offsets.ROUNDING)


def test_out_of_bag():
    case = bags.fitted("forest", n_rows=8, n_trees=5)
    result = bags.run(*case, device="cuda", engine="forest")
    rows = slice(None) if result.rows is None else result.rows
    reference.assert_matches(result, bags.loop(*case, rows), bags.ROUNDING)


def test_out_of_bag_labels():
    case = bags.fitted("balanced", n_rows=8, n_trees=2)
    found, expected = (bags.run(*case, metric="accuracy", device=at) for at in ("cuda", "cpu"))
    assert found.engine == "forest" and found.scores.tolist() == expected.scores.tolist()
