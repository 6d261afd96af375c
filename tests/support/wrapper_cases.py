"""Small wrappers and ensembles, and a comparison of their every prediction with the model's."""

import numpy as np
from sklearn import ensemble
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge

import gpu_pfi
from tests.support import reference

OPTIONS = {"n_repeats": 2, "seed": 0}


def rows(task, n_rows=150, seed=0):
    """Training rows, then others, with ties in X. `task` is a number of classes, or 0."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2 * n_rows, 4)).round(1)
    y = X[:, 0] + X[:, 1] * X[:, 2] + 0.5 * X[:, 1] + 0.5 * rng.normal(size=len(X))
    y = np.digitize(y, np.quantile(y, np.arange(1, task) / task)) * 3 + 1 if task else y + 9
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def forest(task, n_trees=3, **options):
    kind = ensemble.RandomForestClassifier if task else ensemble.RandomForestRegressor
    return kind(n_trees, **{"random_state": 0} | options)


def booster(task):
    kind = ensemble.GradientBoostingClassifier if task else ensemble.GradientBoostingRegressor
    return kind(n_estimators=3, learning_rate=0.5, random_state=0)


class Positional(RegressorMixin, BaseEstimator):
    """It looks at the other rows, and notes the size of each call."""

    def fit(self, X, y):
        self.inner_, self.sizes_ = Ridge().fit(X, y), []
        return self

    def predict(self, X):
        self.sizes_.append(len(X))
        return self.inner_.predict(X) + np.cumsum(np.asarray(X)[:, 3]) / 10


def assert_equals_loop(model, X, y, metrics, engine, device="cpu", tolerance=1e-9, **options):
    """The plain loop's predictions are made once for all metrics. Returns the first's result."""
    found = gpu_pfi.permutation_importance(
        model, X, y, metric=metrics, device=device, **OPTIONS | options
    )
    groups = list(options["features"].values()) if "features" in options else None
    classes, answers = getattr(model, "classes_", None), {}
    for metric in metrics:
        method = "predict_proba" if metric in reference.PROBABILITY else "predict"
        if metric == "auc" and hasattr(model, "decision_function"):
            method = "decision_function"
        if method not in answers:
            answers[method] = stacked_responses(model, X, method, groups)

        def score(made, metric=metric):
            made = np.stack([-made, made], 1) if metric == "auc" and made.ndim == 1 else made
            if metric == "accuracy":
                right = (made == y).reshape(len(y), -1).all(axis=1)
                return np.average(right, weights=options.get("sample_weight"))
            return reference.score(metric, y, made, classes, options.get("sample_weight"))

        assert engine is None or found[metric].engine == engine, found[metric].engine_reason
        reference.assert_close(found[metric], reference.apply(score, answers[method]), tolerance)
    return found[metrics[0]]


def stacked_responses(model, X, method, groups):
    """`reference.responses`, in one call where that cannot matter: these models' calls are dear."""
    if not isinstance(X, np.ndarray) or not gpu_pfi.models.adapt(model).rowwise:
        return reference.responses(model, X, method, groups, **OPTIONS)
    baseline, shuffled = reference.loop(lambda X: X, X, groups, **OPTIONS)
    made = getattr(model, method)(np.vstack([baseline, shuffled.reshape(-1, X.shape[1])]))
    return made[: len(X)], made[len(X) :].reshape(*shuffled.shape[:3], *made.shape[1:])
