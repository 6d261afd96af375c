"""What all readers share: their type, the check for fitting, and category splits as pairs."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models.forms import Form

Reader: TypeAlias = Callable[[Any], Form]


def require_fitted(model: object, attribute: str) -> None:
    if hasattr(model, attribute):
        return
    # By scikit-learn's convention, fitting leaves attributes whose names end in an underscore.
    if any(name.endswith("_") and not name.startswith("__") for name in vars(model)):
        raise EngineFailure(f"the fitted {type(model).__name__} has no attribute {attribute}")
    raise Unsupported(f"the {type(model).__name__} is not fitted")


NO_PAIRS = np.empty(0, np.int32), np.empty(0, np.int64)


def codes_by_label(labels: Iterable[Any]) -> dict[Any, int]:
    return {label: code for code, label in enumerate(labels)}


def set_bits(words: HostArray) -> HostArray:
    """32-bit words as booleans along the last axis, lowest bit first."""
    octets = np.ascontiguousarray(words, "<u4").view(np.uint8)
    return np.unpackbits(octets, axis=-1, bitorder="little").view(np.bool_)


def member_pairs(nodes: HostArray, goes_left: HostArray) -> tuple[HostArray, HostArray]:
    """The pairs of a (nodes, codes) table of booleans.

    A node that sends no code left is paired with one past the table, to stay a category split.
    """
    rows, codes = np.nonzero(np.column_stack([goes_left, ~goes_left.any(axis=1)]))
    return nodes[rows].astype(np.int32), codes.astype(np.int64)
