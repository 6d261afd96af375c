"""`n_repeats="exact"` by brute force: every row paired with every donor."""

import numpy as np
import pandas as pd

import gpu_pfi
from tests.support import reference

ROUNDING = 1e-6


def brute_force(model, X, y, groups, metrics, weights):
    """For each metric, its score on all the pairs of a row and a donor, taken as one data set."""
    n_rows = X.shape[0]
    rows, donors = np.tile(np.arange(n_rows), n_rows), reference.every_donor(n_rows).ravel()
    pairs = X.iloc[rows].reset_index(drop=True) if isinstance(X, pd.DataFrame) else X[rows]
    y, weights = y[rows], None if weights is None else weights[rows]
    tables = [reference.shuffled(pairs, group, donors) for group in [[], *groups]]
    for metric in metrics:
        baseline, *scores = [reference.model_score(model, X, y, metric, weights) for X in tables]
        yield baseline, np.array(scores)[:, None]


def check_exact(model, X, y, groups, metrics, weighted, engine, device, tolerance=ROUNDING):
    weights = np.arange(len(y)) % 4 / 2 if weighted else None
    results = gpu_pfi.permutation_importance(
        model,
        X,
        y,
        metric=metrics,
        n_repeats="exact",
        features=dict(enumerate(groups)),
        sample_weight=weights,
        engine=engine,
        device=device,
    )
    expected = brute_force(model, X, y, groups, metrics, weights)
    for result, wanted in zip(results.values(), expected, strict=True):
        assert result.exact
        assert result.scores.shape == (len(groups), 1)
        reference.assert_matches(result, wanted, tolerance)
