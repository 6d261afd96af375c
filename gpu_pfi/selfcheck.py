"""Check each engine against a plain loop on this machine's GPU, and show how much faster it is.

Run `python -m gpu_pfi.selfcheck`. It exits with 1 if an engine fails or disagrees.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.svm import SVR

import gpu_pfi
from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.device_choice import choose_device
from gpu_pfi.options import checked_options

REPEATS = 10
FITTED_ROWS = 1000

TOLERANCE = 1e-6
"""As a share of the largest score. The data is float64, so rounding is far below it."""


class Trial(NamedTuple):
    engine: str
    model: Any


class Finding(NamedTuple):
    error: float
    seconds: float
    loop_seconds: float


def trials() -> dict[str, Trial]:
    boosted = partial(ensemble.HistGradientBoostingRegressor, max_iter=50, random_state=0)
    vote = ensemble.VotingRegressor([("trees", boosted()), ("linear", Ridge())])
    return {
        "boosted trees": Trial("forest", boosted()),
        "deep trees": Trial("forest", ensemble.ExtraTreesRegressor(10, random_state=0)),
        "ridge": Trial("linear", Ridge()),
        "perceptron": Trial("network", MLPRegressor(max_iter=10, random_state=0)),
        "support vectors": Trial("kernel", SVR()),
        "nearest neighbours": Trial("neighbours", KNeighborsRegressor()),
        "vote": Trial("auto", vote),
        "any model": Trial("stacked", Ridge()),
    }


def examine(trial: Trial, device: str, n_rows: int, n_columns: int) -> Finding:
    """The loop makes one repeat, which is compared, and whose time is multiplied up."""
    random = np.random.default_rng(0)
    X = random.normal(size=(FITTED_ROWS + n_rows, n_columns))
    y = X @ random.normal(size=n_columns) + X[:, 0] * X[:, 1] + random.normal(size=len(X))
    with warnings.catch_warnings(action="ignore"):  # The perceptron stops before it converges.
        model = trial.model.fit(X[:FITTED_ROWS], y[:FITTED_ROWS])
    X, y = X[FITTED_ROWS:], y[FITTED_ROWS:]
    options: dict[str, Any] = {"n_repeats": REPEATS, "seed": 0, "progress": False}
    options |= {"metric": "mse", "device": device, "engine": trial.engine}
    run = partial(gpu_pfi.permutation_importance, model, X, y, **options)
    scores = run().scores[:, 0]
    start = perf_counter()
    run()
    middle = perf_counter()
    expected = _loop(model.predict, X, y, gpu_pfi.permutations(n_rows, 1, seed=0)[0])
    end = perf_counter()
    error = float(abs(scores - expected).max() / expected.max())
    return Finding(error, middle - start, REPEATS * (end - middle))


def _loop(predict: Callable[..., Any], X: HostArray, y: HostArray, donors: HostArray) -> HostArray:
    shuffled, scores = X.copy(), np.empty(X.shape[1])
    for column in range(X.shape[1]):
        shuffled[:, column] = X[donors, column]
        scores[column] = np.mean((predict(shuffled) - y) ** 2)
        shuffled[:, column] = X[:, column]
    return scores


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m gpu_pfi.selfcheck", description=__doc__)
    parser.add_argument("--device", default="cuda", help='"cuda", "cuda:1" or "cpu"')
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--columns", type=int, default=20)
    given = parser.parse_args(arguments)
    if min(given.rows, given.columns) < 2:
        parser.error("--rows and --columns must be 2 or more")
    try:
        device = choose_device(checked_options({"device": given.device}).device, None, True, 0).name
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))
    print(f"gpu_pfi {gpu_pfi.__version__} on {device}: {given.rows:,} x {given.columns:,}, mse")
    print(f"{'model':20}{'engine':12}{'agrees':8}{'error':>7}{'time':>11}{'times a loop':>14}")
    all_agree = True
    for name, trial in trials().items():
        try:
            found = examine(trial, device, given.rows, given.columns)
        except Exception as error:  # The other engines may still work, which is worth knowing.
            agrees, figures = False, f"{type(error).__name__}: {error}"
        else:
            agrees, gain = found.error <= TOLERANCE, found.loop_seconds / found.seconds
            figures = f"{found.error:7.0e}{1000 * found.seconds:8.1f} ms{gain:14.1f}"
        print(f"{name:20}{trial.engine:12}{'yes' if agrees else 'NO':8}{figures}", flush=True)
        all_agree &= agrees
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
