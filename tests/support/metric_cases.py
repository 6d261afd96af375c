"""Models that work on one element at a time, so a row's prediction is the same in any batch."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

NAMES = np.array(["ash", "elm", "fir", "oak"])


class Classifier(ClassifierMixin, BaseEstimator):
    def __init__(self, n_classes=2, dtype=np.float64):
        self.n_classes, self.dtype = n_classes, dtype
        self.classes_, self.rows_ = NAMES[:n_classes], 0

    def predict_proba(self, X):
        self.rows_ += len(X)
        votes = [(X[:, 0] + k * X[:, 1] - k) ** 2 + 0.5 for k in range(self.n_classes)]
        return (np.stack(votes, axis=1) / sum(votes)[:, None]).astype(self.dtype)

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


class Regressor(RegressorMixin, BaseEstimator):
    def __init__(self, n_targets=1):
        self.n_targets, self.n_features_in_ = n_targets, 2

    def predict(self, X):
        values = np.stack([(1 + k) * X[:, 0] + X[:, 1] ** 2 for k in range(self.n_targets)], axis=1)
        return values[:, 0] if self.n_targets == 1 else values


def classification(n_classes, ties=False, n_rows=90, dtype=np.float64):
    rng, model = np.random.default_rng(n_classes), Classifier(n_classes, dtype)
    X = rng.normal(1, 1.5, size=(n_rows, 2))
    X = X.round() if ties else X
    y = np.where(rng.random(n_rows) < 0.6, model.predict(X), rng.choice(model.classes_, n_rows))
    return model, X, y


def regression(n_targets=1, n_rows=90):
    rng, model = np.random.default_rng(0), Regressor(n_targets)
    X = rng.normal(size=(n_rows, 2))
    values = model.predict(X)
    return model, X, values + rng.standard_t(2, size=values.shape)


def some_weights(n_rows):
    """A fifth of them are zero."""
    return np.random.default_rng(1).exponential(size=n_rows) * (np.arange(n_rows) % 5 > 0)
