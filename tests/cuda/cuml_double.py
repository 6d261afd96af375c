"""Stand-ins for cuML, cuml.accel and RMM 26.10. scikit-learn fits; they predict as cuML does."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy import special
from sklearn import base, ensemble, linear_model, preprocessing, svm

from tests.cuda import cudf_double as cudf
from tests.cuda import cupy_double as cupy

_settings = SimpleNamespace(output_type=None)


@contextlib.contextmanager
def using_output_type(output_type):
    previous, _settings.output_type = _settings.output_type, output_type
    try:
        yield
    finally:
        _settings.output_type = previous


def _type_of(X):
    kinds = {cupy.ndarray: "cupy", cudf.DataFrame: "cudf", pd.DataFrame: "pandas"}
    return kinds.get(type(X), "numpy")


def _on_host(X):
    return X.to_pandas() if hasattr(X, "to_pandas") else cupy.unwrap(X, host_arrays=True)


def _as_type(values, output_type):
    output_type = _settings.output_type or output_type
    if output_type == "cupy" and values.dtype.kind in "OU":
        raise TypeError(f"output_type='cupy' doesn't support outputs of dtype {values.dtype}")
    if output_type in ("numpy", "cupy"):
        return values if output_type == "numpy" else cupy.ndarray(values)
    is_series = values.ndim == 1 or values.shape[1] == 1
    host = pd.Series(values.ravel()) if is_series else pd.DataFrame(values)
    return host if output_type == "pandas" else cudf.from_pandas(host)


class Base(base.BaseEstimator):
    def __init__(self, **settings):
        self._settings = settings

    def __init_subclass__(cls):
        cls.__module__ = "cuml.models"

    def fit(self, X, y):
        self._input_type, X = _type_of(X), _on_host(X)
        self._dtype = np.float32 if np.asarray(X).dtype == np.float32 else np.float64
        self._fitted = self._cpu_class(**self._settings).fit(X, _on_host(y))
        for name in "n_features_in_", "feature_names_in_", "classes_":
            if hasattr(self._fitted, name):
                setattr(self, name, getattr(self._fitted, name))
        return self

    def _scores(self, X):
        X = np.asarray(_on_host(X), self._dtype)
        if not np.isfinite(X).all():
            raise ValueError("Input X contains NaN or infinity.")
        return self._of_rows(X)

    def predict(self, X):
        found = self._scores(X)
        if hasattr(self, "classes_"):
            found = self.classes_[found.argmax(1) if found.ndim > 1 else (found > 0).astype(int)]
        return _as_type(found, _type_of(X))


class _Linear(Base):
    coef_ = property(lambda self: _as_type(self._term("coef_"), self._input_type))
    intercept_ = property(lambda self: _as_type(self._term("intercept_").ravel(), self._input_type))

    def _term(self, name):
        return np.asarray(getattr(self._fitted, name), self._dtype)

    def _of_rows(self, X):
        found = X @ self._term("coef_").T + self._term("intercept_")
        return found.ravel() if found.size == len(X) else found


class Ridge(base.RegressorMixin, _Linear):
    _cpu_class = linear_model.Ridge


class LinearSVC(base.ClassifierMixin, _Linear):
    _cpu_class = svm.LinearSVC

    def decision_function(self, X):
        return _as_type(self._scores(X), _type_of(X))


class LogisticRegression(LinearSVC):
    _cpu_class = linear_model.LogisticRegression

    def predict_proba(self, X):
        scores = self._scores(X)
        scores = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
        return _as_type(special.softmax(scores, axis=1), _type_of(X))


class _Forest(Base):
    """Its thresholds are values of the training rows, and it compares in their dtype."""

    def fit(self, X, y):
        super().fit(X, y)
        columns = np.asarray(_on_host(X), self._dtype).T
        self._trees = [self._fields(each.tree_, columns) for each in self._fitted.estimators_]
        return self

    def _fields(self, tree, columns):
        is_leaf, values = tree.children_left < 0, tree.value[:, 0].astype(self._dtype)
        width, columns = values.shape[1], columns[np.maximum(tree.feature, 0)]
        below = np.where(columns <= tree.threshold[:, None], columns, -np.inf)
        return {
            "cleft": tree.children_left.astype(np.int32),
            "cright": tree.children_right.astype(np.int32),
            "split_index": np.maximum(tree.feature, -1).astype(np.int32),
            "threshold": np.where(is_leaf, 0, below.max(axis=1)),
            "cmp": np.where(is_leaf, 0, 3).astype(np.int8),
            "has_categorical_split": np.zeros(1, np.uint8),
            "leaf_value": values[:, 0] * (is_leaf & (width == 1)),
            "leaf_vector": values[is_leaf & (width > 1)].ravel(),
            "leaf_vector_begin": ((is_leaf.cumsum() - 1) * width * is_leaf).astype(np.uint64),
            "values": values,
        }

    def _of_rows(self, X):
        def leaf(tree, row, node=0):
            while tree["cleft"][node] >= 0:
                left = row[tree["split_index"][node]] <= tree["threshold"][node]
                node = tree["cleft" if left else "cright"][node]
            return tree["values"][node]

        found = np.mean([[leaf(tree, row) for row in X] for tree in self._trees], axis=0)
        return found if hasattr(self, "classes_") else found.ravel()

    def as_treelite(self):
        width = self._trees[0]["values"].shape[1]
        header = {
            "leaf_vector_shape": np.array([1, width]),
            "average_tree_output": np.ones(1, np.uint8),
            "base_scores": np.zeros(width),
            "postprocessor": "identity_multiclass" if width > 1 else "identity",
        }
        return SimpleNamespace(
            num_tree=len(self._trees),
            get_header_accessor=lambda: SimpleNamespace(get_field=header.__getitem__),
            get_tree_accessor=lambda at: SimpleNamespace(get_field=self._trees[at].__getitem__),
        )


class RandomForestRegressor(base.RegressorMixin, _Forest):
    _cpu_class = ensemble.RandomForestRegressor


class RandomForestClassifier(base.ClassifierMixin, _Forest):
    _cpu_class = ensemble.RandomForestClassifier

    def predict_proba(self, X):
        return _as_type(self._scores(X), _type_of(X))


class ProxyBase(base.BaseEstimator):
    """It passes for scikit-learn's class, and falls back to that for settings that cuML lacks."""

    __module__ = "cuml.accel.estimator_proxy"

    def __init__(self, **settings):
        self._cpu, self._gpu = self._cpu_class(**settings), None
        if self._gpu_class and not settings.keys() & {"positive", "ccp_alpha"}:
            self._gpu = self._gpu_class(**settings)

    def __sklearn_tags__(self):
        return self._cpu.__sklearn_tags__()

    def __sklearn_is_fitted__(self):
        return hasattr(self._cpu, "n_features_in_")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("predict", "predict_proba") and self._gpu is not None:
            return getattr(self._gpu, name)
        return getattr(self._cpu, name)

    def fit(self, X, y=None):
        self._cpu.fit(X, y)
        if self._gpu is not None:
            self._gpu.fit(X, y)
        return self


def _proxy(cpu_class, gpu_class=None):
    members = {"_cpu_class": cpu_class, "_gpu_class": gpu_class}
    members["__module__"] = cpu_class.__module__.rpartition(".")[0]
    return type(cpu_class.__name__, (ProxyBase,), members)


def is_proxy(thing):
    return issubclass(thing if isinstance(thing, type) else type(thing), ProxyBase)


def rmm_cupy_allocator(size):
    raise NotImplementedError("Arrays are in host memory. Only the choice of it is followed.")


class _Resources:
    class CudaMemoryResource:
        pass

    class PoolMemoryResource:
        def __init__(self, upstream, initial_pool_size):
            pass

    def __init__(self):
        self._current = self.CudaMemoryResource()

    def get_current_device_resource(self):
        return self._current

    def set_current_device_resource(self, resource):
        self._current = resource


def other_modules():
    """By the names under which they are imported."""
    proxies = {
        "linear_model": _proxy(linear_model.Ridge, Ridge),
        "ensemble": _proxy(ensemble.RandomForestRegressor, RandomForestRegressor),
        "preprocessing": _proxy(preprocessing.StandardScaler),
        "svm": _proxy(svm.SVR),
    }
    return {
        "rmm": SimpleNamespace(mr=_Resources()),
        "rmm.allocators.cupy": SimpleNamespace(rmm_cupy_allocator=rmm_cupy_allocator),
        "cuml.accel.estimator_proxy": SimpleNamespace(is_proxy=is_proxy),
    } | {
        f"cuml.accel._overrides.sklearn.{module}": SimpleNamespace(**{kind.__name__: kind})
        for module, kind in proxies.items()
    }
