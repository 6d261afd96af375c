"""The tests of cuDF and cuML on their stand-ins, in the simulator. Run it as `simulated.py` is."""

import sys

import pytest

from tests.cuda import cudf_double, cuml_double, cupy_double
from tests.test_rapids import *  # noqa: F403

# The kernels' integers are meant to wrap around.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar:RuntimeWarning")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    modules = {"cudf": cudf_double, "cuml": cuml_double, **cuml_double.other_modules()}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    # Importing either library does this.
    monkeypatch.setattr(cupy_double._process, "allocator", cuml_double.rmm_cupy_allocator)
