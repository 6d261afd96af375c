"""Deviances, NDCG, the C-index and several labels, through the CUDA path."""

import pytest

from tests.cuda.simulated import pytestmark  # noqa: F401
from tests.metrics import test_deviances as deviances
from tests.metrics import test_multilabel as multilabel
from tests.metrics import test_orders as orders


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie@-1", "pinball@0.9"])
def test_deviances(name):
    deviances.test_each_equals_scikit_learn_with_weights_and_has_intervals(name, "cuda")


@pytest.mark.parametrize("weights", [None, orders.WEIGHTS])
def test_orders(weights):
    orders.test_ndcg_equals_scikit_learn_with_ties_in_scattered_queries(4, weights, "cuda")
    orders.test_the_c_index_equals_a_count_of_pairs_with_ties("time", weights, "cuda")


def test_each_row():
    orders.test_a_rows_importance_is_its_part_in_the_discordant_pairs("cuda")
    orders.test_a_querys_rows_share_its_change_and_its_interval_counts_queries("cuda")


def test_several_labels():
    multilabel.test_each_model_equals_the_loop("outputs", "cuda")
