"""Users' own losses, several labels and fixed batches, through the CUDA path."""

import numpy as np
import pytest

from tests.engines.stacked import test_call_shapes as shapes
from tests.metrics import test_own_losses as losses

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


def test_a_loss_for_each_row():
    losses.test_a_loss_for_each_row_is_as_the_built_in_one(losses.shaped(), 2, "cuda")
    losses.test_a_loss_for_each_row_of_a_classifier([3, 7], "cuda")
    losses.test_nan_masks_targets_of_three_dimensions_under_the_users_loss(True, "cuda")


def test_several_labels():
    losses.test_several_labels_at_once("logit", 2, "cuda", ["brier", "auc", "f1"])


def test_a_torch_loss():
    torch = pytest.importorskip("torch")
    losses.test_a_torch_loss_scores_as_it_does_on_all_rows("steps", "mean", torch, "cuda")
    losses.test_an_unknown_loss_gets_all_rows_and_is_not_changed(torch, "cuda")


def test_a_fixed_batch_of_rows_on_the_gpu():
    shapes.test_every_call_has_batch_size_rows(9, 64, 7, np.asarray, "cuda")
