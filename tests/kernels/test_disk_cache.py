"""A damaged or unwritable cache of compiled kernels costs one compile, and no wrong answer."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

# Each name makes functions with cache files of their own, so one process serves every case.
PROGRAM = """
import json, os, resource, shutil, signal, sys
from types import SimpleNamespace

import numpy as np
from gpu_pfi_kernels.kernel import host_function, kernel

kind, mishap, *names = sys.argv[1:]


@kernel()
def double(team, values):
    values[0] *= 2


def make(name):
    def host(values):
        values[0] *= 2

    host.__name__ = double.body.__name__ = name
    if kind == "host":
        compiled = host_function(host)
        return compiled, compiled
    if kind == "cpu":
        compiled = type(double).on_cpu.func(double)
        return compiled, lambda values: compiled(np.empty(0, np.int32), (values,))
    compiled = cuda.compiled.__wrapped__(double)

    def compile_only(values):
        made = compiled.compile(tuple(map(compiled.typeof_pyval, (1, (values,)))))
        assert made.argument_types[1][0].dtype.name == values.dtype.name
        values[0] *= 2

    return compiled, compile_only


if kind == "cuda":
    from gpu_pfi_kernels import cuda
    from numba.cuda import codegen, dispatcher

    # With no card, a kernel is compiled and stored, but never loaded by a driver.
    card = SimpleNamespace(compute_capability=(8, 0))
    dispatcher.get_current_device = cuda.cuda.get_current_device = lambda: card
    codegen.devices.get_context = lambda: SimpleNamespace(device=card)
    codegen.JITCUDACodegen.magic_tuple = lambda self: card.compute_capability
    dispatcher._Kernel.bind = lambda self: None

functions = {name: make(name) for name in names}
if mishap == "full":  # an index fits, and compiled code does not
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))
if mishap == "replaced":
    shutil.rmtree(os.environ["NUMBA_CACHE_DIR"])
    open(os.environ["NUMBA_CACHE_DIR"], "w").close()
compiles = {}
for name, (compiled, run) in functions.items():
    for dtype in ["float64", "int64"][:: -1 if mishap == "full" else 1] * 2:
        values = np.array([21], dtype)
        run(values)
        assert values[0] == 42
    compiles[name] = sum(compiled.stats.cache_misses.values())
print(json.dumps(compiles))
"""

RUBBISH = np.random.default_rng(0).bytes(500)
DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "rubbish": lambda data: RUBBISH,
    "hole": lambda data: data[:-900] + bytes(64) + data[-836:],
}
NEEDS_CUDA = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="no numba-cuda")


@pytest.fixture(params=["host", "cpu", pytest.param("cuda", marks=NEEDS_CUDA)], ids=str.upper)
def count_compiles(request, tmp_path, pytestconfig):
    """Runs a new process, which calls each named function with two types."""
    program, root = tmp_path / "program.py", pytestconfig.rootpath
    program.write_text(PROGRAM)
    settings = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(root / "kernels")}

    def run(names, mishap="none"):
        command = [sys.executable, program, request.param, mishap, *names]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_damaged_entry_is_compiled_once_and_replaced(count_compiles, tmp_path):
    cases = {f"{how}_{suffix}": (how, suffix) for how in DAMAGE for suffix in ("nbi", "nbc")}
    del cases["hole_nbi"]  # it might miss the part that is read
    names, cache = [*cases, "swapped", "sound"], tmp_path / "cache"
    assert count_compiles(names) == dict.fromkeys(names, 2)
    for name, (how, suffix) in cases.items():
        for file in cache.rglob(f"*{name}*.{suffix}"):
            file.write_bytes(DAMAGE[how](file.read_bytes()))
    first, second = cache.rglob("*swapped*.nbc")
    shutil.copy(first, second)
    assert count_compiles(names) == dict.fromkeys(cases, 2) | {"swapped": 1, "sound": 0}
    assert count_compiles(names) == dict.fromkeys(names, 0)


def test_a_folder_that_is_full_or_goes_away(count_compiles, tmp_path):
    assert count_compiles(["one"]) == {"one": 2}
    (index,) = (tmp_path / "cache").rglob("*one*.nbi")
    index.unlink()
    # The new index names the old data files, each for the other's types.
    assert count_compiles(["one"], "full") == {"one": 2}
    assert index.exists()
    assert count_compiles(["one"]) == {"one": 2}
    assert count_compiles(["one"], "replaced") == {"one": 2}


def test_with_no_folder_to_write_to(monkeypatch):
    from gpu_pfi_kernels.kernel import host_function

    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    double = host_function(lambda value: 2 * value)
    assert (double(21), double.stats.cache_path) == (42, None)
