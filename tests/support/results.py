"""Results made from given scores, with no model."""

import numpy as np

from gpu_pfi.results import Result

KINDS = ["difference", "ratio", "absolute"]


def make_result(scores, features=None, **fields):
    scores = np.asarray(scores, dtype=float)
    defaults = {
        "features": features or [f"x{position}" for position in range(len(scores))],
        "metric": "mse",
        "greater_is_better": False,
        "best": 0.0,
        "baseline": 2.0,
        "exact": False,
        "n_rows": 1234,
        "seed": 7,
        "device": "cpu",
        "engine": "forest",
    }
    return Result(scores=scores, **defaults | fields)


def make_auc(scores, features=None, **fields):
    auc = {"metric": "auc", "greater_is_better": True, "best": 1.0, "baseline": 0.8}
    return make_result(scores, features, **auc | fields)


def make_withheld(n_features=2):
    interval = np.array([[0.5, 1.5], *[[np.nan, np.nan]] * (n_features - 1)])
    reasons = {f"x{position}": "Too <few> rows." for position in range(1, n_features)}
    scores = [[3, 3]] + [[2, 3]] * (n_features - 1)
    return make_result(scores, interval=interval, confidence=0.95, interval_reasons=reasons)


def random_scores(features, repeats=5):
    return np.random.default_rng(0).uniform(0.5, 0.95, (features, repeats))
