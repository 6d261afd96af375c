"""A few weighted rows that stand in for all of y.

A metric that is a sum over rows asks only for y's labels and their weights, or for its mean and
variance. Bound to a summary that has the same, it finishes sums as if it had seen every row. The
summary of several summaries is that of all their rows.
"""

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.data.targets import RowData, Targets


def join_observed(*parts: RowData) -> RowData:
    """With weights if the first part has them."""
    y = np.concatenate([part.y for part in parts])
    if parts[0].weights is None:
        return RowData(y, None)
    return RowData(y, np.concatenate([part.weights for part in parts]))


def by_label(row_data: RowData) -> RowData:
    """A row for each label, with the weight of all that have it."""
    labels = row_data.labels()
    weights = Targets(row_data, labels, Device()).class_weights
    return RowData(np.repeat(labels[:, None], row_data.y.shape[1], axis=1), weights)


def by_moments(row_data: RowData) -> RowData:
    """Two rows, a standard deviation to either side of the mean."""
    targets = Targets(row_data, None, Device())
    mean, variance = moments(targets.truth, row_data.weights)
    return RowData(
        mean + np.outer([-1, 1], np.sqrt(variance)), np.full(2, targets.total_weight / 2)
    )


def moments(values: HostArray, weights: HostArray | None) -> tuple[HostArray, HostArray]:
    """The mean and variance over the last axis. Rows with no weight at all count equally."""
    weights = weights if weights is not None and weights.any() else None
    # From the first value, so that a constant has a variance of exactly 0.
    mean = values[..., 0] + np.average(values - values[..., :1], axis=-1, weights=weights)
    return mean, np.average((values - mean[..., None]) ** 2, axis=-1, weights=weights)
