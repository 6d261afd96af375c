"""X as a dict or a tuple, for a torch module with several inputs."""

import inspect
import re
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.data.conversion import parts_of, with_parts
from gpu_pfi.models.adapters.tensors import as_tensor, survey


class PartFeeder:
    """Calls a module, or its `forward=`, with each part as a tensor of the part's own dtype.

    Only a module that refuses a part's floats, as it does NumPy's float64, gets them in its own.
    """

    def __init__(
        self, X: Any, function: Callable[..., Any], whole: bool, device: Any, dtype: Any
    ) -> None:
        """`X` has all rows. With `whole`, the function takes the dict or tuple itself."""
        self._device, self._dtype = device, dtype
        # The survey of a cast reads all rows, so integers, which are never cast, are spared it.
        own = {key: survey(part, None) for key, part in parts_of(X).items()}
        self.refused = {key: found for key, found in own.items() if found.dtype is None}
        """The parts that no tensor holds, such as text. They are passed as they are."""

        self.all_tensors = not self.refused
        self._losses = {
            key: survey(part, dtype).loss
            for key, part in parts_of(X).items()
            if key not in self.refused and dtype and own[key].dtype.is_floating_point
        }
        self._casts: bool | None = None
        self.unpacking = "" if whole else _unpacking(function, X)
        """What stands before X in the call."""

    def __call__(self, function: Callable[..., Any], X: Any) -> Any:
        tensors = {k: v if k in self.refused else as_tensor(v) for k, v in parts_of(X).items()}
        others = [key for key in self._losses if tensors[key].dtype != self._dtype]
        if others and self._casts is None:
            try:
                # A call that fails may have written to its input.
                answer = self._call(
                    function, X, {key: _cloned(part) for key, part in tensors.items()}
                )
            except (RuntimeError, ValueError) as error:
                if not re.search("type", str(error)):
                    raise
                self._check_casts(others, error)
                self._casts = True
            else:
                self._casts = False
                return answer
        cast = {key: tensors[key].to(self._dtype) for key in others if self._casts}
        return self._call(function, X, tensors | cast)

    def _check_casts(self, keys: list[Hashable], error: Exception) -> None:
        for key in keys:
            if loss := self._losses[key]:
                raise ValueError(
                    f"The model refused the dtypes of X, and X[{key!r}] cannot be cast for it: "
                    f"{loss}. Give each part of X the dtype that the model takes."
                ) from error

    def _call(self, function: Callable[..., Any], X: Any, tensors: dict[Hashable, Any]) -> Any:
        moved: dict[Any, Any] = {
            key: part if key in self.refused else part.to(self._device).contiguous()
            for key, part in tensors.items()
        }
        if self.unpacking == "**":
            return function(**moved)
        if self.unpacking == "*":
            return function(*moved.values())
        return function(with_parts(X, moved))


def _cloned(part: Any) -> Any:
    return part.clone() if isinstance(part, sys.modules["torch"].Tensor) else part


def _unpacking(function: Any, X: Any) -> str:
    """A dict is unpacked if its keys are parameters of the module, and fill all that need it."""
    if not isinstance(X, Mapping):
        return "*"
    # These wrappers take any arguments, and pass them on.
    wrappers = "DataParallel", "DistributedDataParallel"
    while hasattr(function, "_orig_mod") or is_instance(function, "torch.nn.parallel", *wrappers):
        function = function._orig_mod if hasattr(function, "_orig_mod") else function.module
    forward = getattr(function, "forward", function)
    if schema := getattr(forward, "schema", None):  # TorchScript has no Python signature.
        return "**" if X.keys() <= {each.name for each in schema.arguments[1:]} else ""
    try:
        inspect.signature(forward).bind(**X)
    except (TypeError, ValueError):
        return ""
    return "**"
