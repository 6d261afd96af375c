"""PyTorch modules, run on their own device and dtype and left as they were found."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np

from gpu_pfi.arrays import HostArray, at_home, is_instance, on_gpu
from gpu_pfi.models.adapters.functions import Function, Returns
from gpu_pfi.models.adapters.outputs import as_array, is_on_gpu

_DENSE_VALUES = 1 << 24  # of a sparse matrix, at a time

# Runs in several threads may share submodules and do share generators: the first to take one saves
# its state, and the last to let go restores it. A key is a submodule's id or a device's name.
_lock = threading.RLock()
_holders: Counter[int | str] = Counter()
_saved: dict[int | str, Any] = {}


def network_of(function: Any) -> Any:
    """The module that a callable is, or is a method of; else None."""
    module = getattr(function, "__self__", function)
    return module if is_instance(module, "torch.nn", "Module") else None


class Network(Function):
    def __init__(
        self,
        original: Any,
        function: Callable[[Any], Any],
        returns: Returns | None = None,
        classes: HostArray | None = None,
    ) -> None:
        super().__init__(original, function, returns, classes)
        self._module = module = network_of(function)
        tensors = list(chain(module.parameters(), module.buffers()))
        if any(map(sys.modules["torch"].nn.parameter.is_lazy, tensors)):
            raise ValueError("model has lazy parameters, so it is not fitted. Train it first.")
        self._device = tensors[0].device if tensors else None
        self._dtype = next((one.dtype for one in tensors if one.is_floating_point()), None)
        self._embeds = any(
            is_instance(part, "torch.nn", "Embedding", "EmbeddingBag") for part in module.modules()
        )
        if self._device is not None:
            on_cuda = self._device.type == "cuda"
            self.gpu = "able" if on_cuda else "never"
            self.gpu_index = self._device.index if on_cuda else None

    def is_network_of(self, X: Any) -> bool:
        return True

    def predicting(self) -> AbstractContextManager[object]:
        return _evaluating(self._module, self.gpu_index)

    def _call(self, X: Any) -> Any:
        torch = sys.modules["torch"]
        device = nullcontext() if self.gpu_index is None else torch.cuda.device(self.gpu_index)
        with self.predicting(), device:
            if is_instance(X, "scipy.sparse", "spmatrix", "sparray"):
                rows, step = X.tocsr(), max(2, _DENSE_VALUES // X.shape[1])
                pieces = [rows[start : start + step] for start in range(0, X.shape[0], step)]
                returned = torch.cat(
                    [self._forward(piece).reshape(piece.shape[0], -1) for piece in pieces]
                )
            else:
                returned = self._forward(X)
            if isinstance(returned, torch.Tensor):
                return as_array(returned if is_on_gpu(X) else returned.cpu())
            return returned

    def _forward(self, X: Any) -> Any:
        tensor = _as_tensor(X).to(device=self._device).contiguous()
        if tensor.is_floating_point() or self._dtype is None:
            return self._function(tensor.to(dtype=self._dtype))
        if self._embeds:
            return self._function(tensor.long())
        try:
            return self._function(tensor.to(dtype=self._dtype))
        except (RuntimeError, IndexError) as error:
            # A module may index with its input without holding an Embedding, as `one_hot` does.
            if isinstance(error, sys.modules["torch"].OutOfMemoryError):
                raise
            return self._function(tensor.long())


def _as_tensor(X: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(X, torch.Tensor):
        return X
    array = as_array(X)
    if on_gpu(array):
        # DLPack makes torch's stream wait for CuPy's, and has no negative strides.
        with at_home(array):
            return torch.from_dlpack(sys.modules["cupy"].ascontiguousarray(array))
    if array.dtype.kind not in "biuf":
        try:
            array = array.astype(np.float64)  # a frame of mixed or nullable numbers
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"X must hold only numbers for a torch module ({error}). Pass a function that "
                "encodes the other columns and calls the module."
            ) from None
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


@contextmanager
def _evaluating(module: Any, gpu_index: int | None) -> Iterator[None]:
    torch = sys.modules["torch"]
    parts = list(module.modules())
    generators = {"cpu": torch.default_generator}
    if gpu_index is not None:
        generators[f"cuda:{gpu_index}"] = torch.cuda.default_generators[gpu_index]
    keys: list[int | str] = [*map(id, parts), *generators]
    with _lock:
        for part in parts:
            _saved.setdefault(id(part), part.training)
        for name, generator in generators.items():
            if name not in _saved:
                _saved[name] = generator.get_state()
        _holders.update(keys)
    try:
        with _lock:
            if any(part.training for part in parts):
                module.eval()
        with torch.inference_mode():
            yield
    finally:
        with _lock:
            _holders.subtract(keys)
            released = {key: _saved.pop(key) for key in keys if not _holders[key]}
            for key in released:
                del _holders[key]
            _restore_modes(parts, released)
            for name in generators.keys() & released.keys():
                generators[name].set_state(released[name])


def _restore_modes(parts: list[Any], modes: dict[int | str, Any]) -> None:
    free = [part for part in parts if id(part) in modes]
    if len(free) == len(parts):
        # A module's own `train` may do more than set the flag. Parents come before their children.
        for part in parts:
            if part.training != modes[id(part)]:
                part.train(modes[id(part)])
    for part in free:
        part.training = modes[id(part)]
