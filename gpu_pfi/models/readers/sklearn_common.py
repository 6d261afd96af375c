"""What the readers of scikit-learn's models share: how trees read X, and the losses' links."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of
from gpu_pfi.data.conversion import Column, column_names, text_column
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Form, Linear
from gpu_pfi.models.perceptrons import Perceptron
from gpu_pfi.models.readers.base import codes_by_label, require_fitted
from gpu_pfi.models.readers.encoding import Encoding, as_floats
from gpu_pfi.models.recognition import exact_name


@dataclass(frozen=True, kw_only=True)
class TreeEncoding(Encoding):
    """For models built of `DecisionTree`s, which ask more of sparse input than of dense."""

    def from_sparse(self, rows: Any, columns: HostArray) -> HostArray:
        if rows.indices.dtype != np.intc or np.isnan(rows.data).any():
            raise Unsupported("the sparse X holds NaN or has 64-bit indices")
        return super().from_sparse(rows, columns)


@dataclass(frozen=True, kw_only=True)
class OrdinalEncoding(Encoding):
    """For models that pass their categorical columns through an `OrdinalEncoder`."""

    categories: dict[int, HostArray]
    """Each categorical column's values in training, by code; without NaN."""

    names: list[str] | None
    """Of the columns in training."""

    def from_frame(self, frame: Any) -> Array:
        # The model may pick such columns by name, or refuse them. Only text counts as a name.
        given = column_names(frame) or ()
        if self.names not in (None, given) and any(isinstance(name, str) for name in given):
            raise Unsupported("the columns are not in the order that the model was fitted on")
        return super().from_frame(frame)

    def from_array(self, array: Array) -> Array:
        columns = [
            text_column(values)
            if array.dtype.kind == "O" and at in self.categories
            else Column(values if at in self.categories else as_floats(values, self.dtype))
            for at, values in enumerate(array.T)
        ]
        return self.stacked(self.from_columns(columns, "numpy"))

    def from_columns(self, columns: list[Column], library: str) -> list[Array]:
        plain = [column for at, column in enumerate(columns) if at not in self.categories]
        arrays = iter(super().from_columns(plain, library))
        return [
            self._codes(column, at, library) if at in self.categories else next(arrays)
            for at, column in enumerate(columns)
        ]

    def _codes(self, column: Column, position: int, library: str) -> Array:
        if column.labels is None:
            return _codes_of_numbers(column.values, self.categories[position])
        if library == "pyarrow" and not column.is_text and (column.values < 0).any():
            raise Unsupported("X has a dictionary column with nulls, which NumPy may misread")
        trained = self.trained_codes[position]
        codes = [trained.get(label, np.nan) for label in column.labels]
        if None not in trained:
            return column.recoded(codes)
        # To the encoder None is a category like any other, and NaN is missing.
        if library in ("polars", "pyarrow"):
            return column.recoded(codes, missing=trained[None])
        if column.is_text and (column.values < 0).any():
            raise Unsupported("the model tells None from NaN in a column of objects")
        return column.recoded(codes)


def ordinal_encoding(model: Any, encoder: Any, **rules: Any) -> OrdinalEncoding:
    categories = {
        int(position): values[:-1] if values[-1] != values[-1] else values
        for position, values in zip(
            np.flatnonzero(model.is_categorical_), encoder.categories_, strict=True
        )
    }
    trained_codes = {at: codes_by_label(values.tolist()) for at, values in categories.items()}
    names = list(model.feature_names_in_) if hasattr(model, "feature_names_in_") else None
    return OrdinalEncoding(
        categories=categories, trained_codes=trained_codes, names=names, absent=None, **rules
    )


def _codes_of_numbers(values: Array, categories: HostArray) -> Array:
    xp = namespace(values)
    if values.dtype.kind not in "biuf" or categories.dtype.kind not in "biuf":
        raise Unsupported("X's categories are not of the kind that the model was fitted on")
    if xp.isinf(values).any():
        raise Unsupported("X holds infinity in a categorical column")
    if not len(categories):
        return xp.full(len(values), np.nan)
    dtype = np.result_type(values.dtype, categories.dtype)
    known, values = to_device_of(categories.astype(dtype), values), values.astype(dtype)
    codes = xp.minimum(xp.searchsorted(known, values), len(known) - 1)
    return xp.where(known[codes] == values, codes, np.nan)


_LINKS: dict[str, Callable[[Array], Array]] = {
    "sklearn.IdentityLink": links.identity,
    "sklearn.LogLink": links.exponential,
    "sklearn.LogitLink": links.sigmoid,
    "sklearn.HalfLogitLink": links.scaled(links.sigmoid, 2.0),
    "sklearn.MultinomialLogit": links.softmax,
}


def read_binarized_classifier(read: Callable[[Any], Linear | Perceptron], model: Any) -> Form:
    """For a classifier that fits a column to each class, or to each of several labels."""
    require_fitted(model, "_label_binarizer")
    if model._label_binarizer.y_type_.startswith("multilabel"):
        form = read(model)
        return replace(form, head=replace(form.head, multilabel=True))
    if len(model.classes_) < 2:
        raise Unsupported("the classifier knows one class only")
    return read(model)


def link_of(loss: Any) -> Callable[[Array], Array]:
    name = exact_name(loss.link)
    if not (exact_name(loss).startswith("sklearn.") and name.startswith("sklearn.")):
        raise Unsupported("the model has a custom loss")
    if name not in _LINKS:
        raise EngineFailure(f"the model's loss has the unknown link {name}")
    return _LINKS[name]
