"""Tiny versions of the tests of the forest engine, through the whole CUDA path."""

import pytest

from tests.engines import test_launch_limit as limit
from tests.engines import test_out_of_memory as memory
from tests.engines.forest import test_kernels as kernels
from tests.engines.forest import test_merged_groups as merged
from tests.engines.forest.test_merged_groups import merges  # noqa: F401
from tests.engines.forest.test_walk import check_all_kernels
from tests.engines.test_launch_limit import launched_rows  # noqa: F401

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


@pytest.mark.parametrize(("library", "seed"), [("HistGradientBoosting", 2), ("RandomForest", 3)])
def test_singles_beside_groups(library, seed):
    check_all_kernels(library, seed, "cuda", n_rows=6, n_repeats=2)


@pytest.mark.parametrize("kernel", ["trace", "walk"])
def test_merged_groups(kernel, merges):  # noqa: F811
    merged.check(*merged.case("lightgbm", 0, 8), merged.GROUPS, kernel=kernel, device="cuda")
    assert merges and all(merges)


def test_merging_is_chosen(monkeypatch):
    merged.test_a_one_hot_set_in_shallow_trees_is_merged_unasked("cuda", n_rows=6)
    merged.test_combinations_are_numbered_in_order(30, "cuda", monkeypatch)


def test_short_launches(launched_rows, monkeypatch):  # noqa: F811
    limit.test_launches_of_few_rows_give_the_same_scores(2, "cuda", launched_rows, monkeypatch, 7)


def test_a_full_card(monkeypatch):
    memory.test_a_table_that_cannot_be_uploaded_stays_where_it_is("forest", "cuda", monkeypatch)
    memory.test_rows_are_read_in_smaller_pieces_and_then_not_kept(1024, True, "cuda", monkeypatch)


def test_bins():
    kernels.test_bins_count_the_cuts_below_at_every_height_of_search_tree(float, "cuda", n_rows=20)
