"""A few weighted rows that stand in for all of y.

A metric that is a sum over rows asks only for y's labels and their weights, or for its mean and
variance. Bound to a summary that has the same, it finishes sums as if it had seen every row. The
summary of several summaries is that of all their rows.
"""

from dataclasses import replace

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.data.targets import RowData, Targets


def by_label(row_data: RowData) -> RowData:
    """A row for each label, with the weight of all that have it."""
    labels = row_data.labels()
    weights = Targets(row_data, labels, Device()).class_weights
    return replace(row_data, y=labels[:, None].repeat(row_data.y.shape[1], 1), weights=weights)


def by_moments(row_data: RowData) -> RowData:
    targets = Targets(row_data, None, Device())
    values = two_points(targets.truth, row_data.weights)
    weights = np.full(2, targets.total_weight / 2)
    return replace(row_data, y=values.T, weights=weights, n_stand_ins=2)


def two_points(values: HostArray, weights: HostArray | None) -> HostArray:
    """In place of the last axis, two values with its mean and variance.

    Rows with no weight at all count equally.
    """
    weights = weights if weights is not None and weights.any() else None
    # The mean is taken from the first value, so that a constant has a variance of exactly 0.
    mean = values[..., 0] + np.average(values - values[..., :1], axis=-1, weights=weights)
    variance = np.average((values - mean[..., None]) ** 2, axis=-1, weights=weights)
    return np.asarray(mean[..., None] + np.sqrt(variance)[..., None] * [-1, 1])
