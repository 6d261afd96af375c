"""Category splits as the (node, code) pairs of the flat forest."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray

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
