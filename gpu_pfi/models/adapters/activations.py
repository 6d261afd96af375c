"""How large the arrays are that a torch module makes, which decides the batch that suits it."""

import sys
from collections.abc import Callable
from typing import Any

from gpu_pfi.backend.arrays import is_instance


def largest_activation(module: Any, call: Callable[[], object], n_rows: int) -> int:
    """For each row, the bytes of the largest tensor that `call` makes; 0 if none is seen.

    It watches torch's functions, since hooks would be a change to the user's module.
    """
    torch = sys.modules["torch"]
    if any(map(_is_compiled, module.modules())):  # Its widest layer is all that shows.
        return max(
            (len(each) * each.itemsize for each in module.parameters() if each.ndim == 1), default=0
        )
    sizes = [0]

    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            answer = function(*args, **kwargs or {})
            made = answer[0] if isinstance(answer, tuple) and answer else answer
            # A view takes no memory, and what comes of a weight alone does not grow with the rows.
            if isinstance(made, torch.Tensor) and made.layout == torch.strided:
                of_weight = args and isinstance(args[0], torch.nn.Parameter)
                if not (of_weight or (made._is_view() and made._base.nbytes != made.nbytes)):
                    sizes.append(made.nbytes)
            return answer

    with Watching():
        call()
    return max(sizes) // n_rows


def _is_compiled(module: Any) -> bool:
    """Such a module runs no Python, or would compile itself again to be watched."""
    compiled = hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)
    return bool(compiled) or is_instance(module, "torch.jit", "ScriptModule")
