"""cuDF, cuML and RMM. Without them, `cuda/simulated_rapids.py` runs these tests on stand-ins."""

import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import gpu_pfi
from gpu_pfi.backend.allocators import from_pool
from gpu_pfi.backend.arrays import to_host
from gpu_pfi.backend.devices import Gpu
from gpu_pfi.backend.memory import Budget
from gpu_pfi.backend.threads import in_order
from gpu_pfi.data import as_table, as_vector
from gpu_pfi.data.conversion import frame_columns
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.models.recognition import exact_class, is_plain
from gpu_pfi.options import Options
from tests.support.paths import streaming
from tests.support.reference import assert_matches, loop, model_score

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 3))
Y = X[:, 0] + 2 * X[:, 1] + RANDOM.normal(size=24)
TARGETS = {"values": Y, "two": np.where(Y > 0, "yes", "no"), "three": np.digitize(Y, [-1, 1])}
MIXED = pd.DataFrame({"a": X[:, 0], "b": X[:, 1]}, dtype="f4").assign(c=np.arange(24, dtype="i4"))
RUN = {"n_repeats": 3, "seed": 0, "n_jobs": 1}
TREES = {"n_estimators": 3, "max_depth": 3, "random_state": 0}

pytestmark = pytest.mark.filterwarnings("ignore:The number of bins")


@pytest.fixture
def cudf(cupy):
    return pytest.importorskip("cudf")


@pytest.fixture
def cuml(cupy):
    return pytest.importorskip("cuml")


@pytest.fixture
def proxy(cuml):
    def make(module, name, **settings):
        overrides = pytest.importorskip(f"cuml.accel._overrides.sklearn.{module}")
        return getattr(overrides, name)(**settings)

    return make


def check_run(model, given, rows, y, metric, engine, **options):
    """`rows` is `given` on the host."""
    result = gpu_pfi.permutation_importance(model, given, y, metric=metric, **RUN | options)
    assert result.engine == engine
    assert_matches(result, loop(lambda X: model_score(model, X, y, metric), rows), 1e-5)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_frame_becomes_an_array_only_if_the_wider_copy_fits(cudf, on_gpu):
    frame, size = cudf.from_pandas(MIXED) if on_gpu else MIXED, MIXED.size * 8
    data = Dataset.checked(frame, Y, Options())
    tight, ample = Budget(3 * size - 12), Budget(3 * size + 12)  # A third can be spared.
    assert data.table_on(Gpu(0), tight) is data.table
    assert tight.left == 3 * size - 12
    assert_array_equal(data.table_on(Gpu(0), ample).view(slice(None)).get(), MIXED.to_numpy())
    assert ample.left == 2 * size + 12


def test_only_exact_numbers_become_an_array(cudf):
    def moved(values, dtype):
        column = pd.array(values, dtype)
        table = as_table(cudf.from_pandas(pd.DataFrame({"a": np.float32([1, 2]), "b": column})))
        return None if table.on_gpu() is table else table.on_gpu().view(slice(None)).get()

    assert_array_equal(moved([3, None], "Int8"), [[1, 3], [2, np.nan]])
    assert moved([True, False], "bool").dtype == np.float32
    assert moved([True, None], "boolean") is None
    assert moved([2**53 + 1, 0], "int64") is None


def test_a_frame_beyond_the_limit_is_encoded_in_blocks(cudf, monkeypatch):
    monkeypatch.setattr(Budget, "spare", 0)
    monkeypatch.setattr(Budget, "fitting", lambda self, size: 16)
    model, frame = Ridge().fit(MIXED, Y), cudf.from_pandas(MIXED)
    monkeypatch.setattr(type(as_table(frame)), "on_gpu", None)
    with streaming():
        check_run(model, frame, MIXED, Y, "mae", "linear", device="cuda")


def test_integer_categories_with_nulls(cudf):
    host = MIXED.assign(c=pd.Categorical([30, None, 10] * 8, categories=[30, 20, 10]))
    frame = cudf.from_pandas(host)
    table = as_table(frame)
    assert_array_equal(to_host(table.column(2)), [30, np.nan, 10] * 8)
    assert_array_equal(to_host(as_vector(frame.iloc[:3, 2], "within")), [30, np.nan, 10])
    codes = table.codes(np.array([2]), slice(0, 24)).get()
    assert_array_equal(pd.factorize(codes)[0], [0, 1, 2] * 8)
    column = frame_columns(frame, "cudf")[2]
    assert (column.values.get().tolist(), column.labels) == ([0, -1, 2] * 8, [30, 20, 10])
    y = np.tile([0.0, 5, 9], 8) + X[:, 0]
    model = HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=4).fit(host, y)
    check_run(model, frame, host, y, "mse", "forest", device="cuda")


def allocators_in_a_run():
    """In the calling thread, and in a worker."""
    gpu, current = Gpu(0), sys.modules["cupy"].cuda.get_allocator
    with gpu.active(), gpu.active():
        return current(), *in_order(lambda _: current(), [0], gpu, 1)


def test_arrays_are_pooled_after_cudf_is_imported(cudf, cupy):
    before = cupy.cuda.get_allocator()
    assert before is sys.modules["rmm.allocators.cupy"].rmm_cupy_allocator
    assert allocators_in_a_run() == (from_pool, from_pool)
    assert cupy.cuda.get_allocator() is before


def test_the_copy_of_x_is_not_left_to_the_pool(cudf, cupy, monkeypatch):
    data, seen = Dataset.checked(X, Y, Options()), []
    monkeypatch.setattr(data.table, "on_gpu", lambda: seen.append(cupy.cuda.get_allocator()))
    with Gpu(0).active():
        data.table_on(Gpu(0), Budget(1 << 20))
    assert seen == [cupy.cuda.get_allocator()]


def test_the_users_own_allocator_is_kept(cudf, cupy):
    own = cupy.cuda.MemoryPool().malloc
    with cupy.cuda.using_allocator(own):
        assert allocators_in_a_run() == (own, own)


def test_the_users_rmm_pool_is_kept(cudf, cupy):
    resources = sys.modules["rmm"].mr
    plain = resources.get_current_device_resource()
    resources.set_current_device_resource(resources.PoolMemoryResource(plain, 1 << 20))
    try:
        assert allocators_in_a_run() == (cupy.cuda.get_allocator(),) * 2
    finally:
        resources.set_current_device_resource(plain)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "target", "metric"),
    [
        ("Ridge", "values", "mse"),
        ("LogisticRegression", "two", "logloss"),
        ("LogisticRegression", "three", "logloss"),
        ("LinearSVC", "three", "accuracy"),
        ("RandomForestRegressor", "values", "mse"),
        ("RandomForestClassifier", "two", "brier"),
        ("RandomForestClassifier", "three", "brier"),
    ],
)
def test_cuml_models_take_the_fast_engines(cuml, name, target, metric, dtype):
    """The rows are float64 either way, so a cast other than cuML's would cross its thresholds."""
    is_forest, y = "Forest" in name, TARGETS[target]
    model = getattr(cuml, name)(**TREES if is_forest else {}).fit(X.astype(dtype), y)
    check_run(model, X, X, y, metric, "forest" if is_forest else "linear", device="cpu")


def test_coefficients_in_a_frame_that_has_lost_an_axis(cudf, cuml):
    host, y = MIXED[["a"]], np.column_stack([Y, X[:, 0]])
    model = cuml.Ridge().fit(cudf.from_pandas(host), y)
    check_run(model, host, host, y, "mse", "linear", device="cpu")


@pytest.mark.parametrize("engine", ["stacked", "linear"])
def test_text_labels_from_rows_on_the_gpu(cuml, cupy, engine):
    y = TARGETS["two"]
    model = cuml.LogisticRegression().fit(X, y)
    options = RUN | {"metric": "accuracy", "engine": engine}
    result = gpu_pfi.permutation_importance(model, cupy.asarray(X), y, **options)
    assert result.device == "cuda:0"
    assert_matches(result, loop(lambda X: model_score(model, X, y, "accuracy"), X), 1e-9)


def test_a_subclass_of_a_cuml_model_is_only_called(cuml):
    own = type("Own", (cuml.Ridge,), {})
    own.__module__ = __name__
    check_run(own().fit(X, Y), X, X, Y, "mse", "stacked", device="cpu")


@pytest.mark.parametrize(
    ("module", "name", "settings", "on_gpu", "engine"),
    [
        ("linear_model", "Ridge", {}, True, "linear"),
        ("linear_model", "Ridge", {"positive": True}, False, "linear"),
        ("ensemble", "RandomForestRegressor", TREES, True, "forest"),
        ("ensemble", "RandomForestRegressor", TREES | {"ccp_alpha": 0.01}, False, "forest"),
    ],
)
def test_a_proxy_is_read_as_the_model_that_predicts(proxy, module, name, settings, on_gpu, engine):
    model = proxy(module, name, **settings).fit(X, Y)
    assert (model._gpu is not None) == on_gpu
    check_run(model, X, X, Y, "mse", engine, device="cpu")


def test_no_proxy_passes_for_scikit_learns_class(proxy):
    scaler = proxy("preprocessing", "StandardScaler").fit(X)
    assert type(scaler).__module__ == "sklearn.preprocessing"
    assert exact_class(scaler) is None
    assert not is_plain(scaler)
    pipeline = make_pipeline(scaler, Ridge().fit(scaler.transform(X), Y))
    result = gpu_pfi.permutation_importance(pipeline, X, Y, metric="mse", device="cpu", **RUN)
    assert_matches(result, loop(lambda X: model_score(pipeline, X, Y, "mse"), X), 1e-5)
    check_run(proxy("svm", "SVR").fit(X, Y), X, X, Y, "mse", "stacked", device="cpu")
    # cuML draws other bootstrap samples than scikit-learn would from the same seed.
    forest = proxy("ensemble", "RandomForestRegressor", **TREES).fit(X, Y)
    with pytest.raises(ValueError, match="takes scikit-learn's own"):
        gpu_pfi.oob_importance(forest, X, Y)
