"""How CatBoost finds its columns in the user's rows, and reads their numbers and categories."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance
from gpu_pfi.data.conversion import (
    Column,
    Names,
    column_names,
    frame_library,
    frame_series,
    text_column,
)
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.readers.catboost.binary import Feature
from gpu_pfi.models.readers.catboost.hashing import hash_labels
from gpu_pfi.models.readers.encoding import Encoding, as_floats


class NumericEncoding(Encoding):
    """For a model with no categories."""

    def from_sparse(self, rows: Any, columns: HostArray) -> HostArray:
        if is_instance(rows, "scipy.sparse", "csr_array"):
            raise Unsupported("X is a sparse array, not a sparse matrix")
        return super().from_sparse(rows, columns)

    def from_frame(self, frame: Any) -> Array:
        if is_instance(frame, "pyarrow", "Table"):
            raise Unsupported("X is an Arrow table")
        if is_instance(frame, "pandas", "DataFrame"):
            nullable = [not isinstance(dtype, np.dtype) for dtype in frame.dtypes]
            if any(nullable) and frame.loc[:, nullable].isna().any(axis=None):
                raise Unsupported("X holds pandas.NA")
        return super().from_frame(frame)


def locate(features: list[Feature], names: Names) -> HostArray:
    """The position of each feature among columns with these names.

    CatBoost goes by name if it finds them all. If not, it goes by position, and no name may differ.
    """
    if names is not None:
        given = [str(name) for name in names]
        position_of = {name: at for at, name in enumerate(given)}
        wanted = {feature.name for feature in features}
        distinct = len(wanted) == len(features) and len(position_of) == len(given)
        if distinct and wanted <= position_of.keys():
            return np.array([position_of[feature.name] for feature in features])
        for feature in features:
            at = feature.position
            if at >= len(given) or (feature.name and given[at] not in ("", feature.name)):
                raise Unsupported("X lacks a column that the model uses")
    return np.array([feature.position for feature in features])


@dataclass(frozen=True)
class BinsAndHashes:
    """An `Encoder` of rows on the host, whose columns are the model's features in its own order.

    A category becomes its hash, and a number its bin: the count of borders below it. NaN lies
    beyond the bins at one end, where the check takes it for an unusual value.
    """

    features: list[Feature]

    categorical: frozenset[int]
    """The positions that CatBoost reads as categories, whatever their names."""

    def positions(self, rows: Any) -> HostArray:
        """The column of `rows` that each encoded column is made from."""
        positions = locate(self.features, column_names(rows))
        if positions.max() >= rows.shape[-1]:
            raise Unsupported("X lacks a column that the model uses")
        for feature, at in zip(self.features, positions.tolist(), strict=True):
            if (feature.borders is None) != (at in self.categorical):
                raise Unsupported("X does not have its categories where the model had them")
        return positions

    def __call__(self, rows: Any, columns: HostArray) -> HostArray:
        given = dict(enumerate(_columns(rows)))
        numbers = {at: _numbers(each) for at, each in given.items() if at not in self.categorical}
        hashes = _hashes({at: _labels(each) for at, each in given.items() if at not in numbers})
        positions, encoded = self.positions(rows), np.empty((len(columns), len(rows)))
        for out, column in zip(encoded, columns.tolist(), strict=True):
            feature, at = self.features[column], positions[column]
            if feature.borders is None:
                out[:] = hashes[at]
            else:
                out[:] = np.searchsorted(feature.borders, numbers[at])
                out[np.isnan(numbers[at])] = len(feature.borders) + 1 if feature.nan_is_high else -1
        return encoded.T


def _columns(rows: Any) -> list[Any]:
    """Each as a NumPy array, or as one of pandas' own."""
    library = frame_library(rows)
    if library == "pandas":
        return [
            series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
            for series in frame_series(rows)
        ]
    if library == "polars":
        return [series.to_numpy() for series in frame_series(rows)]
    if type(rows) in (np.ndarray, np.memmap) and rows.ndim == 2:
        return list(rows.T)
    raise Unsupported(f"the model has categories, and X is a {type(rows).__name__}")


def _numbers(values: Any) -> HostArray:
    if not isinstance(values, np.ndarray):
        if values.dtype.kind not in "biuf":
            raise Unsupported("X has a column of text or categories that the model has not")
        if values.isna().any():
            raise Unsupported("X holds pandas.NA")
        values = np.asarray(values)
    if values.dtype == object and not _holds_only(values, Real, np.bool_, type(None)):
        raise Unsupported("X holds objects that are not numbers")
    return np.asarray(as_floats(values, np.float32))


def _labels(values: Any) -> Column:
    """A column of categories, with each label as the text that CatBoost hashes."""
    positions, labels, _ = text_column(values)
    assert labels is not None
    if positions.min() < 0:
        raise Unsupported("a column of categories has missing values")
    # Among objects, a float would share the label of the integer that it equals.
    may_hide = values.dtype == object and not _holds_only(labels, str)
    if not _holds_only(values if may_hide else labels, str, Integral, np.bool_):
        raise Unsupported("a column of categories holds values that are neither text nor integers")
    return Column(positions, list(map(_spelling, labels)))


def _holds_only(values: Any, *kinds: type) -> bool:
    return all(issubclass(kind, kinds) for kind in set(map(type, values)))


def _spelling(label: Any) -> str:
    return str.__str__(label) if isinstance(label, str) else str(int(label))


def _hashes(columns: dict[int, Column]) -> dict[int, HostArray]:
    hash_of = hash_labels({label for column in columns.values() for label in column.labels or ()})
    return {
        at: np.array([hash_of[label] for label in column.labels or ()])[column.values]
        for at, column in columns.items()
    }
