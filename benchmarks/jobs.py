"""The CPU jobs, in one table."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVR

import gpu_pfi
from benchmarks import data, models

REPEATS = 10
SEED = 0
SCORERS = {"mse": "neg_mean_squared_error", "auc": "roc_auc", "logloss": "neg_log_loss"}


@dataclass(frozen=True)
class Case:
    """A fitted model and the rows to score it on."""

    work: str
    model: Any
    X: Any
    y: Any
    metric: str

    @property
    def scorer(self) -> str:
        return SCORERS[self.metric]

    def run(self, **options: Any) -> Any:
        return gpu_pfi.permutation_importance(self.model, self.X, self.y, **self.options | options)

    @property
    def options(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "n_repeats": REPEATS,
            "seed": SEED,
            "device": "cpu",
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
    """How many times faster than scikit-learn it should be."""

    trees: int = 0
    metric: str = "mse"
    make_data: Callable[[int, int], tuple[Any, Any]] = data.regression

    def scaled(self, rows: float = 1, features: float = 1, trees: float = 1) -> "Job":
        shape = (max(100, round(self.shape[0] * rows)), max(2, round(self.shape[1] * features)))
        return replace(self, shape=shape, trees=max(1, round(self.trees * trees)))

    def prepare(self, *, frames: bool = False) -> Case:
        """Fit on some rows and keep others to score."""
        rows, features = self.shape
        # Scaling up adds rows to score but none to fit on, so the model stays the same size.
        fitted = min(rows, JOBS[self.name].shape[0])
        X, y = self.make_data(fitted + rows, features)
        if frames:
            X = data.as_frame(X)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = self.make_model(self.trees).fit(X[:fitted], y[:fitted])
        work = _describe(self.model_text.format(trees=self.trees), X[fitted:], self.metric)
        return Case(work, model, X[fitted:].copy(), y[fitted:], self.metric)


# fmt: off
JOBS = {job.name: job for job in [
    Job("boosted", "XGBoost, {trees} trees of depth 6", lambda trees: models.xgboost(trees, 6),
        (10_000, 100), target=200, trees=300),
    Job("auc", "XGBoost, {trees} trees of depth 6",
        lambda trees: models.xgboost(trees, 6, classify=True),
        (10_000, 100), target=100, trees=300, metric="auc", make_data=data.two_classes),
    Job("wide", "XGBoost, {trees} trees of depth 8", lambda trees: models.xgboost(trees, 8),
        (4_000, 300), target=300, trees=300),
    Job("narrow", "XGBoost, {trees} trees of depth 6", lambda trees: models.xgboost(trees, 6),
        (10_000, 20), target=40, trees=200),
    Job("categories", "LightGBM, {trees} trees, native categories", models.lightgbm,
        (10_000, 70), target=50, trees=300, make_data=data.mixed_frame),
    Job("pipeline", "one-hot pipeline, HistGradientBoosting, {trees} trees",
        lambda trees: models.after_one_hot(models.histogram_boosting(trees)),
        (10_000, 70), target=50, trees=100, make_data=data.mixed_frame),
    Job("multiclass", "XGBoost, 26 classes, {trees} rounds of depth 6",
        lambda trees: models.xgboost(trees, 6, classify=True),
        (10_000, 16), target=20, trees=100, metric="logloss", make_data=data.many_classes),
    Job("deep", "RandomForest, {trees} unpruned trees", models.random_forest,
        (5_000, 50), target=30, trees=50),
    Job("linear", "Ridge", lambda _: Ridge(),
        (100_000, 100), target=100),
    Job("small", "XGBoost, {trees} trees of depth 3", lambda trees: models.xgboost(trees, 3),
        (1_000, 6), target=20, trees=100, make_data=data.numeric_frame),
    Job("opaque-svm", "SVM, RBF kernel", lambda _: SVR(),
        (1_000, 20), target=1),
    Job("opaque-network", "network, two layers of 64", lambda _: models.network(64, 64),
        (10_000, 30), target=1),
    Job("binary", "SVM, RBF kernel, 0/1 features", lambda _: SVR(),
        (1_000, 20), target=8, make_data=data.zeros_and_ones),
    Job("gradient-boosting", "GradientBoosting, {trees} trees of depth 5", models.gradient_boosting,
        (10_000, 50), target=10, trees=200),
    Job("extra-trees", "ExtraTrees, {trees} unpruned trees", models.extra_trees,
        (5_000, 50), target=10, trees=50),
    Job("catboost", "CatBoost, {trees} trees of depth 6", models.catboost,
        (10_000, 100), target=10, trees=300),
    Job("logistic", "LogisticRegression", lambda _: LogisticRegression(),
        (100_000, 100), target=10, metric="logloss", make_data=data.two_classes),
    Job("one-hot-network", "one-hot pipeline, network, one layer of 32",
        lambda _: models.after_one_hot(models.network(32)),
        (1_000, 14), target=5, make_data=data.mixed_frame),
]}
# fmt: on


def from_csv(path: Path, target: str, drop: Sequence[str], scale_trees: float) -> Case:
    """LightGBM, fitted and scored on a whole file. A text or two-valued target means classes."""
    frame = pd.read_csv(path, na_values="?", skipinitialspace=True)
    X, y = frame.drop(columns=[target, *drop]), frame[target]
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]).columns, "category"))
    numeric = pd.api.types.is_numeric_dtype(y)
    metric = "auc" if y.nunique() == 2 else "mse" if numeric else "logloss"
    trees = max(1, round(100 * scale_trees))
    model = models.lightgbm(trees, classify=metric != "mse").fit(X, y)
    return Case(_describe(f"LightGBM, {trees} rounds", X, metric), model, X, y, metric)


def add_scale_options(parser: argparse.ArgumentParser) -> None:
    for size in ("rows", "features", "trees"):
        parser.add_argument(
            f"--{size}", type=float, default=1, metavar="FACTOR", help=f"multiply the {size}"
        )


def _describe(model: str, X: Any, metric: str) -> str:
    container = "frame" if isinstance(X, pd.DataFrame) else "array"
    return f"{model}; {X.shape[0]:,} x {X.shape[1]:,} {container}; {metric}"
