"""Holding a model's torch modules in eval mode, and leaving them as they were found."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import chain, islice
from typing import Any

from gpu_pfi.models.graphs import check_not_recorded_in_training
from gpu_pfi.models.reachable import modules_within

# Runs in several threads may share submodules and do share generators: the first to take one saves
# its state, and the last to let go restores it. A key is a submodule's id or a device's name.
_lock = threading.RLock()
_holders: Counter[int | str] = Counter()
_saved: dict[int | str, Any] = {}


class HeldModules:
    """The torch modules that a model is or holds."""

    def __init__(self, model: object) -> None:
        self._model = model

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has globals of its own, so it searches again."""
        return type(self), (self._model,)

    @cached_property
    def _modules(self) -> list[Any]:
        modules = modules_within(self._model)
        for module in modules:
            check_not_recorded_in_training(module)
        # A module is larger than its children, so this puts it before them.
        return sorted(modules, key=lambda module: -len(list(module.modules())))

    def evaluating(self) -> AbstractContextManager[object]:
        """Eval mode. The modes and torch's random state are restored afterwards."""
        return _evaluating(self._modules) if self._modules else nullcontext()


@contextmanager
def _evaluating(modules: list[Any]) -> Iterator[None]:
    every = {id(part): part for module in modules for part in module.modules()}
    parts = [part for part in every.values() if hasattr(part, "training")]  # Frozen ones have none.
    generators = _generators(modules)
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
            for module in modules:
                if any(getattr(part, "training", False) for part in module.modules()):
                    _set_mode(module, False)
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


def _generators(modules: list[Any]) -> dict[str, Any]:
    torch = sys.modules["torch"]
    generators = {"cpu": torch.default_generator}
    for module in modules:
        for tensor in islice(chain(module.parameters(), module.buffers()), 1):
            if tensor.is_cuda:
                generators[str(tensor.device)] = torch.cuda.default_generators[tensor.device.index]
    return generators


def _set_mode(module: Any, training: bool) -> None:
    try:
        module.train(training) if training else module.eval()
    except NotImplementedError:  # It is an exported module, which reads no mode, or it holds one.
        module.training = training
        for child in module.children():
            _set_mode(child, training)


def _restore_modes(parts: list[Any], modes: dict[int | str, Any]) -> None:
    free = [part for part in parts if id(part) in modes]
    if len(free) == len(parts):
        # A module's own `train` may do more than set the flag. Parents come before their children.
        for part in parts:
            if part.training != modes[id(part)]:
                _set_mode(part, modes[id(part)])
    for part in free:
        part.training = modes[id(part)]
