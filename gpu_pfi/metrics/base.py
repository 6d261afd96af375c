"""What a metric is, to the code that runs it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.data.targets import Loss, Targets
from gpu_pfi.models import Output
from gpu_pfi.models.objective import Objective


class Parameter(NamedTuple):
    """What may follow an `@` in a metric's name. The first three fields are for messages."""

    meaning: str
    allowed: str
    example: str

    convert: Callable[[Any], Any]
    allows: Callable[[Any], bool]
    of_model: Callable[[Objective], Any]

    keyword: str | None = None
    """What the metric's `sklearn_function` calls it."""

    optional: bool = False
    """The metric can do without it, and then has a `setting` of None."""

    in_name: bool = True
    """Values under different settings cannot be compared, so a result names the model's own."""


@dataclass(frozen=True)
class Definition:
    """What a metric declares about itself. `build` binds it to targets, as a `Scorer`."""

    name: str
    build: Callable[["Definition", Targets, Output], "Scorer"]
    outputs: tuple[Output, ...]
    """The outputs of a model that it can score, the preferred one first."""

    greater_is_better: bool

    best: float | None
    """Its value for perfect predictions, if that is known."""

    task: Literal["regression", "classification"] | None = None
    """None suits both."""

    loss: Loss | None = None
    """Declares that its sums are each target's weighted sum of this loss, so that an engine may
    make them in its own way. It is no attribute of a scorer, since a subclass would inherit it."""

    has_positive: bool = False
    """It scores one class against the rest, if there are two classes or a `pos_label`."""

    symmetric: bool = False
    """It has a positive class, but the same value whichever of two classes that is."""

    pos_label: Hashable = None
    """The positive class. None means the second of two classes, and none of more."""

    sklearn_function: str | None = None
    """The function of `sklearn.metrics` that it equals, whose scorers then run as this metric."""

    negated: bool = False
    """It is reported with its sign changed, as by scikit-learn's `neg_` scorers."""

    masks: bool = False
    """It is the user's own, so NaN in y may mark targets that it leaves out."""

    by_query: bool = False
    """It scores each of the `clusters` as a whole, so a sample of the rows does not estimate it."""

    parameter: Parameter | None = None
    setting: Any = None
    """The value of its parameter. The model supplies one that the name leaves out."""

    target: int | None = None
    """The one column of y that it scores. None is all."""

    fallback: "Definition | None" = None
    """What to use instead where this does not suit the model or the targets."""


class Unsuited(ValueError):
    """The metric does not suit the model or the targets."""


class Distances(NamedTuple):
    """A row's loss is `scale` times the sum of k absolute or squared differences.

    A metric whose loss is no such difference passes the losses as `values`, and targets of 0.
    With targets of no rows, the losses keep their sign.
    """

    values: Array
    """(variants, k, rows of a tile)."""

    targets: Array
    """float64 (k, all rows)."""

    squared: bool
    scale: float = 1.0


class Slopes(NamedTuple):
    """How a feature's importance depends on the rows' losses, to first order."""

    of_change: float
    """The importance gained for each unit of mean change in loss."""

    own: Array | float = 0.0
    """What each row adds through the baseline or the targets alone; its weighted mean is 0."""


def _long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


class Scorer:
    """A metric bound to targets. Predictions are shaped (variants, outputs, rows)."""

    bytes_per_prediction = 8
    """Working memory for each value of the predictions that it is given."""

    bytes_per_variant = 0
    """Working memory for each variant, however many rows it has."""

    n_sums = 1
    """How many numbers it keeps of each variant."""

    resident_bytes = 0
    """The bytes that it keeps for the whole run, beyond one number for each target."""

    thread_safe = True

    grows_with_rows = False
    """It is a sum over the rows, so its value on a sample does not estimate that on all."""

    has_alternatives = True
    """A sum over rows, such as the squared error, suits the models that it suits."""

    row_advice: str | None = None
    """How to get a loss for each row from a metric that has none."""

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        self.definition, self.targets, self.output = definition, targets, output
        self.device = targets.device
        self.output_shape: Callable[[], tuple[int, ...] | None] = lambda: None
        """Gives the shape in which the model returns one row's values, where that is known."""
        self.positive: int | None = None
        """The position of the positive class, for a metric that has one."""
        if definition.has_positive:
            self.choose_positive()

    def check_one_target(self) -> None:
        if self.targets.n_targets != 1:
            raise Unsuited(
                f"metric {self.definition.name!r} takes one label a row, but y has "
                f'{self.targets.n_targets} columns. Pass labels, not indicators, or use "accuracy".'
            )

    def check_shape(self, size: int | None = None) -> None:
        """Flattening must not pair a prediction with the target from another place.

        With the `size` of one row's predictions, they must also be as many as its targets.
        """
        shape, wanted = self.output_shape() or (size or 1,), self.targets.shape
        axes = _long_axes(shape), _long_axes(wanted)
        misplaced = min(map(len, axes)) > 1 and axes[0] != axes[1]
        if misplaced or size not in (None, self.targets.n_targets):
            raise ValueError(
                f"The model returns shape {shape} for each row, but y has {wanted}, and metric "
                f"{self.definition.name!r} pairs them one to one. Give them the same shape."
            )

    def as_rows(self, predictions: Array) -> Array:
        """A copy with each variant's rows in turn, and each row in its `row_shape`."""
        rows = predictions.transpose(0, 2, 1).copy()
        return rows.reshape(-1, *self.row_shape(rows.shape[2]))

    def row_shape(self, width: int) -> tuple[int, ...]:
        """That of y where only axes of length 1 differ, which would otherwise broadcast."""
        shape = self.output_shape() or ()
        axes = _long_axes(shape if math.prod(shape) == width else (width,))
        if axes and axes == _long_axes(self.targets.shape):
            return self.targets.shape
        return shape if len(axes) > 1 else axes

    def choose_positive(self) -> None:
        classes, label = self.targets.classes, self.definition.pos_label
        if label is None:
            self.positive = 1 if len(classes) == 2 else None
        elif label in classes:
            self.positive = classes.index(label)
        else:
            raise Unsuited(f"pos_label={label!r} is not one of the model's classes, {classes}.")

    def of_class(self, predictions: Array, position: int) -> Array:
        """One class's probabilities or decisions, as (variants, rows)."""
        if predictions.shape[1] > 1:
            return predictions[:, position]
        second = predictions[:, 0]
        return second if position else 1 - second if self.output == "probability" else -second

    def one_score(self, predictions: Array) -> Array:
        """The value, or the positive class's score, that ranks each row, as (variants, rows)."""
        if self.positive is not None:
            return self.of_class(predictions, self.positive)
        if predictions.shape[1] > 1:
            raise ValueError(
                f"The model predicts {predictions.shape[1]} values a row, and metric "
                f"{self.definition.name!r} ranks the rows by one. Pass gpu_pfi.Predictor(model, "
                "output='value', forward=...), where forward(model, X) returns that one."
            )
        return predictions[:, 0]


class SumScorer(Scorer, ABC):
    """A metric of sums over rows, which merge across tiles and machines by addition."""

    @abstractmethod
    def sums(self, predictions: Array, rows: slice) -> Array:
        """float64 (variants, number of sums), on the device."""

    @abstractmethod
    def finish(self, sums: HostArray) -> HostArray:
        """The metric of each row of sums."""


class WholeScorer(Scorer, ABC):
    """A metric that needs all rows of a variant at once."""

    @abstractmethod
    def scores(self, predictions: Array) -> Array:
        """float64 (variants,), on the device."""


class RowLosses(ABC):
    """A scorer whose metric comes from a loss for each row, which allows intervals."""

    centre: Array | float = 1.0
    """For each row, its expected change in loss for each unit of `mean_change`."""

    # Intervals rely on the next three. A class that sets one is final, so that no other loss
    # inherits it.
    largest_loss: float | None = None
    """The most that the metric can be from its best value, if there is a limit."""

    zero_one = False
    """A row's loss is 0 or 1, so even the weakest feature can change it by the largest amount."""

    pairwise = False
    """The metric is a mean over pairs of a positive and a negative row, as AUC is."""

    rare: Array | None = None
    """Where y has no classes, the rows of which each such pair holds one, such as events."""

    def check_rows(self, option: str) -> None:  # noqa: B027
        """Raise `Unsuited` if these targets do not allow the option after all."""

    @abstractmethod
    def distances(self, predictions: Array, rows: slice) -> Distances:
        """The losses of these rows, under each variant's predictions."""

    def mean_change(self, weighted_mean: float) -> float:
        """The change in loss that goes with this weighted mean of the rows' changes."""
        return weighted_mean

    def slopes(self, baseline: Array, change: float) -> Slopes:
        """Linearise the metric at the rows' baseline losses and this `mean_change`."""
        return Slopes(1.0)


class CallingScorer(Scorer, ABC):
    """A function of `(model, X, y)`, which calls the model itself on each shuffled X."""

    @abstractmethod
    def score(self, model: Any, X: Any) -> float: ...
