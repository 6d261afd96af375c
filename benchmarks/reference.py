"""What the CPU jobs are held against: scikit-learn or a bare loop for time, and a plain loop
for answers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.inspection import permutation_importance
from sklearn.metrics import get_scorer

import gpu_pfi
from benchmarks import networks
from benchmarks.case import REPEATS, SEED, Case
from benchmarks.measure import median_seconds, timed
from gpu_pfi.backend.arrays import HostArray

TRIAL_REPEATS = 1
SLOW_SECONDS = 3
BATCH_SIZES = 128, 512, 2048, 1 << 30


class Timing(NamedTuple):
    seconds: float
    n_jobs: int
    scaled: bool

    importances: HostArray
    """Of the first `TRIAL_REPEATS` repeats."""


def time_sklearn(case: Case) -> Timing:
    """The faster of scikit-learn on one worker and on all."""
    return min((_time_with(case, n_jobs) for n_jobs in (1, -1)), key=lambda run: run.seconds)


def _time_with(case: Case, n_jobs: int) -> Timing:
    call = partial(
        permutation_importance, case.model, case.X, case.y, n_jobs=n_jobs, random_state=SEED
    )
    unscored = partial(call, scoring=lambda model, X, y: 0.0)
    unscored(n_repeats=1)  # starts the workers and has them import the model's library
    trial_seconds, trial = timed(partial(call, scoring=case.scorer, n_repeats=TRIAL_REPEATS))
    if trial_seconds * REPEATS / TRIAL_REPEATS < SLOW_SECONDS:
        seconds = median_seconds(partial(call, scoring=case.scorer, n_repeats=REPEATS), patience=5)
        return Timing(seconds, n_jobs, False, trial.importances)

    # Copying the data and sending it to workers does not grow with the repeats. So everything but
    # scoring is measured at full length, and scoring alone is scaled, by its number of calls.
    scoring_seconds = trial_seconds - timed(partial(unscored, n_repeats=TRIAL_REPEATS))[0]
    features = case.X.shape[1]
    growth = (1 + features * REPEATS) / (1 + features * TRIAL_REPEATS)
    seconds = timed(partial(unscored, n_repeats=REPEATS))[0] + max(scoring_seconds, 0) * growth
    return Timing(seconds, n_jobs, True, trial.importances)


def time_loop(case: Case) -> float:
    """A loop that swaps a column of an array in place, predicts and scores.

    One repeat of up to nine features is timed and multiplied up. A torch module gets the best of
    `BATCH_SIZES`.
    """
    X, donors = case.X.copy(), gpu_pfi.permutations(len(case.X), 1, SEED)[0]
    features = range(min(X.shape[1], 9))

    def loop(score: Callable[[Any], float]) -> None:
        for feature in features:
            column = X[:, feature].copy()
            X[:, feature] = column[donors]
            score(X)
            X[:, feature] = column

    sizes = BATCH_SIZES[-1:] if hasattr(case.model, "predict") else BATCH_SIZES
    loops = [partial(loop, _scoring(case, size)) for size in sizes]
    seconds = min(median_seconds(each, runs=3, least=0.5, patience=3) for each in loops)
    return seconds / len(features) * (1 + int(X.shape[1]) * REPEATS)


def predicting(case: Case, batch_size: int = BATCH_SIZES[-1]) -> Callable[[Any], Any]:
    """The model's own method for the job's metric."""
    methods = ["predict_proba", "decision_function"] * (case.metric in ("auc", "logloss"))
    for method in *methods, "predict":
        if hasattr(case.model, method):
            return partial(getattr(case.model, method))
    return partial(networks.predict, case.model, batch_size)


def _scoring(case: Case, batch_size: int = BATCH_SIZES[-1]) -> Callable[[Any], float]:
    """As scikit-learn's scorers, it is larger for better predictions."""
    if case.metric != "mse":
        return lambda X: float(get_scorer(case.scorer)(case.model, X, case.y))
    predict = predicting(case, batch_size)
    return lambda X: -float(np.mean((predict(X) - case.y) ** 2))


def error_against_loop(case: Case, result: gpu_pfi.Result) -> float:
    """Redo the first and last repeat of the most, the median and the least important feature."""
    features = np.argsort(result.importances_mean)[[-1, len(result.features) // 2, 0]]
    donors = gpu_pfi.permutations(len(case.X), result.scores.shape[1], result.seed)[[0, -1]]
    score = _scoring(case)
    baseline = score(case.X)
    expected = [
        [baseline - score(_shuffled(case.X, feature, rows)) for rows in donors]
        for feature in features
    ]
    return relative_error(result.importances[features][:, [0, -1]], np.array(expected), baseline)


def relative_error(importances: HostArray, expected: HostArray, baseline: float) -> float:
    """The largest gap, as a share of the scores' size, which is what rounding goes by."""
    return float(np.abs(importances - expected).max() / (abs(baseline) + np.abs(expected).max()))


def _shuffled(X: Any, feature: int, donors: HostArray) -> Any:
    shuffled = X.copy()
    if isinstance(X, pd.DataFrame):
        shuffled[X.columns[feature]] = X.iloc[donors, feature].array
    else:
        shuffled[:, feature] = X[donors, feature]
    return shuffled
