"""Folding linear steps, such as PCA, into the linear model that follows them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.models.forms import Linear
from gpu_pfi.models.pipelines.known import SELECTORS, Step, class_of


class _Affine(NamedTuple):
    """A step that makes `(X - centre) @ matrix * scale + shift`. None leaves a term out."""

    centre: HostArray | None = None
    matrix: Any = None
    scale: HostArray | None = None
    shift: HostArray | None = None


def can_fold(steps: Sequence[Step]) -> bool:
    return all(class_of(s) in _AFFINE and not getattr(s, "clip", False) for _, s in steps)


def folded(steps: Sequence[Step], form: Linear) -> Linear:
    """The model as a function of what the first of these steps is given."""
    weights, base = form.weights, form.base
    for _, step in reversed(steps):
        centre, matrix, scale, shift = _AFFINE[class_of(step)](step)
        if shift is not None:
            base = base + shift @ weights
        if scale is not None:
            weights = weights * scale[:, None]
        if matrix is not None:
            # Discriminant analysis keeps more directions than it gives.
            weights = np.ascontiguousarray(matrix[:, : len(weights)] @ weights)
        if centre is not None:
            base = base - centre @ weights
    return replace(form, weights=weights, base=base)


def _inverse(scale: HostArray | None) -> HostArray | None:
    return None if scale is None else 1 / scale.astype(np.float64)


def _principal_components(step: Any) -> _Affine:
    spread = np.sqrt(step.explained_variance_)
    spread = np.maximum(spread, np.finfo(spread.dtype).eps)
    return _Affine(step.mean_, step.components_.T, _inverse(spread if step.whiten else None))


def _projection(step: Any) -> _Affine:
    return _Affine(matrix=step.components_.T)


def _selection(step: Any) -> _Affine:
    from scipy import sparse

    return _Affine(
        matrix=sparse.eye_array(step.n_features_in_, format="csc")[:, step.get_support()]
    )


_AFFINE: dict[str | None, Callable[[Any], _Affine]] = {
    "sklearn.FastICA": lambda s: _Affine(s.mean_ if s.whiten else None, s.components_.T),
    "sklearn.GaussianRandomProjection": _projection,
    "sklearn.IncrementalPCA": _principal_components,
    "sklearn.LinearDiscriminantAnalysis": lambda s: _Affine(
        s.xbar_ if s.solver == "svd" else None, s.scalings_
    ),
    "sklearn.MaxAbsScaler": lambda s: _Affine(scale=_inverse(s.scale_)),
    "sklearn.MinMaxScaler": lambda s: _Affine(scale=s.scale_, shift=s.min_),
    "sklearn.PCA": _principal_components,
    "sklearn.RobustScaler": lambda s: _Affine(s.center_, scale=_inverse(s.scale_)),
    "sklearn.SparseRandomProjection": _projection,
    "sklearn.StandardScaler": lambda s: _Affine(
        s.mean_ if s.with_mean else None, scale=_inverse(s.scale_)
    ),
    "sklearn.TruncatedSVD": _projection,
    **dict.fromkeys(SELECTORS, _selection),
}
