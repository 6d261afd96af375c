"""XGBoost's UBJSON model, with each array of its trees read for all trees at once."""

import re
import struct
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import EngineFailure, Unsupported

_FORMATS = dict(zip(b"iUIlLdD", (">b", ">B", ">h", ">i", ">q", ">f", ">d"), strict=True))
_SCALARS = {marker: struct.Struct(code) for marker, code in _FORMATS.items()}
_SIZES = np.zeros(256, np.int64)
_SIZES[list(_SCALARS)] = [scalar.size for scalar in _SCALARS.values()]
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
_LENGTH = struct.Struct(">xq")
_UNKNOWN = "the XGBoost model is saved in an unknown layout"


class Trees:
    """Where the typed arrays of each tree lie in the buffer."""

    def __init__(self, buffer: bytearray, starts: HostArray) -> None:
        self._buffer = memoryview(buffer)
        self._arrays: dict[str, tuple[np.dtype[Any], HostArray, HostArray]] = {}
        octets = np.frombuffer(buffer, np.uint8)
        # Overlapping views: the eight bytes from any offset, and the number they make.
        numbers = np.ndarray((len(buffer) - 7,), ">i8", buffer, strides=(1,))
        at = starts + 1
        while True:
            key, value_at = _text(buffer, int(at[0]))
            if key == "tree_param":
                self.end = _value(buffer, int(at[-1] + value_at - at[0]))[1] + len(b"}")
                """Where the last tree ends."""
                if buffer[self.end - 1] != ord("}"):
                    raise EngineFailure(_UNKNOWN)
                return
            # The last byte of a key's length and its first seven letters identify it.
            if len(key) >= 7 and (numbers[at + 8] != numbers[at[0] + 8]).any():
                raise Unsupported("the XGBoost model mixes kinds of trees")
            at = at + (value_at - at[0])
            if buffer[value_at] in _SCALARS:
                at = at + 1 + _SIZES[octets[at]]
            elif buffer.startswith(b"[$", value_at):
                dtype = np.dtype(_FORMATS[buffer[value_at + 2]])
                first, counts = at + len(b"[$d#L") + 8, numbers[at + len(b"[$d#L")].astype(np.int64)
                self._arrays[key] = dtype, first, counts
                at = first + counts * dtype.itemsize
            else:
                raise EngineFailure(_UNKNOWN)

    def __contains__(self, key: str) -> bool:
        return key in self._arrays

    def counts(self, key: str, n_trees: int) -> HostArray:
        return self._arrays[key][2][:n_trees]

    def joined(self, key: str, n_trees: int) -> HostArray:
        """One array of the first `n_trees` trees, end to end, in native byte order."""
        dtype, first, counts = self._arrays[key]
        ends = first + counts * dtype.itemsize
        spans = map(slice, first[:n_trees].tolist(), ends[:n_trees].tolist())
        joined = b"".join(map(self._buffer.__getitem__, spans))
        return np.frombuffer(joined, dtype).astype(dtype.newbyteorder("="))


def parse_model(buffer: bytearray) -> Any:
    """The saved model as dicts, lists and arrays, with a `Trees` for its list of trees."""
    return _value(buffer, 0)[0]


def _text(buffer: bytearray, at: int) -> tuple[str, int]:
    start = at + _LENGTH.size
    end = start + _LENGTH.unpack_from(buffer, at)[0]
    return buffer[start:end].decode(errors="replace"), end


def _value(buffer: bytearray, at: int) -> tuple[Any, int]:
    marker = buffer[at]
    at += 1
    if scalar := _SCALARS.get(marker):
        return scalar.unpack_from(buffer, at)[0], at + scalar.size
    if marker == ord("S"):
        return _text(buffer, at)
    if marker == ord("{"):
        members = {}
        while buffer[at] != ord("}"):
            key, at = _text(buffer, at)
            members[key], at = (_trees if key == "trees" else _value)(buffer, at)
        return members, at + 1
    if marker == ord("["):
        return _array(buffer, at)
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], at
    raise EngineFailure(_UNKNOWN)


def _array(buffer: bytearray, at: int) -> tuple[Any, int]:
    if buffer[at] == ord("$"):
        (count,) = _LENGTH.unpack_from(buffer, at + 3)
        start = at + 3 + _LENGTH.size
        array = np.frombuffer(buffer, _FORMATS[buffer[at + 1]], count, start)
        return array, start + array.nbytes
    (count,) = _LENGTH.unpack_from(buffer, at + 1)
    at += 1 + _LENGTH.size
    items: list[Any] = []
    for _ in range(count):
        if scalar := _SCALARS.get(buffer[at]):  # some lists have a number for each tree
            items += scalar.unpack_from(buffer, at + 1)
            at += 1 + scalar.size
        else:
            item, at = _value(buffer, at)
            items.append(item)
    return items, at


def _trees(buffer: bytearray, at: int) -> tuple[Any, int]:
    if not buffer.startswith(b"[#L", at):  # a user's attribute of the same name
        return _value(buffer, at)
    (count,) = _LENGTH.unpack_from(buffer, at + 2)
    if count == 0:
        raise Unsupported("the model has no trees")
    at += 2 + _LENGTH.size
    # All trees open with the same key.
    opening = re.compile(re.escape(bytes(buffer[at : _text(buffer, at + 1)[1]])))
    starts = [match.start() for match in opening.finditer(buffer, at)]
    if len(starts) != count:
        raise EngineFailure(_UNKNOWN)
    trees = Trees(buffer, np.array(starts))
    return trees, trees.end
