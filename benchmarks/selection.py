"""`cv_importance`: its false discoveries and power, and its time beside hidimstat's and eli5's."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from lightgbm import LGBMRegressor
from sklearn import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit

import gpu_pfi
from benchmarks.case import REPEATS, SEED
from benchmarks.measure import median_seconds, timed
from benchmarks.report import Report, duration, goal, make_parser, times
from gpu_pfi.backend.arrays import HostArray

FDR, N_ROWS, N_FEATURES = 0.1, 600, 40
WEAK = np.linspace(0.1, 0.5, 10)
"""The slopes of the features that matter. All features, and the noise, are standard normal."""

RIVAL_FEATURES = 4
"""The rivals' time is the same for each feature, so it is measured on these and multiplied up."""


class Setting(NamedTuple):
    name: str
    estimator: Any
    slopes: HostArray = WEAK
    cv: Any = KFold(5)
    power: float | None = None
    """The target, in the settings where hidimstat runs too."""


def settings() -> list[Setting]:
    booster, none = LGBMRegressor(verbose=-1, n_jobs=1), WEAK[:0]
    return [
        Setting("Ridge", Ridge(), power=0.88),
        Setting("LightGBM", booster, power=0.72),
        Setting("Ridge, no feature matters", Ridge(), none),
        Setting("LightGBM, no feature matters", booster, none),
        Setting("Ridge, 10 folds", Ridge(), cv=KFold(10)),
        Setting("Ridge, 3 x 5 folds", Ridge(), cv=RepeatedKFold(n_repeats=3, random_state=SEED)),
        Setting("Ridge, 10 random tenths", Ridge(), cv=ShuffleSplit(10, random_state=SEED)),
        Setting("Ridge, 5 folds in time", Ridge(), cv=TimeSeriesSplit(5)),
    ]


def draw(n_rows: int, n_features: int, slopes: HostArray, seed: int) -> tuple[HostArray, HostArray]:
    random = np.random.default_rng(seed)
    X = random.standard_normal((n_rows, n_features))
    return X, X[:, : len(slopes)] @ slopes + random.standard_normal(n_rows)


def fit_folds(estimator: Any, X: HostArray, y: HostArray, cv: Any) -> list[Any]:
    return [clone(estimator).fit(X[train], y[train]) for train, _ in cv.split(X)]


@contextmanager
def hidimstat_on(models: list[Any], X: HostArray, y: HostArray, **options: Any) -> Iterator[Any]:
    """Its cross-validated test on fitted folds, with its progress bars hidden."""
    from hidimstat import PFICV

    with redirect_stderr(io.StringIO()):
        test = PFICV(models, KFold(5), n_permutations=REPEATS, random_state=SEED, **options)
        yield test.fit(X, y)


def simulate(setting: Setting, trials: int, with_rival: bool) -> dict[str, HostArray]:
    """For each method and sample: the false share of the selection, and the share found.

    Ours has a third column, the share of useless features whose intervals hold 0.
    """
    n_real, found = len(setting.slopes), dict[str, list[list[float]]]()

    def rates(selected: Any) -> list[float]:
        real = np.asarray(selected, int) < n_real
        return [(~real).sum() / max(len(real), 1), real.sum() / max(n_real, 1)]

    for trial in range(trials):
        X, y = draw(N_ROWS, N_FEATURES, setting.slopes, 10_000 + trial)
        models = fit_folds(setting.estimator, X, y, setting.cv)
        result = gpu_pfi.cv_importance(models, X, y, setting.cv, metric="mse", seed=trial, n_jobs=1)
        lower, upper = np.asarray(result.interval)[n_real:].T
        covered = float(np.mean((lower <= 0) & (upper >= 0)))
        found.setdefault("gpu_pfi", []).append([*rates(result.select(FDR)), covered])
        if with_rival:
            with hidimstat_on(models, X, y) as test:
                test.importance(X, y)
            found.setdefault("hidimstat", []).append(rates(np.flatnonzero(test.fdr_selection(FDR))))
    return {name: np.array(each) for name, each in found.items()}


def report_discoveries(report: Report, trials: int) -> None:
    report.table("setting", "method", "false discovery rate", "power", "coverage of 0", "targets")
    for setting in settings():
        with_rival = setting.power is not None and find_spec("hidimstat") is not None
        for method, rates in simulate(setting, trials, with_rival).items():
            means, errors = rates.mean(axis=0), rates.std(axis=0) / trials**0.5
            cells = [f"{mean:.3f} ± {error:.3f}" for mean, error in zip(means, errors, strict=True)]
            cells[1] *= bool(len(setting.slopes))
            if method == "gpu_pfi":
                cells.append(goal(f"rate {FDR}", means[0] <= FDR))
                if setting.power:
                    cells[-1] += ", " + goal(f"power {setting.power}", means[1] >= setting.power)
            report.row(setting.name, method, *cells)
    report.write(
        f"\nMeans and their standard errors over {trials} samples of {N_ROWS} x {N_FEATURES}, with "
        f"fdr={FDR}. {len(WEAK)} features have slopes from {WEAK[0]} to {WEAK[-1]}, and the noise "
        "has a variance of 1. Coverage is that of the useless features' 95% intervals."
    )


def time_hidimstat(models: list[Any], X: HostArray, y: HostArray, count: int) -> float:
    groups = {str(column): [column] for column in range(count)}
    with hidimstat_on(models, X, y, features_groups=groups) as test:
        return timed(partial(test.importance, X, y))[0]


def time_eli5(models: list[Any], X: HostArray, y: HostArray, count: int) -> float:
    """The function that its `PermutationImportance` calls for each fold."""
    from eli5.permutation_importance import get_score_importances

    def score(model: Any, X: HostArray, y: HostArray) -> float:
        return -float(mean_squared_error(y, model.predict(X)))

    options = {"n_iter": REPEATS, "columns_to_shuffle": range(count), "random_state": SEED}
    return sum(
        timed(partial(get_score_importances, partial(score, model), X[test], y[test], **options))[0]
        for model, (_, test) in zip(models, KFold(5).split(X), strict=True)
    )


RIVALS: dict[str, Callable[[list[Any], HostArray, HostArray, int], float]] = {
    "hidimstat": time_hidimstat,
    "eli5": time_eli5,
}


def report_times(report: Report, n_rows: int, n_features: int) -> None:
    (X, y), booster = draw(n_rows, n_features, WEAK, SEED), LGBMRegressor(verbose=-1)
    models = fit_folds(booster, X, y, KFold(5))
    run = partial(gpu_pfi.cv_importance, X=X, y=y, metric="mse", seed=SEED, device="cpu")
    run(models)
    apart = median_seconds(partial(run, models))
    fits = median_seconds(partial(fit_folds, booster, X, y, KFold(5)), runs=5, patience=25)
    whole = median_seconds(partial(run, booster), runs=5, patience=25)
    report.table(f"LightGBM, 5 folds of {n_rows:,} x {n_features}", "time", "ratio", "target")
    report.row("the fits alone", duration(fits))
    ratio = whole / fits
    report.row("cv_importance", duration(whole), times(ratio), goal("1.2x the fits", ratio <= 1.2))
    report.row("cv_importance apart from the fits", duration(apart))
    for name, rival in RIVALS.items():
        if find_spec(name) is None:
            report.row(name, "not installed")
            continue
        rival(models, X, y, 1)
        one, more = (rival(models, X, y, count) for count in (1, 1 + RIVAL_FEATURES))
        seconds = one + (more - one) * (n_features - 1) / RIVAL_FEATURES
        cells = duration(seconds), times(seconds / apart), goal("50x", seconds >= 50 * apart)
        report.row(f"{name} apart from the fits", *cells)
    report.write(
        f"\nAll with {REPEATS} repeats. The rivals ran on 1 and on {1 + RIVAL_FEATURES} features, "
        "and their times are extended in a line to all. The booster predicts on all cores."
    )


def main() -> None:
    parser = make_parser(__doc__, ["discoveries", "times"])
    parser.add_argument("--trials", type=int, default=100, help="samples for each setting")
    parser.add_argument("--rows", type=int, default=10_000, help="for the times")
    options = parser.parse_args()
    report, jobs = Report(options.output), options.jobs or ["discoveries", "times"]
    if "discoveries" in jobs:
        report_discoveries(report, options.trials)
    if "times" in jobs:
        report_times(report, options.rows, 100)


if __name__ == "__main__":
    main()
