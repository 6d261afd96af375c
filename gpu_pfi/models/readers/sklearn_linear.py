"""scikit-learn's linear, logistic and generalised linear models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Head, Linear
from gpu_pfi.models.readers.base import Reader, require_fitted
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.readers.sklearn_common import link_of, read_binarized_classifier

_REGRESSORS = (
    "ARDRegression",
    "BayesianRidge",
    "ElasticNet",
    "ElasticNetCV",
    "HuberRegressor",
    "Lars",
    "LarsCV",
    "Lasso",
    "LassoCV",
    "LassoLars",
    "LassoLarsCV",
    "LassoLarsIC",
    "LinearRegression",
    "LinearSVR",
    "MultiTaskElasticNet",
    "MultiTaskElasticNetCV",
    "MultiTaskLasso",
    "MultiTaskLassoCV",
    "OrthogonalMatchingPursuit",
    "OrthogonalMatchingPursuitCV",
    "QuantileRegressor",
    "Ridge",
    "RidgeCV",
    "SGDRegressor",
    "TheilSenRegressor",
)


def _read(model: Any, link: Callable[[Array], Array] = links.identity) -> Linear:
    require_fitted(model, "coef_")
    require_fitted(model, "intercept_")
    # `sparsify()` leaves a sparse matrix.
    coefficients = model.coef_.toarray() if hasattr(model.coef_, "toarray") else model.coef_
    if not isinstance(coefficients, np.ndarray) or coefficients.dtype.kind != "f":
        raise Unsupported("the model's coefficients are not a NumPy array of floats")
    weights = np.array(np.atleast_2d(coefficients).T, np.float64, order="C")
    dtype = (np.zeros(1, coefficients.dtype) + model.intercept_).dtype
    return Linear(
        weights=weights,
        base=np.broadcast_to(np.ravel(model.intercept_), weights.shape[1]).astype(np.float64),
        head=Head(dtype.type, link, "margin"),
        encode=Encoding(dtype=np.float64),
    )


def _read_generalised(model: Any) -> Linear:
    require_fitted(model, "_base_loss")
    return _read(model, link_of(model._base_loss))


def _read_logistic(model: Any) -> Linear:
    require_fitted(model, "classes_")
    if len(model.classes_) == 2 and getattr(model, "multi_class", None) != "multinomial":
        return _read(model, links.sigmoid)
    # Both are choices of scikit-learn before 1.8.
    if getattr(model, "multi_class", None) == "ovr" or model.solver == "liblinear":
        return _read(model, links.normalised_sigmoid)
    if len(model.classes_) <= 2:
        raise Unsupported("the classifier is multinomial with fewer than three classes")
    return _read(model, links.softmax)


def _read_stochastic_classifier(model: Any) -> Linear:
    require_fitted(model, "classes_")
    if model.loss == "modified_huber":
        raise Unsupported("the loss is modified_huber")
    if model.loss != "log_loss":
        return _read(model)
    return _read(model, links.sigmoid if len(model.classes_) == 2 else links.normalised_sigmoid)


READERS: dict[str, Reader] = {
    **{f"sklearn.{name}": _read for name in _REGRESSORS},
    "sklearn.GammaRegressor": _read_generalised,
    "sklearn.PoissonRegressor": _read_generalised,
    "sklearn.TweedieRegressor": _read_generalised,
    "sklearn.LogisticRegression": _read_logistic,
    "sklearn.LogisticRegressionCV": _read_logistic,
    "sklearn.LinearDiscriminantAnalysis": _read_logistic,
    "sklearn.SGDClassifier": _read_stochastic_classifier,
    "sklearn.RidgeClassifier": partial(read_binarized_classifier, _read),
    "sklearn.RidgeClassifierCV": partial(read_binarized_classifier, _read),
    "sklearn.LinearSVC": _read,
    "sklearn.Perceptron": _read,
}
