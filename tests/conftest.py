"""One test body for both devices. `pytest -m gpu` selects the tests that use a GPU."""

import inspect
import os
import re

import pytest

# Set before NumPy loads. Test workers run side by side, and the models here are too small to share.
for variable in (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "POLARS_MAX_THREADS",
):
    os.environ.setdefault(variable, "1")
os.environ.setdefault("LOKY_MAX_CPU_COUNT", "2")  # what n_jobs=-1 counts

pytest.register_assert_rewrite("tests.support")

GPU_DATA = re.compile(r"\b(cupy|cudf|cuda)\b")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A GPU that is present but does not work fails its tests; it does not skip them."""
    from gpu_pfi.backend.device_choice import count_gpus

    if request.param == "cuda":
        if not count_gpus():
            pytest.skip("needs a GPU")
        pytest.importorskip("cupy")
    return request.param


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available():
        pytest.skip("needs a GPU")
    return cupy


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: uses a GPU, and is skipped where there is none")


def pytest_itemcollected(item):
    """Marks the tests that put their own data on a GPU."""
    function = getattr(item, "function", None)
    if function is None or item.path.parent.name == "cuda":
        return
    case = item.name.partition("[")[2]
    guarded = item.path.name == "test_tables.py" and "cuda_library(" in inspect.getsource(function)
    if "cupy" in item.fixturenames or guarded or GPU_DATA.search(case):
        item.add_marker(pytest.mark.gpu)
