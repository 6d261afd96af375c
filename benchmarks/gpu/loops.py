"""The loops that a careful user would write by hand.

The data and the donors are on the device already, one column is swapped in place, the metric is
reduced on the device, and the host waits for the scores only once, at the end.
"""

from collections.abc import Callable, Iterable
from typing import Any

import cupy

from gpu_pfi.backend.arrays import Array, HostArray, to_host


def cupy_mse(y: Array) -> Callable[[Array], Array]:
    return lambda predictions: cupy.square(predictions - y).mean(dtype=cupy.float64)


def cupy_auc(y: Array) -> Callable[[Array], Array]:
    """Counts ordered pairs, ties as halves, from a sort of each class."""
    positives, negatives = cupy.flatnonzero(y == 1), cupy.flatnonzero(y == 0)

    def auc(predictions: Array) -> Array:
        high, low = cupy.sort(predictions[positives]), cupy.sort(predictions[negatives])
        below = cupy.searchsorted(low, high, "left") + cupy.searchsorted(low, high, "right")
        return below.sum() / (2.0 * len(high) * len(low))

    return auc


def cupy_loop(
    score: Callable[[Array], Array], X: Array, donors: Array, features: Iterable[int]
) -> HostArray:
    """Scores shaped (features, repeats). X is as it was afterwards."""
    scores = []
    for feature in features:
        column = X[:, feature].copy()
        try:
            for rows in donors:
                X[:, feature] = column[rows]
                scores.append(score(X))
        finally:
            X[:, feature] = column
    return to_host(cupy.stack(scores)).reshape(-1, len(donors))


def torch_loop(network: Any, X: Any, y: Any, donors: Any) -> tuple[float, HostArray]:
    """The baseline MSE, and the MSE of every feature and repeat."""
    import torch

    def score() -> Any:
        return torch.nn.functional.mse_loss(network(X)[:, 0], y)

    with torch.inference_mode():
        scores = [score()]
        for feature in range(X.shape[1]):
            column = X[:, feature].clone()
            for shuffled in column[donors]:
                X[:, feature] = shuffled
                scores.append(score())
            X[:, feature] = column
        on_host = torch.stack(scores).cpu().numpy()
    return float(on_host[0]), on_host[1:].reshape(-1, len(donors))
