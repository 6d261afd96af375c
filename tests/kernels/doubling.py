"""A tiny function, compiled in each of the ways that the kernels are. Run it to count compiles."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gpu_pfi_kernels.kernel import Kernel, host_function, kernel


@kernel()
def double(team, values):
    values[0] *= 2


def _for_the_host(patch):
    def double(values):
        values[0] *= 2

    compiled = host_function(double)
    return compiled, compiled


def _for_the_cpu(patch):
    compiled = Kernel.on_cpu.func(double)
    return compiled, lambda values: compiled(np.empty(0, np.int32), (values,))


def _for_cuda(patch):
    """With no card, a kernel is compiled and stored, but never loaded by a driver."""
    from gpu_pfi_kernels import cuda  # isort: skip
    from numba.cuda import codegen, dispatcher

    card = SimpleNamespace(compute_capability=(8, 0))
    patch.setattr(dispatcher, "get_current_device", lambda: card, raising=False)
    patch.setattr(cuda.cuda, "get_current_device", lambda: card)
    patch.setattr(codegen.devices, "get_context", lambda: SimpleNamespace(device=card))
    patch.setattr(codegen.JITCUDACodegen, "magic_tuple", lambda self: card.compute_capability)
    patch.setattr(dispatcher._Kernel, "bind", lambda self: None)
    compiled = cuda.compiled.__wrapped__(double)

    def compile_only(values):
        made = compiled.compile(tuple(map(compiled.typeof_pyval, (1, (values,)))))
        assert made.argument_types[1][0].dtype.name == values.dtype.name
        values[0] *= 2

    return compiled, compile_only


MAKERS = {"HOST": _for_the_host, "CPU": _for_the_cpu, "CUDA": _for_cuda}


def count_compiles(kind, *dtypes, before_calls=lambda: None):
    """Call a new function, which has only the disk cache to go by, twice with each type."""
    with pytest.MonkeyPatch.context() as patch:
        compiled, run = MAKERS[kind](patch)
        before_calls()
        for dtype in dtypes * 2:
            values = np.array([21], dtype)
            run(values)
            assert values[0] == 42
    return sum(compiled.stats.cache_misses.values())


if __name__ == "__main__":
    from tests.kernels import doubling  # A cache key holds the name of the kernel's module.

    print(doubling.count_compiles(*sys.argv[1:]))
