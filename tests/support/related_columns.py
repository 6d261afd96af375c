"""A frame of many column types, in which known pairs are related."""

import numpy as np
import pandas as pd

MIXED_GROUPS = [["x", "falling"], ["city", "city code"], ["shop", "rent"], ["date", "age"]]


def mixed_frame(n, seed=0):
    rng = np.random.default_rng(seed)
    x, other, gappy = rng.normal(size=(3, n))
    city, shop, day = rng.integers(12, size=n), rng.integers(6, size=n), rng.integers(900, size=n)
    return pd.DataFrame(
        {
            "id": [f"row {i}" for i in range(n)],
            "x": x,
            "city": [f"city {i}" for i in city],
            "falling": np.where(rng.random(n) < 0.4, np.nan, -np.exp(x)),
            "constant": 1.0,
            "city code": pd.Categorical(rng.permutation(12)[city]),
            "shop": pd.Series([f"shop {i}" for i in shop]).where(rng.random(n) < 0.8),
            "rent": rng.permutation(6)[shop] + 0.1 * rng.normal(size=n),
            "date": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(day, "D"),
            "age": pd.Series(900 - day, dtype="Int64").where(rng.random(n) < 0.9),
            "other": other,
            "gappy": np.where(rng.random(n) < 0.7, np.nan, gappy),
            "empty": np.nan,
            "colour": rng.choice(["red", "green", "blue"], n),
            "flag": rng.random(n) < 0.5,
        }
    )
