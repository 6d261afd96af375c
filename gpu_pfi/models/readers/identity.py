"""Telling a library's own classes from subclasses and patched instances."""

from collections.abc import Callable
from typing import Any, TypeAlias

from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models.forms import Forest, Linear

Reader: TypeAlias = Callable[[Any], Forest | Linear]


def exact_name(model: object) -> str:
    """`package.Class` of the object's own class. Refuses an instance that replaces a method."""
    kind = type(model)
    for name, value in getattr(model, "__dict__", {}).items():
        if callable(value) and callable(getattr(kind, name, None)):
            raise Unsupported(f"this {kind.__name__} has its own {name} method")
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def require_fitted(model: object, attribute: str) -> None:
    if hasattr(model, attribute):
        return
    # By scikit-learn's convention, fitting leaves attributes whose names end in an underscore.
    if any(name.endswith("_") and not name.startswith("__") for name in vars(model)):
        raise EngineFailure(f"the fitted {type(model).__name__} has no attribute {attribute}")
    raise Unsupported(f"the {type(model).__name__} is not fitted")
