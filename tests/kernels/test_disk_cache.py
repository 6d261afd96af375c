"""A damaged or unwritable cache of compiled kernels costs one compile, and no wrong answer."""

import importlib.util
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from itertools import product

import numba
import numpy as np
import pytest

from gpu_pfi_kernels.kernel import host_function
from tests.kernels.doubling import count_compiles

RUBBISH = np.random.default_rng(0).bytes(500)
DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "rubbish": lambda data: RUBBISH,
    "hole": lambda data: data[:-900] + bytes(64) + data[-836:],
}
NEEDS_CUDA = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="no numba-cuda")


@pytest.fixture(params=["HOST", "CPU", pytest.param("CUDA", marks=NEEDS_CUDA)])
def kind(request):
    return request.param


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextmanager
def files_limited_to(size):
    """A longer write fails, as on a full disk. Python ignores the signal that comes with it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_damaged_entry_is_compiled_once_and_replaced(kind, cache, pytestconfig):
    assert count_compiles(kind, "float64") == 1
    # A hole in an index might miss the part that is read.
    for how, suffix in sorted(set(product(DAMAGE, ["nbi", "nbc"])) - {("hole", "nbi")}):
        (file,) = cache.rglob(f"*.{suffix}")
        file.write_bytes(DAMAGE[how](file.read_bytes()))
        assert [count_compiles(kind, "float64") for _ in range(2)] == [1, 0], (how, suffix)

    assert count_compiles(kind, "int64") == 1
    shutil.copy(*cache.rglob("*.nbc"))  # One type's code takes the place of the other's.
    assert count_compiles(kind, "float64", "int64") == 1

    another_process = subprocess.run(
        [sys.executable, "-m", "tests.kernels.doubling", kind, "float64", "int64"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONPATH": "kernels"},
        capture_output=True,
        text=True,
    )
    assert another_process.stdout == "0\n", another_process.stderr


def test_a_folder_that_is_full_or_goes_away(kind, cache):
    assert count_compiles(kind, "float64") == 1
    (index,) = cache.rglob("*.nbi")
    index.unlink()
    # An index fits, and compiled code does not. So the new index names the other type's code.
    with files_limited_to(2500):
        assert count_compiles(kind, "int64") == 1
    assert index.exists()
    assert count_compiles(kind, "int64") == 1

    def replace_the_folder():
        shutil.rmtree(cache)
        cache.touch()

    assert count_compiles(kind, "int64", before_calls=replace_the_folder) == 1


def test_with_no_folder_to_write_to(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    double = host_function(lambda value: 2 * value)
    assert (double(21), double.stats.cache_path) == (42, None)
