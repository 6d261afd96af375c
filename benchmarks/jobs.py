"""The CPU jobs, in suites."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC, SVR

from benchmarks import data, models, networks, wrappers
from benchmarks.case import Case, Job, describe

_deep = partial(Job, shape=(27_000, 9), trees=100, rival="loop")
_wrapped = partial(Job, shape=(10_000, 50), target=50, trees=100, fitted_rows=5_000)
_classifier = partial(_wrapped, metric="auc", make_data=data.two_classes)
_on_frame = partial(_wrapped, make_data=data.mixed_frame)
_torch = partial(Job, target=1, rival="loop", fitted_rows=500)

# fmt: off
BARE = [
    Job("boosted", "XGBoost, {trees} trees of depth 6", lambda trees: models.xgboost(trees, 6),
        (10_000, 100), target=400, trees=300),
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
        (1_000, 20), target=1, engine="stacked"),
    Job("opaque-network", "network, two layers of 64", lambda _: models.network(64, 64),
        (10_000, 30), target=1, engine="stacked"),
    Job("binary", "SVM, RBF kernel, 0/1 features", lambda _: SVR(),
        (1_000, 20), target=8, make_data=data.zeros_and_ones, engine="stacked"),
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
]

DEEP = [
    _deep("forest", "RandomForestRegressor with its defaults", models.random_forest, target=12),
    _deep("forest-classes", "RandomForestClassifier with its defaults",
          partial(models.random_forest, classify=True),
          target=12, metric="auc", make_data=data.two_classes),
    _deep("depth-12", "XGBoost, {trees} trees of depth 12", partial(models.xgboost, depth=12),
          target=10),
    _deep("255-leaves", "LightGBM, {trees} trees of 255 leaves",
          partial(models.lightgbm, leaves=255), target=30),
]

WRAPPERS = [
    _wrapped("log-target", "TransformedTargetRegressor", wrappers.log_target,
             make_data=data.positive_target),
    _wrapped("own-target", "TransformedTargetRegressor with the user's functions",
             wrappers.own_target, make_data=data.positive_target),
    _classifier("calibrated", "CalibratedClassifierCV, 3 folds", wrappers.calibrated),
    _classifier("isotonic", "CalibratedClassifierCV, isotonic, 3 folds",
                partial(wrappers.calibrated, method="isotonic"), metric="logloss"),
    _classifier("fixed-threshold", "FixedThresholdClassifier", wrappers.fixed_threshold,
                metric="f1"),
    _classifier("tuned-threshold", "TunedThresholdClassifierCV", wrappers.tuned_threshold,
                metric="f1"),
    _wrapped("one-vs-rest", "OneVsRestClassifier, 3 classes", wrappers.one_vs_rest,
             metric="logloss", make_data=data.three_classes),
    _wrapped("multi-output", "MultiOutputRegressor, 3 targets", wrappers.multi_output,
             make_data=data.three_targets),
    _classifier("voting", "soft vote of XGBoost, LightGBM and a logistic model", wrappers.voting),
    _classifier("adaboost", "AdaBoostClassifier with its defaults", wrappers.adaboost),
    _wrapped("adaboost-regressor", "AdaBoostRegressor with its defaults",
             partial(wrappers.adaboost, classify=False), fitted_rows=2_000),
    _wrapped("rfe", "RFE that keeps 40 columns", wrappers.elimination),
    _wrapped("stacking", "stack of XGBoost, LightGBM and Ridge", wrappers.stacking, target=30),
    _wrapped("stacking-trees", "the same stack under GradientBoosting", wrappers.trees_on_a_stack,
             target=30),
    _wrapped("bagging", "BaggingRegressor with its defaults", wrappers.bagging, target=30),
]

STEPS = [
    _on_frame("category-encoders", "its TargetEncoder", wrappers.category_encoders),
    _on_frame("feature-engine", "its imputer, encoder and winsoriser", wrappers.feature_engine),
    _on_frame("skrub", "its TableVectorizer", wrappers.skrub),
    _classifier("imbalanced-learn", "its pipeline with SMOTE", wrappers.imbalanced_learn),
    _wrapped("own-columns", "a function that clips each column", wrappers.clipped,
             target=10, make_data=data.numeric_frame),
    _wrapped("own-ratio", "a function that adds a ratio and a difference", wrappers.with_ratio,
             target=10, make_data=data.numeric_frame),
    _wrapped("pca", "scaler, PCA and Ridge", wrappers.principal_components, target=10),
]

CATBOOST = [
    _wrapped("catboost-categories", "CatBoost, {trees} trees, 14 columns of categories",
             models.CatBoostOnCategories, target=20, trees=300, make_data=data.mixed_frame),
    _wrapped("depthwise", "CatBoost, {trees} Depthwise trees",
             partial(models.catboost, grow_policy="Depthwise"), target=30, trees=300),
    _wrapped("lossguide", "CatBoost, {trees} Lossguide trees",
             partial(models.catboost, grow_policy="Lossguide"), target=30, trees=300),
]

NETWORKS = [
    Job("mlp", "scaler and default MLP", lambda _: models.after_scaling(models.network(100)),
        (10_000, 50), target=25, fitted_rows=2_000),
    Job("mlp-two-layers", "scaler and MLP of 100 and 50",
        lambda _: models.after_scaling(models.network(100, 50)),
        (10_000, 50), target=12, fitted_rows=2_000),
    _torch("torch-mlp", "torch MLP, 500-256-128-1", lambda _: networks.Trainer(networks.mlp),
           (2_000, 500), target=5),
    _torch("torch-residual", "torch, three residual blocks of 128",
           lambda _: networks.Trainer(networks.residual), (5_000, 30)),
    _torch("torch-transformer", "torch transformer, two layers of 32",
           lambda _: networks.Trainer(networks.transformer), (1_000, 12)),
]

DISTANCES = [
    Job("svc", "SVC, RBF kernel", lambda _: SVC(), (2_000, 30), target=80, metric="auc",
        make_data=data.two_classes),
    Job("svr", "SVR, RBF kernel", lambda _: SVR(), (2_000, 30), target=80),
    Job("neighbours", "KNeighborsClassifier", lambda _: KNeighborsClassifier(), (2_000, 30),
        target=8, metric="auc", make_data=data.two_classes),
]
# fmt: on

SUITES = {
    "bare": BARE,
    "deep-trees": DEEP,
    "wrappers": WRAPPERS,
    "steps": STEPS,
    "catboost-kinds": CATBOOST,
    "networks": NETWORKS,
    "distances": DISTANCES,
}
JOBS = {job.name: job for suite in SUITES.values() for job in suite}

CSV_MODELS: dict[str, Callable[..., Any]] = {
    "LightGBM": models.lightgbm,
    "CatBoost": models.CatBoostOnCategories,
    "calibrated": wrappers.calibrated_pipeline,
}


def from_csv(path: Path, target: str, drop: Sequence[str], kind: str, scale_trees: float) -> Case:
    """A model fitted and scored on a whole file. A text or two-valued target means classes."""
    frame = pd.read_csv(path, na_values="?", skipinitialspace=True)
    X, y = frame.drop(columns=[target, *drop]), frame[target]
    text = X.select_dtypes(exclude=["number", "bool"]).columns
    if kind == "CatBoost":  # It refuses missing categories.
        X = X.fillna(dict.fromkeys(text, "missing"))
    X = X.astype(dict.fromkeys(text, "category"))
    numeric = pd.api.types.is_numeric_dtype(y)
    metric = "auc" if y.nunique() == 2 else "mse" if numeric else "logloss"
    trees = max(1, round(100 * scale_trees))
    model = CSV_MODELS[kind](trees, classify=metric != "mse").fit(X, y)
    return Case(describe(f"{kind}, {trees} rounds", X, metric), model, X, y, metric)


def add_scale_options(parser: argparse.ArgumentParser) -> None:
    for size in ("rows", "features", "trees"):
        parser.add_argument(
            f"--{size}", type=float, default=1, metavar="FACTOR", help=f"multiply the {size}"
        )
