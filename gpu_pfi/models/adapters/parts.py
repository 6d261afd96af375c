"""X as a dict or a tuple, for a torch module with several inputs."""

import inspect
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.data.conversion import parts_of, with_parts
from gpu_pfi.models.adapters.tensors import as_tensor, survey


class PartFeeder:
    """Calls a module, or its `forward=`, with each part as a tensor of the part's own dtype.

    Only a module that refuses the dtypes, as it does NumPy's float64 and the int8 of a category's
    codes, gets floats in its own dtype and such integers as int64.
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
        narrow = sys.modules["torch"].int8, sys.modules["torch"].int16
        self._narrow = [key for key, found in own.items() if found.dtype in narrow]
        self._casts: bool | None = None
        self.unpacking = "" if whole else _unpacking(function, X)
        """What stands before X in the call."""

    def __call__(self, function: Callable[..., Any], X: Any) -> Any:
        tensors = {k: v if k in self.refused else as_tensor(v) for k, v in parts_of(X).items()}
        others = {key: self._dtype for key in self._losses if tensors[key].dtype != self._dtype}
        others |= dict.fromkeys(self._narrow, sys.modules["torch"].int64)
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
        cast = {key: tensors[key].to(dtype) for key, dtype in others.items() if self._casts}
        return self._call(function, X, tensors | cast)

    def _check_casts(self, keys: Iterable[Hashable], error: Exception) -> None:
        for key in keys:
            if loss := self._losses.get(key):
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
    """X is unpacked if its parts fit the module's parameters, and is one argument otherwise."""
    is_dict = isinstance(X, Mapping)
    # These wrappers take any arguments, and pass them on.
    wrappers = "DataParallel", "DistributedDataParallel"
    while hasattr(function, "_orig_mod") or is_instance(function, "torch.nn.parallel", *wrappers):
        function = function._orig_mod if hasattr(function, "_orig_mod") else function.module
    forward = getattr(function, "forward", function)
    if schema := getattr(forward, "schema", None):  # TorchScript has no Python signature.
        names = {each.name for each in schema.arguments[1:]}
        fits = X.keys() <= names if is_dict else len(X) <= len(names)
        return ("**" if is_dict else "*") * fits
    try:
        signature = inspect.signature(forward)
    except (TypeError, ValueError):
        return "" if is_dict else "*"
    with suppress(TypeError):
        signature.bind(**X) if is_dict else signature.bind(*X)
        return "**" if is_dict else "*"
    with suppress(TypeError):
        signature.bind(X)
        return ""
    parts = f"the keys {list(X)}" if is_dict else f"{len(X)} parts"
    raise TypeError(
        f"X has {parts}, but the model takes {list(signature.parameters)}. Give X a part for each "
        "input, or say how to call it with gpu_pfi.Predictor(model, forward=lambda model, X: ...)."
    )
