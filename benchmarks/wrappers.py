"""Unfitted wrappers and pipelines. The booster in them is XGBoost, with trees of depth 6."""

from typing import Any

import numpy as np
from sklearn import ensemble, model_selection
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from benchmarks import models


def _regressor(trees: int) -> Any:
    return models.xgboost(trees, 6)


def _classifier(trees: int) -> Any:
    return models.xgboost(trees, 6, classify=True)


def log_target(trees: int) -> Any:
    return TransformedTargetRegressor(_regressor(trees), func=np.log1p, inverse_func=np.expm1)


def _to_thousands(y: Any) -> Any:
    return np.log10(y / 1000)


def _from_thousands(y: Any) -> Any:
    return 1000 * 10**y


def own_target(trees: int) -> Any:
    functions = {"func": _to_thousands, "inverse_func": _from_thousands}
    return TransformedTargetRegressor(_regressor(trees), **functions)


def calibrated(trees: int, method: str = "sigmoid") -> Any:
    return CalibratedClassifierCV(_classifier(trees), method=method, cv=3)


def fixed_threshold(trees: int) -> Any:
    return model_selection.FixedThresholdClassifier(_classifier(trees), threshold=0.3)


def tuned_threshold(trees: int) -> Any:
    return model_selection.TunedThresholdClassifierCV(_classifier(trees), cv=0.3, random_state=0)


def one_vs_rest(trees: int) -> Any:
    return OneVsRestClassifier(_classifier(trees))


def multi_output(trees: int) -> Any:
    return MultiOutputRegressor(_regressor(trees))


def voting(trees: int) -> Any:
    parts = _classifier(trees), models.lightgbm(trees, classify=True), LogisticRegression()
    return ensemble.VotingClassifier(list(zip("abc", parts, strict=True)), voting="soft")


def adaboost(trees: int, *, classify: bool = True) -> Any:
    return (ensemble.AdaBoostClassifier if classify else ensemble.AdaBoostRegressor)(random_state=0)


def elimination(trees: int) -> Any:
    return RFE(_regressor(trees), n_features_to_select=0.8, step=0.2)


def stacking(trees: int, final: Any = None) -> Any:
    parts = _regressor(trees), models.lightgbm(trees), Ridge()
    return ensemble.StackingRegressor(list(zip("abc", parts, strict=True)), final, cv=2)


def trees_on_a_stack(trees: int) -> Any:
    return stacking(trees, ensemble.GradientBoostingRegressor(n_estimators=trees, random_state=0))


def bagging(trees: int) -> Any:
    return ensemble.BaggingRegressor(random_state=0)


def category_encoders(trees: int) -> Any:
    from category_encoders import TargetEncoder

    return make_pipeline(TargetEncoder(), _regressor(trees))


def feature_engine(trees: int) -> Any:
    from feature_engine import encoding, imputation, outliers

    steps = imputation.MeanMedianImputer(), outliers.Winsorizer(), encoding.MeanEncoder()
    return make_pipeline(*steps, _regressor(trees))


def skrub(trees: int) -> Any:
    from skrub import TableVectorizer

    return make_pipeline(TableVectorizer(), _regressor(trees))


def imbalanced_learn(trees: int) -> Any:
    from imblearn import over_sampling, pipeline

    sampler = over_sampling.SMOTE(random_state=0)
    return pipeline.make_pipeline(StandardScaler(), sampler, _classifier(trees))


def _clip(X: Any) -> Any:
    return X.clip(-2, 2)


def _add_ratio(X: Any) -> Any:
    a, b, c, d = (X[name] for name in X.select_dtypes("number").columns[:4])
    return X.assign(ratio=a / (1 + abs(b)), difference=c - d)


def clipped(trees: int) -> Any:
    return make_pipeline(FunctionTransformer(_clip), _regressor(trees))


def with_ratio(trees: int) -> Any:
    return make_pipeline(FunctionTransformer(_add_ratio), _regressor(trees))


def principal_components(trees: int) -> Any:
    return make_pipeline(StandardScaler(), PCA(0.8), Ridge())


def calibrated_pipeline(trees: int, *, classify: bool) -> Any:
    """Three folds of a function that adds a ratio, then LightGBM."""
    booster = models.lightgbm(trees, classify=classify)
    return CalibratedClassifierCV(make_pipeline(FunctionTransformer(_add_ratio), booster), cv=3)
