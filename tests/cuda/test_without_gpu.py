"""The CUDA path, checked with no GPU: run in the simulator, then compiled for real cards.

Neither shows that a kernel runs on hardware; the tests marked `gpu` do.
"""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

if not importlib.util.find_spec("numba_cuda"):
    pytest.skip("needs numba-cuda", allow_module_level=True)

from tests.cuda import kernels

pytestmark = pytest.mark.xdist_group("simulator")  # so that it runs once

ARCHITECTURES = "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120"
INTEGER_MODULES = "walk", "trace"
"""Their sums must not depend on order, and many cards are slow at float64."""


@pytest.fixture(scope="module")
def simulation(tmp_path_factory, pytestconfig):
    """The finished run, and the argument types with which it launched each kernel."""
    record = tmp_path_factory.mktemp("simulator") / "launches.pickle"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "tests.cuda.simulator", f"--launches={record}"]
    command += sorted(Path(__file__).parent.glob("simulated*.py"))
    finished = subprocess.run(
        command,
        cwd=pytestconfig.rootpath,
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert record.exists(), finished.stdout + finished.stderr
    return finished, pickle.loads(record.read_bytes())


def test_the_simulator_runs_every_kernel_and_equals_the_loop(simulation):
    finished, launches = simulation
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert launches.keys() == kernels.every_kernel().keys() - kernels.CPU_ONLY


def test_every_kernel_compiles_and_keeps_its_values_in_registers(simulation, monkeypatch):
    from gpu_pfi_kernels.cuda import compiled, cuda

    # Compiling a device function asks for the current card. Later cards read the same PTX.
    card = SimpleNamespace(compute_capability=(7, 5))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)
    faults, every_kernel, (_, launches) = [], kernels.every_kernel(), simulation
    for name in sorted(every_kernel.keys() - kernels.CPU_ONLY):
        dispatcher = compiled(every_kernel[name])
        for described in launches[name]:
            types = tuple(map(dispatcher.typeof_pyval, (1, kernels.example(described))))
            ptx, _ = cuda.compile_ptx(dispatcher.py_func, types, cc=card.compute_capability)
            if name.partition(".")[0] in INTEGER_MODULES and ".f64" in ptx:
                faults.append(f"{name} uses float64")
            for architecture in ARCHITECTURES:
                log = link(ptx, architecture)
                spills = re.findall(r"(\d+) bytes spill", log)
                assert spills, log
                if any(map(int, spills)):
                    faults.append(f"{name} spills on {architecture}, given {types}:\n{log}")
    assert not faults, "\n".join(faults)


def link(ptx, architecture):
    """The log of making a cubin."""
    from cuda.bindings import nvjitlink

    options = [f"-arch={architecture}", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        source = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
        return log.decode()
    finally:
        nvjitlink.destroy(linker)
