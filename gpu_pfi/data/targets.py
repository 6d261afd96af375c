"""y and the other values of each row, checked and in the form that metrics read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, on_gpu, to_device_of, to_host
from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.data import as_vector
from gpu_pfi.data.conversion import input_array
from gpu_pfi.options import Options

Loss: TypeAlias = Literal["squared", "absolute"]
"""A loss of a prediction's difference from its target, which a metric may declare."""


class Unscorable(ValueError):
    """These rows cannot be scored, though other rows of the same data might."""


def check_length(values: Array, n_rows: int, argument: str) -> None:
    if len(values) != n_rows:
        raise ValueError(
            f"{argument} has {len(values):,} rows but X has {n_rows:,}. Pass one for each row of X."
        )


def check_labels(labels: HostArray, classes: HostArray) -> None:
    """A label that the model lacks may be a new class or a wrong encoding, so it is refused."""
    known = set(classes.tolist())
    unknown = [label for label in labels.tolist() if label not in known]
    if not unknown:
        return
    hint = ""
    if known == {-1, 1}:
        hint = (
            " An outlier detector's are -1 for an outlier and 1 for the rest, so pass "
            "numpy.where(is_outlier, -1, 1) for one."
        )
    elif known == {0, 1} and unknown == [-1]:
        hint = " A Booster that was trained on -1 and 1 calls them 0 and 1, so pass y > 0 for one."
    raise Unscorable(
        f"y holds {unknown[:5]}, but the model's classes are {classes.tolist()[:10]}. Encode y as "
        f"it was for fitting.{hint} If those labels really are new classes, drop their rows."
    )


def is_missing(values: Array) -> Array:
    if values.dtype.kind == "O":
        import pandas as pd

        return pd.isna(values)
    return values != values


def _describe_gaps(bad: Array) -> str | None:
    if not bad.any():
        return None
    rows = np.flatnonzero(to_host(bad.any(axis=1)))
    return (
        f"y is missing or infinite in {len(rows):,} of its rows, first in row {rows[0]}. "
        "Drop those rows from X and y."
    )


_AS_EVENTS = (
    "y holds infinity as the upper bound of censored times. Pass columns of (time, event) instead: "
    "numpy.column_stack([lower, numpy.isfinite(upper)])."
)


def _holds_bounds(y: Array) -> bool:
    """Whether it is the lower and upper bounds of survival times, as XGBoost trains on them."""
    if y.dtype.kind != "f" or y.shape[1] != 2:
        return False
    return bool(((y[:, 0] < np.inf) & ((y[:, 0] == y[:, 1]) | (y[:, 1] == np.inf))).all())


@dataclass(eq=False)
class RowData:
    """The values that go with each row: y, with a column for each target, and the options'.

    They are on the host or a GPU, as the user gave them. A new one is a field here, and
    is named in `_BY_ROW`.
    """

    y: Array
    weights: Array | None

    shape: tuple[int, ...] | None = None
    """The shape of one row's y as it was given. None stands for that of the columns."""

    gaps: str | None = None
    """Where the user's y has NaN, which only the user's own metrics may take for a mask."""

    within: HostArray | None = None
    clusters: HostArray | None = None
    """Whole numbers from 0, equal where the labels are. A part of the rows may lack some."""

    offset: Array | None = None
    """float64 (rows, outputs)."""

    n_stand_ins: int = 0
    """How many of its last rows only have the mean and variance of y on all of Dask's workers.
    They are never scored, and may lie outside the range of y."""

    unseen: HostArray | None = None
    """bool (rows, trees), for `oob_importance`: the trees that were not fitted on each row."""

    _BY_ROW = "y", "weights", "within", "clusters", "offset", "unseen"

    @classmethod
    def checked(cls, y: Any, sample_weight: Any, n_rows: int) -> "RowData":
        if y is None:
            raise TypeError("y is None. Pass the targets, or the name of a column of X.")
        values = input_array(y, "y") if getattr(y, "ndim", 0) > 2 else as_vector(y, "y")
        check_length(values, n_rows, "y")
        shape, values = values.shape[1:], values.reshape(n_rows, -1)
        xp, is_float = namespace(values), values.dtype.kind == "f"
        gaps = _describe_gaps(~xp.isfinite(values) if is_float else is_missing(values))
        if gaps and not (is_float and not xp.isinf(values).any()):
            raise ValueError(_AS_EVENTS if _holds_bounds(values) else gaps)
        if sample_weight is None:
            return cls(values, None, shape, gaps)
        weights = _as_numbers(as_vector(sample_weight, "sample_weight"), "sample_weight")
        check_length(weights, n_rows, "sample_weight")
        if weights.size != n_rows:
            raise ValueError(f"sample_weight has shape {weights.shape}. Pass one weight a row.")
        if not (namespace(weights).isfinite(weights) & (weights >= 0)).all():
            raise ValueError(
                "sample_weight has negative, missing or infinite values. Use 0 or more."
            )
        return cls(values, weights.reshape(n_rows), shape, gaps)

    def with_options(self, options: Options) -> "RowData":
        """With `within`, `clusters` and `offset`, checked."""
        n_rows, given = len(self.y), options.offset
        return replace(
            self,
            within=_label_codes(options.within, n_rows, "within"),
            clusters=_label_codes(options.clusters, n_rows, "clusters"),
            offset=None if given is None else _checked_offset(given, n_rows),
        )

    def check_complete(self) -> None:
        if self.gaps:
            raise ValueError(
                f"{self.gaps} If NaN marks targets to leave out, pass a loss that does so as "
                "metric=gpu_pfi.Metric(loss, greater_is_better=False)."
            )

    def with_some_weight(self) -> "RowData":
        if self.weights is not None and not self.weights.any():
            raise Unscorable("sample_weight is 0 in every row. Give some rows a positive weight.")
        return self

    def take(self, rows: slice | HostArray) -> "RowData":
        def taken(values: Array) -> Array:
            return values[rows if isinstance(rows, slice) else to_device_of(rows, values)]

        fields = {name: getattr(self, name) for name in self._BY_ROW}
        return replace(self, **{k: taken(v) for k, v in fields.items() if v is not None})

    @staticmethod
    def concat(parts: Sequence["RowData"]) -> "RowData":
        """On the host. It has the fields that the first part has."""
        joined: dict[str, Any] = {
            name: np.concatenate([to_host(getattr(part, name)) for part in parts])
            for name in RowData._BY_ROW
            if getattr(parts[0], name) is not None
        }
        gaps = next(filter(None, (part.gaps for part in parts)), None)
        return replace(parts[0], gaps=gaps, n_stand_ins=parts[-1].n_stand_ins, **joined)

    @cached_property
    def _factorised(self) -> tuple[HostArray, Array]:
        self.check_complete()
        if on_gpu(self.y):
            labels, codes = namespace(self.y).unique(self.y.ravel(), return_inverse=True)
            return to_host(labels), codes
        import pandas as pd

        codes, labels = pd.factorize(self.y.ravel(), sort=True)
        return np.asarray(labels), codes

    def labels(self) -> HostArray:
        """The distinct values, sorted."""
        return self._factorised[0]

    def positions(self, classes: list[Hashable]) -> Array:
        """int32, shaped like y: the position of each value in `classes`, which holds them all."""
        labels, codes = self._factorised
        position = {label: number for number, label in enumerate(classes)}
        known = np.array([position[label] for label in labels.tolist()], np.int32)
        return to_device_of(known, codes)[codes].reshape(self.y.shape)


def _label_codes(labels: Any, n_rows: int, argument: str) -> HostArray | None:
    if labels is None:
        return None
    import pandas as pd

    values = to_host(as_vector(labels, argument))
    check_length(values, n_rows, argument)
    if values.size != n_rows:
        raise ValueError(f"{argument} has shape {values.shape}. Pass one label a row.")
    codes: HostArray = pd.factorize(values.ravel())[0]
    if codes.min() < 0:
        raise ValueError(
            f"{argument} is missing in {(codes < 0).sum():,} of its rows, first in row "
            f"{codes.argmin()}. Give those rows labels, or drop them."
        )
    return codes


def _checked_offset(offset: Any, n_rows: int) -> Array:
    values = _as_numbers(as_vector(offset, "offset"), "offset")
    check_length(values, n_rows, "offset")
    if not namespace(values).isfinite(values).all():
        raise ValueError(
            "offset has missing or infinite values, as the log of an exposure of 0 gives. Drop "
            "those rows."
        )
    return values.reshape(n_rows, -1)


def _as_numbers(values: Array, argument: str) -> Array:
    try:
        if values.dtype.kind not in "biufO":
            raise TypeError
        return values.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        first = to_host(values[:1]).ravel().tolist()[0]
        advice = " Pass its fields as columns." * bool(values.dtype.names)
        raise ValueError(f"{argument} must be numbers here, but holds {first!r}.{advice}") from None


class Targets:
    """What a model's predictions are scored against, on the device."""

    def __init__(self, row_data: RowData, classes: HostArray | None, device: Device) -> None:
        if on_gpu(row_data.y) and device != Gpu(row_data.y.device.id):
            row_data = RowData.concat([row_data])
        self.row_data, self.device = row_data, device
        self.n_rows, self.n_targets = row_data.y.shape
        self.shape = (self.n_targets,) if row_data.shape is None else row_data.shape
        """The shape of one row's y."""

        self.weights = device.put(np.empty(0) if row_data.weights is None else row_data.weights)
        """float64; empty for equal weights."""
        self.total_weight = float(self.weights.sum()) if len(self.weights) else float(self.n_rows)

        self.classes: list[Hashable] = [] if classes is None else classes.tolist()
        """The model's classes; empty for regression."""

    @cached_property
    def truth(self) -> Array:
        """(targets, rows): float64 values, or int32 positions of classes."""
        if self.classes:
            return self.device.put(self.row_data.positions(self.classes).T)
        return self.device.put(_as_numbers(self.row_data.y, "y").T)

    @property
    def numbers(self) -> Array:
        """(rows, targets): y in its own dtype if that is of numbers, on its own device."""
        y = self.row_data.y
        return y if y.dtype.kind in "biuf" else _as_numbers(y, "y")

    @property
    def nbytes(self) -> int:
        return int(8 * self.row_data.y.size + self.weights.nbytes)

    def mean(self, values: Array) -> Array:
        """The weighted mean over the last axis, which is the rows."""
        weighted = values * self.weights if len(self.weights) else values
        return weighted.sum(axis=-1) / self.total_weight

    @cached_property
    def class_weights(self) -> HostArray:
        """The summed weight of each class."""
        weights = self.weights if len(self.weights) else None
        n_labels = len(self.classes)
        return to_host(self.device.xp.bincount(self.truth[0], weights, n_labels)).astype(float)
