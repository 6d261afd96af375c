"""Generated data in which every feature matters, so that trees grow full and use them all.

A shortcut that skips unused features or shallow leaves gains nothing here.
"""

from typing import Any

import numpy as np
import pandas as pd

from gpu_pfi.backend.arrays import Array, HostArray, namespace

NOISE = 0.3


def signal(X: Array) -> Array:
    """Slopes, waves and interactions of slowly falling weight, on either device; variance 1."""
    xp = namespace(X)
    n_features = X.shape[1]
    total = xp.zeros(len(X), dtype=X.dtype)
    for position in range(n_features):
        own, neighbour = X[:, position], X[:, (position + 1) % n_features]
        total += (own + xp.sin(2 * own) + 0.5 * own * neighbour) * (1 + position) ** -0.3
    return (total - total.mean()) / total.std()


def regression(rows: int, features: int) -> tuple[HostArray, HostArray]:
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, features), dtype=np.float32)
    return X, signal(X) + NOISE * random.standard_normal(rows)


def two_classes(rows: int, features: int) -> tuple[HostArray, HostArray]:
    X, y = regression(rows, features)
    return X, (y > 0).astype(int)


def three_classes(rows: int, features: int) -> tuple[HostArray, HostArray]:
    X, y = regression(rows, features)
    return X, np.digitize(y, [-0.5, 0.5])


def three_targets(rows: int, features: int) -> tuple[HostArray, HostArray]:
    X, y = regression(rows, features)
    return X, np.column_stack([y, signal(X[:, ::-1]), signal(-X)])


def positive_target(rows: int, features: int) -> tuple[HostArray, HostArray]:
    X, y = regression(rows, features)
    return X, np.exp(y / 2)


def many_classes(rows: int, features: int) -> tuple[HostArray, HostArray]:
    """26 overlapping clouds of equal size."""
    random = np.random.default_rng(0)
    y = np.arange(rows) % 26
    X = random.standard_normal((26, features))[y] + 1.5 * random.standard_normal((rows, features))
    return X.astype(np.float32), y


def zeros_and_ones(rows: int, features: int) -> tuple[HostArray, HostArray]:
    X, y = regression(rows, features)
    return (X > 0).astype(np.float32), y


def numeric_frame(rows: int, features: int) -> tuple[pd.DataFrame, HostArray]:
    X, y = regression(rows, features)
    return as_frame(X), y


def mixed_frame(rows: int, features: int) -> tuple[pd.DataFrame, HostArray]:
    """In every seven columns: two of categories, one of integers, one with gaps, three plain."""
    X, y = regression(rows, features)
    random = np.random.default_rng(1)
    columns: dict[str, Any] = {}
    for position, values in enumerate(X.T.astype(np.float64)):
        if position % 7 in (1, 4):
            levels = random.integers(3, 20)
            bins = np.digitize(values, np.linspace(-1.5, 1.5, levels - 1))
            names = [f"level {level}" for level in range(levels)]
            column = pd.Categorical.from_codes(random.permutation(levels)[bins], names)
        elif position % 7 == 2:
            column = np.round(40 + 10 * values).astype(np.int64)
        elif position % 7 == 3:
            column = np.where(random.random(rows) < 0.1, np.nan, values)
        else:
            column = values
        columns[f"x{position}"] = column
    return pd.DataFrame(columns), y


def as_frame(X: Any) -> pd.DataFrame:
    return X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).add_prefix("x")
