"""scikit-learn's kernel machines and nearest neighbours."""

import copy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise as consecutive
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_sparse, namespace, on_gpu
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import links, pairwise
from gpu_pfi.models.forms import Head, KernelMachine, Linear, Neighbours
from gpu_pfi.models.readers.base import Reader, require_fitted
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.recognition import exact_name

LEAST_DENSITY = 0.02
"""Sparser points, as from text, are quicker and far smaller in the model's own hands."""

_VALUES = Head(np.float64, links.identity, "margin")
_POWERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1}


class _Kernel(NamedTuple):
    """As in `KernelMachine`."""

    scales: Any
    degree: int = 0
    constant: float = 0.0


def _named_kernel(name: Any, gamma: Any, degree: Any, constant: Any) -> _Kernel:
    if name == "rbf":
        return _Kernel(gamma)
    if name == "linear":
        return _Kernel(1.0, 1)
    if name not in ("poly", "polynomial"):
        raise Unsupported("its kernel is not RBF, polynomial or linear")
    if degree < 1 or degree != int(degree):
        raise Unsupported(f"its kernel has degree {degree}")
    return _Kernel(gamma, int(degree), float(constant))


def _dense(values: Any) -> HostArray:
    if is_sparse(values):
        values = values.toarray()
    if not isinstance(values, np.ndarray):
        raise Unsupported("the model's arrays are not NumPy's")
    if not np.isfinite(values := values.astype(np.float64, copy=False)).all():
        raise Unsupported("the model holds values that are not finite")
    return np.asarray(values)


def _machine(
    points: Any,
    kernel: _Kernel,
    weights: Any,
    base: Any,
    takes_sparse: bool,
    nanoseconds: float,
    head: Head = _VALUES,
    blocks: list[tuple[slice, HostArray]] | None = None,
) -> KernelMachine | Linear:
    """A kernel of degree 1 makes a linear model."""
    if not points.shape[0]:
        raise Unsupported("the model has no support vectors")
    weights, encode = (
        _dense(weights),
        Encoding(dtype=np.float64, absent=0 if takes_sparse else None),
    )
    blocks = blocks or [(slice(0, points.shape[0]), np.arange(len(weights)))]
    n_outputs = 1 + max(outputs.max() for _, outputs in blocks)
    base = _dense(np.broadcast_to(np.ravel(base), n_outputs).astype(np.float64))
    scales = np.broadcast_to(np.ravel(kernel.scales), points.shape[1]).astype(np.float64)
    if kernel.degree != 1:
        if is_sparse(points) and points.nnz < LEAST_DENSITY * np.prod(points.shape):
            raise Unsupported("its support vectors are very sparse")
        parts = _dense(points), scales, kernel.degree, kernel.constant, weights, blocks
        return KernelMachine(*parts, nanoseconds, base, head, encode)

    points = points.tocsr() if is_sparse(points) else _dense(points)
    slopes, sizes = np.zeros((2, points.shape[1], n_outputs))
    for block, outputs in blocks:
        slopes[:, outputs] += scales[:, None] * (points[block].T @ weights[:, block].T)
        sizes[:, outputs] += scales[:, None] * (abs(points[block]).T @ abs(weights[:, block]).T)
        base[outputs] += kernel.constant * weights[:, block].sum(axis=1)
    # The model adds a term for each point, and they may cancel until its rounding shows.
    rounding = np.finfo(float).eps * (abs(points) @ sizes).mean(axis=0)
    if (rounding > 1e-10 * np.ptp(points @ slopes + base, axis=0)).any():
        raise Unsupported("its own rounding is large beside the spread of its predictions")
    return Linear(slopes, base, head, encode)


def _read_libsvm(
    model: Any,
    sign: int = 1,
    head: Head = _VALUES,
    blocks: list[tuple[slice, HostArray]] | None = None,
) -> KernelMachine | Linear:
    require_fitted(model, "support_vectors_")
    kernel = _named_kernel(model.kernel, model._gamma, model.degree, model.coef0)
    weights, base = sign * model._dual_coef_, sign * model._intercept_
    points = model.support_vectors_
    # A sparse matrix's size counts only what it stores.
    nanoseconds = 20 + (4 if model._sparse else 0.4) * points.size / max(points.shape[0], 1)
    return _machine(points, kernel, weights, base, model._sparse, nanoseconds, head, blocks)


def _read_support_vector_classifier(model: Any) -> KernelMachine | Linear:
    require_fitted(model, "_n_support")
    n_classes = len(model.classes_)
    if len(model._n_support) != n_classes:
        raise Unsupported("a class has no weight in the model")
    link = partial(pairwise.probabilities, slopes=model._probA, offsets=-model._probB)
    if n_classes == 2:
        return _read_libsvm(model, -1, Head(np.float64, link, "margin", second_class_at_zero=True))
    label = partial(pairwise.labels, break_ties=model.break_ties)
    head = Head(np.float64, link, "margin", decide=pairwise.decisions, label=label)
    # A class's support vectors have a weight against each other class in turn.
    firsts, seconds = np.triu_indices(n_classes, 1)
    blocks = [
        (slice(*ends), np.flatnonzero((firsts == own) | (seconds == own)))
        for own, ends in enumerate(consecutive([0, *np.cumsum(model._n_support).tolist()]))
    ]
    return _read_libsvm(model, -1, head, blocks)


def _read_kernel_ridge(model: Any) -> KernelMachine | Linear:
    require_fitted(model, "X_fit_")
    points, gamma = model.X_fit_, model.gamma
    gamma = 1 / points.shape[1] if gamma is None else gamma
    kernel = _named_kernel(model.kernel, gamma, model.degree, model.coef0)
    if kernel.degree == 1 and points.dtype == np.float32:
        raise Unsupported("it adds the terms of a linear kernel in float32")
    weights = model.dual_coef_.reshape(points.shape[0], -1).T
    return _machine(points, kernel, weights, 0, True, 8 + 0.05 * points.shape[1])


def _process_kernel(kernel: Any) -> tuple[float, float, _Kernel | None]:
    """A Gaussian process's kernel between two sets of rows, as `offset + factor * kernel`."""
    name = exact_name(kernel)
    if name in ("sklearn.ConstantKernel", "sklearn.WhiteKernel"):
        return float(getattr(kernel, "constant_value", 0)), 0, None
    if name == "sklearn.RBF":
        return 0, 1, _Kernel(0.5 / np.asarray(kernel.length_scale, float) ** 2)
    if name == "sklearn.DotProduct":
        return 0, 1, _Kernel(1.0, 1, float(kernel.sigma_0**2))
    if name == "sklearn.Exponentiation" and exact_name(kernel.kernel) == "sklearn.DotProduct":
        return 0, 1, _named_kernel("poly", 1.0, kernel.exponent, kernel.kernel.sigma_0**2)
    if name in ("sklearn.Sum", "sklearn.Product"):
        parts = map(_process_kernel, (kernel.k1, kernel.k2))
        (offset, factor, inner), (constant, _, other) = sorted(parts, key=lambda p: p[2] is None)
        if other is None and name == "sklearn.Sum":
            return offset + constant, factor, inner
        if other is None:
            return offset * constant, factor * constant, inner
    raise Unsupported("its kernel is not one RBF or DotProduct with constants and white noise")


def _read_process(model: Any) -> KernelMachine | Linear:
    if not hasattr(model, "X_train_"):
        raise Unsupported("the GaussianProcessRegressor is not fitted")
    offset, factor, kernel = _process_kernel(model.kernel_)
    if kernel is None:
        raise Unsupported("its kernel is a constant")
    weights = (_dense(model.alpha_).reshape(len(model.X_train_), -1) * model._y_train_std).T
    base = offset * weights.sum(axis=1) + model._y_train_mean
    nanoseconds = 8 + (0.05 if kernel.degree else 0.5) * model.X_train_.shape[1]
    return _machine(model.X_train_, kernel, factor * weights, base, False, nanoseconds)


@dataclass(frozen=True, kw_only=True)
class SearchEncoding(Encoding):
    """For a search by brute force, which breaks ties in one way if X has the floats that it was
    fitted on, and in another if not. The encoded rows must take the same way as X."""

    fitted: Any

    def encoded(self, rows: Any, columns: HostArray) -> Array:
        from sklearn.utils import check_array

        values = super().encoded(rows, columns)
        seen = (rows if on_gpu(rows) else check_array(rows[:1])).dtype
        if seen == self.fitted == np.float32:  # A frame of float32 and small integers.
            return values.astype(np.float32, copy=False)
        if seen != values.dtype == self.fitted:
            raise Unsupported(f"X has dtype {seen}, and the model was fitted on {self.fitted}")
        return values


def _neighbours(model: Any, targets: HostArray, n_outputs: int, head: Head) -> Neighbours:
    metric, settings = model.effective_metric_, model.effective_metric_params_
    power = settings["p"] if metric == "minkowski" else _POWERS.get(metric)
    if power is None or settings.get("w") is not None or settings.keys() - {"p", "w"}:
        raise Unsupported("its distance is not Euclidean, Manhattan or Minkowski without weights")
    if model.weights not in (None, "uniform", "distance"):
        raise Unsupported("its weights come from a function")
    if is_sparse(model._fit_X):
        raise Unsupported("it was fitted on a sparse matrix")
    if not 0 < model.n_neighbors < model.n_samples_fit_:
        raise Unsupported("it has no more training rows than neighbours")
    unnamed, has_tree = copy.copy(model), model._fit_method != "brute"
    vars(unnamed).pop("feature_names_in_", None)
    rules: dict[str, Any] = {"dtype": np.float64, "absent": None}
    return Neighbours(
        points=_dense(model._fit_X),
        power=float(power),
        count=int(model.n_neighbors),
        by_distance=model.weights == "distance",
        targets=targets,
        search=unnamed.kneighbors,
        has_tree=has_tree,
        base=np.zeros(n_outputs),
        head=head,
        encode=Encoding(**rules)
        if has_tree
        else SearchEncoding(fitted=model._fit_X.dtype, **rules),
    )


def _read_neighbours_regressor(model: Any) -> Neighbours:
    require_fitted(model, "_y")
    if model._y.dtype.kind not in "biuf" or model._y.dtype == np.float16:
        raise Unsupported(f"it was fitted on targets of dtype {model._y.dtype}")
    targets = _dense(model._y).reshape(len(model._y), -1)
    is_single = model._y.dtype == np.float32 and model.weights != "distance"
    head = Head(np.float32 if is_single else np.float64, links.identity)
    return _neighbours(model, targets, targets.shape[1], head)


def _read_neighbours_classifier(model: Any) -> Neighbours:
    require_fitted(model, "_y")
    codes = model._y.reshape(len(model._y), -1).astype(np.int64)
    if not model.outputs_2d_:
        if len(model.classes_) < 2:
            raise Unsupported("the classifier knows one class only")
        return _neighbours(model, codes, len(model.classes_), Head(np.float64, _shares, "margin"))
    # Each target gets an output for every class that any has.
    classes = np.unique(np.concatenate(model.classes_))
    for target, own in enumerate(model.classes_):
        codes[:, target] = np.searchsorted(classes, own)[codes[:, target]] + target * len(classes)
    link = _shares_of_second_class if len(classes) == 2 else links.identity
    head = Head(np.float64, link, label=partial(_label_each_target, len(classes)))
    return _neighbours(model, codes, codes.shape[1] * len(classes), head)


def _shares(weights: Array) -> Array:
    return namespace(weights).divide(weights, weights.sum(axis=1, keepdims=True), out=weights)


def _shares_of_second_class(weights: Array) -> Array:
    return weights[:, 1::2] / (weights[:, ::2] + weights[:, 1::2])


def _label_each_target(n_classes: int, weights: Array) -> Array:
    by_target = weights.reshape(len(weights), -1, n_classes, weights.shape[2])
    return by_target.argmax(axis=2).astype(np.int32)


READERS: dict[str, Reader] = {
    "sklearn.SVC": _read_support_vector_classifier,
    "sklearn.NuSVC": _read_support_vector_classifier,
    "sklearn.SVR": _read_libsvm,
    "sklearn.NuSVR": _read_libsvm,
    "sklearn.OneClassSVM": _read_libsvm,
    "sklearn.KernelRidge": _read_kernel_ridge,
    "sklearn.GaussianProcessRegressor": _read_process,
    "sklearn.KNeighborsClassifier": _read_neighbours_classifier,
    "sklearn.KNeighborsRegressor": _read_neighbours_regressor,
}
