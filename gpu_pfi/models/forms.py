"""The flat forms that model readers produce and fast engines run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from gpu_pfi.backend.arrays import Array, HostArray

Encoder: TypeAlias = Callable[[Any, HostArray], Array]
"""`encode(rows, columns)`: the numbers that the model sees in some columns of some rows of X.

`rows` is a container of the user's kind, with all its columns. `columns` holds ascending positions
in it. The result is a dense float32 or float64 array of shape (rows, columns), on the side (host or
GPU) that `rows` is on, and may be a view of `rows`. Missing values are NaN and categories are whole
numbers. It raises `Unsupported` for input that the model's library refuses, in any column, or that
it would read in a way the reader does not know.
"""


@dataclass(frozen=True)
class Head:
    """How a model turns its margins, shaped (variants, outputs, rows), into predictions.

    A two-class model has one output, that of its second class, or one for each class.
    """

    dtype: Any
    """The dtype of the model's own output. Margins are rounded to it before `link`."""

    link: Callable[[Array], Array]
    """Margins to values or probabilities, on either device. It may overwrite its argument."""

    label_rule: Literal["margin", "probability"] = "probability"
    """What `predict` takes the first largest of. One output is the second class above 0 or 0.5."""

    second_class_at_zero: bool = False
    """Whether one output with a margin of exactly 0 predicts the second class."""

    decide: Callable[[Array], Array] | None = None
    label: Callable[[Array], Array] | None = None
    """For margins that are not one for each class: new arrays of decisions, and of int32 labels
    shaped (variants, targets, rows). `label` takes the place of `label_rule`."""

    multilabel: bool = False
    """Whether each output is the lone one of a target of its own, which has two classes."""


class Form(Protocol):
    """What every flat form has."""

    @property
    def base(self) -> HostArray:
        """float64 (outputs,): the constant in each margin."""

    @property
    def head(self) -> Head: ...

    @property
    def encode(self) -> Encoder: ...


@dataclass(frozen=True)
class Forest:
    """A sum of trees: `margin = base + (sum of the leaves reached) / divisor`.

    Node arrays cover all trees. Nodes that no root leads to are ignored.
    """

    roots: HostArray
    """int32 (trees,)."""

    first_output: HostArray
    """int32 (trees,): a tree's leaves add to `leaf_values.shape[1]` outputs from this one on."""

    column: HostArray
    """int32 (nodes,): the position in X that a node tests, or -1 for a leaf."""

    left: HostArray
    right: HostArray
    """int32 (nodes,): positions in the node arrays."""

    threshold: HostArray
    """float64 (nodes,): a row goes left when its encoded value, as float64, is <= this.
    It may be infinite. At a split by threshold `read` leaves no NaN."""

    missing_left: HostArray
    """bool (nodes,): where NaN goes."""

    category_nodes: HostArray
    category_codes: HostArray
    """int32 and int64 (pairs,): at a node listed here, the codes paired with it go left and all
    other codes go right, whatever its threshold. All nodes on one column are of one kind."""

    leaf_values: HostArray
    """float64 (nodes, width); finite at leaves."""

    base: HostArray
    """float64 (outputs,)."""

    divisor: float
    head: Head
    encode: Encoder

    offset_replaces_base: bool = False
    """Whether a row's offset takes the place of `base`. Otherwise it is added to it."""


@dataclass(frozen=True)
class Linear:
    """`margin = encode(X) @ weights + base`."""

    weights: HostArray
    """float64 (columns, outputs)."""

    base: HostArray
    """float64 (outputs,)."""

    head: Head
    encode: Encoder


@dataclass(frozen=True)
class KernelMachine:
    """A weighted sum of kernels between a row x and stored points s, plus `base`.

    With degree 0 a kernel is `exp(-sum(scales * (x - s)²))`, and otherwise
    `(sum(scales * x * s) + constant) ** degree`.
    """

    points: HostArray
    """float64 (points, columns)."""

    scales: HostArray
    """float64 (columns,)."""

    degree: int
    constant: float

    weights: HostArray
    """float64 (sums, points)."""

    blocks: list[tuple[slice, HostArray]]
    """Stretches of the points, such as a class's, each with the outputs that its sums add to."""

    nanoseconds: float
    """Roughly what the model itself takes for a row and a point."""

    base: HostArray
    head: Head
    encode: Encoder


@dataclass(frozen=True)
class Neighbours:
    """A margin is a mean of the targets of a row's `count` nearest points; for a classifier, the
    summed weights of one class of one target among them."""

    points: HostArray
    """float64 (points, columns)."""

    power: float
    """The distance is Minkowski's, of this power."""

    count: int
    by_distance: bool
    """Whether a neighbour's weight is 1 / distance. Those at distance 0 then count alone."""

    targets: HostArray
    """(points, targets): float64 values, or for a classifier the int64 outputs to add to."""

    search: Callable[[HostArray], tuple[HostArray, HostArray]]
    """The model's own distances and neighbours for encoded rows, which settle ties."""

    has_tree: bool
    """Whether that search uses a tree. If not, it may expand a Euclidean distance's square."""

    base: HostArray
    head: Head
    encode: Encoder
