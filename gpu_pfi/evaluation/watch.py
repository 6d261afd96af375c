"""An evaluation that keeps up with changes that the user makes to the data in place."""

import copy
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from gpu_pfi.data.checksum import checksum
from gpu_pfi.evaluation.evaluation import Evaluation
from gpu_pfi.options import OptionKeywords, checked_seed

SMALL_SAMPLE = 1 / 8
"""Gathering a larger share of the rows costs more than reading all of them where they lie."""


class Watch:
    """Holds the user's own objects, and prepares them again when their checksums change."""

    def __init__(self, X: Any, y: Any, **options: Unpack[OptionKeywords]) -> None:
        self._X, self._y, self._options = X, y, repeatable(options)
        self._lock = threading.Lock()
        self._prepare()

    def refresh(self) -> Evaluation:
        """The evaluation of the data as it is now."""
        with self._lock:
            if self._sums is None or self._sums != self._checksums():
                self._prepare()
            return self.evaluation

    def _prepare(self) -> None:
        self._sums: list[int] | None = None  # so that data which is refused stays refused
        self.evaluation = Evaluation.of(self._X, self._y, **self._options)
        self._sums = self._checksums()

    def _checksums(self) -> list[int] | None:
        """None where they cannot be found. Preparing the data then works, or says what is wrong."""
        rows = self.evaluation.data.rows
        if rows is not None and len(rows) > SMALL_SAMPLE * rows.max():
            rows = None
        is_name = isinstance(self._y, str | int) or (
            isinstance(self._y, tuple) and self._y in _columns(self._X)
        )
        watched = self._X, None if is_name else self._y, self._options.get("sample_weight")
        try:
            return [checksum(values, rows) for values in watched if values is not None]
        except Exception:
            return None


def _columns(X: Any) -> list[Hashable]:
    return list(X.columns) if hasattr(type(X), "iloc") and X.ndim == 2 else []


def repeatable(options: OptionKeywords) -> OptionKeywords:
    """Options that mean the same each time: the seed is drawn, and lists are our own."""
    options = options.copy()
    options["seed"] = checked_seed(options.get("seed"))
    if "features" in options:
        options["features"] = _own(options["features"])
    if isinstance(options.get("metric"), list | dict):
        options["metric"] = copy.copy(options["metric"])
    return options


def _own(features: Any) -> Any:
    if isinstance(features, Mapping):
        return {name: _own(columns) for name, columns in features.items()}
    if isinstance(features, np.ndarray):
        return features.copy()
    return list(features) if isinstance(features, Iterator | list | set) else features
