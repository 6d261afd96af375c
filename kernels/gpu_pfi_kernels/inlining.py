"""Shortens the first call, by not finishing the functions that are only ever inlined.

Numba optimises each helper and makes its machine code, and then does both again for every caller
up to the kernel. Only the kernel's code is run. There is no public option for this, so a helper
gets a library that leaves those steps out. If a release renames them, it merely does them again.
"""

import gc
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _ForLinking(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        """Callers get a copy of the functions. LLVM emits no code for those that are left."""
        self._finalized = True
        self._shared_module = self._get_module_for_linking().clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_specific()


class KernelCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        """Compiling makes many objects, so the collector would scan all of the user's often."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class HelperCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _ForLinking(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


HELPER_OPTIONS = {
    "_nrt": False,
    "forceinline": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": HelperCompiler,
}
