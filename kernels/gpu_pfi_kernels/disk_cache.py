"""Numba's disk cache, made safe: any fault in it costs one compile.

Numba itself raises for as long as a file is damaged or the folder is full, and runs whatever
machine code it finds. It has no public hook for either, so its cache objects are amended.
"""

import errno
import pickle
import zlib
from contextlib import suppress
from typing import Any

import numba

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def make_safe(dispatcher: Any) -> None:
    """Amend the cache of a function that was compiled with `cache=True`, for either device."""
    cache: Any = getattr(dispatcher, "_cache", None)
    if not hasattr(cache, "_cache_file"):  # The simulator and NUMBA_DISABLE_JIT have no cache.
        return
    # The object stays, because numba-cuda tests its class.
    cache._cache_file = _CheckedFiles(cache._cache_file)
    save = cache.save_overload

    def save_if_possible(signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            save(signature, compiled)

    cache.save_overload = save_if_possible


class _CheckedFiles:
    """One function's index and data files, with a label and a checksum on each entry.

    Numba writes the index first and reuses the names of data files. So after a failed write, or
    a race between processes, the index can point at the code for other argument types.
    """

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # Unpickling rubbish can raise anything.
            label, payload = self._files.load(key)
            if label == _label(key, payload):
                return pickle.loads(payload)
        return None

    def save(self, key: Any, data: Any) -> None:
        payload = self._files._dump(data)
        entry = _label(key, payload), payload
        try:
            self._files.save(key, entry)
        except Exception as error:
            if getattr(error, "errno", None) in _NO_ROOM:
                raise
            self.flush()  # The index is damaged, so a new one takes its place.
            self._files.save(key, entry)

    def flush(self) -> None:
        self._files.flush()


def _label(key: Any, payload: bytes) -> tuple[Any, ...]:
    return numba.__version__, key, zlib.crc32(payload)
