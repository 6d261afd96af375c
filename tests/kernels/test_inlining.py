"""What keeps the import and the first call short."""

import gc
import subprocess
import sys

import numba
import numpy as np
import pytest

from gpu_pfi_kernels import inlining
from gpu_pfi_kernels.kernel import portable
from tests.support.paths import calls_of


@pytest.mark.parametrize("collects", [True, False])
def test_helpers_are_only_linked_and_the_collector_is_left_as_it_was(collects):
    @portable
    def halved(number):
        return number // 2

    @portable
    def steps_to_one(number):
        count = 0
        while number > 1:
            number, count = halved(number), count + 1
        return count

    compiled = numba.njit(pipeline_class=inlining.KernelCompiler)(lambda n: steps_to_one(n))
    try:
        (gc.enable if collects else gc.disable)()
        with calls_of(inlining._ForLinking, "_finalize_specific") as libraries:
            assert compiled(np.int64(1000)) == 9
        assert gc.isenabled() == collects
    finally:
        gc.enable()
    assert len(libraries) == 2


def test_the_import_loads_no_heavy_library():
    heavy = "catboost cupy dask lightgbm matplotlib narwhals numba.cuda pandas polars pyarrow "
    heavy += "scipy.linalg scipy.sparse scipy.special scipy.stats sklearn torch xgboost"
    code = "import sys, gpu_pfi; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gpu_pfi" in loaded and not set(heavy.split()) & set(loaded)
