"""What a job is: a model to fit, data to make, a rival and a target."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import pandas as pd

import gpu_pfi
from benchmarks import data

REPEATS = 10
SEED = 0
SCORERS = {"mse": "neg_mean_squared_error", "auc": "roc_auc", "logloss": "neg_log_loss", "f1": "f1"}


@dataclass(frozen=True)
class Case:
    """A fitted model and the rows to score it on."""

    work: str
    model: Any
    X: Any
    y: Any
    metric: str
    engine: str = "auto"

    @property
    def scorer(self) -> str:
        return SCORERS[self.metric]

    def run(self, **options: Any) -> Any:
        return gpu_pfi.permutation_importance(self.model, self.X, self.y, **self.options | options)

    def drop_in(self) -> Any:
        from gpu_pfi.integrations.sklearn import permutation_importance

        options: dict[str, Any] = {"n_repeats": REPEATS, "random_state": SEED, "n_jobs": -1}
        return permutation_importance(self.model, self.X, self.y, scoring=self.scorer, **options)

    @property
    def options(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "n_repeats": REPEATS,
            "seed": SEED,
            "device": "cpu",
            "engine": self.engine,
            "progress": False,
        }


@dataclass(frozen=True)
class Job:
    name: str
    model_text: str
    make_model: Callable[[int], Any]
    """From a number of trees, which other models ignore."""

    shape: tuple[int, int]
    target: float
    """How many times faster than its rival it should be."""

    trees: int = 0
    metric: str = "mse"
    make_data: Callable[[int, int], tuple[Any, Any]] = data.regression
    engine: str = "auto"

    rival: Literal["scikit-learn", "loop"] = "scikit-learn"
    """scikit-learn's `permutation_importance`, or a loop that only predicts and scores."""

    fitted_rows: int | None = None
    """By default as many as are scored."""

    def scaled(self, rows: float = 1, features: float = 1, trees: float = 1) -> "Job":
        shape = (max(100, round(self.shape[0] * rows)), max(2, round(self.shape[1] * features)))
        # Scaling up adds rows to score but none to fit on, so the model stays the same size.
        fitted = min(shape[0], self.fitted_rows or self.shape[0])
        trees = max(1, round(self.trees * trees))
        return replace(self, shape=shape, trees=trees, fitted_rows=fitted)

    def prepare(self, *, frames: bool = False) -> Case:
        """Fit on some rows and keep others to score."""
        rows, features = self.shape
        fitted = self.fitted_rows or rows
        X, y = self.make_data(fitted + rows, features)
        if frames:
            X = data.as_frame(X)
        with warnings.catch_warnings(action="ignore"):
            model = self.make_model(self.trees).fit(X[:fitted], y[:fitted])
        work = describe(self.model_text.format(trees=self.trees), X[fitted:], self.metric)
        return Case(work, model, X[fitted:].copy(), y[fitted:], self.metric, self.engine)


def describe(model: str, X: Any, metric: str) -> str:
    container = "frame" if isinstance(X, pd.DataFrame) else "array"
    return f"{model}; {X.shape[0]:,} x {X.shape[1]:,} {container}; {metric}"
