"""What engines know of the user's X."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from gpu_pfi.backend.arrays import Array, HostArray

Rows: TypeAlias = slice | Array
"""Row positions: a slice, or an integer array on the host or a GPU."""


class Swap(NamedTuple):
    """In the rows `at` of a stack, `columns` take their values from the table's rows `donors`."""

    at: slice
    columns: HostArray
    donors: Array


class Stack(ABC):
    """A private copy of some rows, in which columns are swapped again and again by one thread."""

    @abstractmethod
    def swapped(self, swaps: Sequence[Swap]) -> AbstractContextManager[Any]:
        """The rows with these swaps and no others, in the user's kind of container.

        The swaps' `at` do not overlap. The container is valid inside the `with` block only.
        """


class Table(ABC):
    """X, in whichever container it came. It never writes to it, and threads may share it."""

    n_rows: int

    names: Sequence[Hashable]
    """One for each column: a frame's own names, else the positions 0, 1, ..."""

    named: bool
    """Whether `names` came with the data."""

    row_bytes: int
    """About what one row takes in a copy."""

    gpu_index: int | None
    """The GPU that the data is on; None on the host."""

    indexed = False
    """Whether rows have labels, which a model may read."""

    irregular: str | None = None
    """Set unless the columns are those of one frame, or the last axis of one array. Only the model
    itself can then read a `view`, and this says why."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row; for a dict or tuple, in the part that has the most dimensions."""
        return (len(self.names),)

    @property
    def parts(self) -> Mapping[Hashable, tuple[range, "Table"]]:
        """For a dict or tuple, the columns and the table of each part. Empty for any other X."""
        return {}

    def selector(self, position: int) -> Any:
        """What stands for a column in `features=`."""
        return self.names[position]

    @abstractmethod
    def view(self, rows: Rows) -> Any:
        """Rows for our own code to read, with no copy where that can be avoided.

        Arrays of any library come as NumPy or CuPy, frames and sparse matrices as they are. A dict
        or tuple comes as one of these for each part.
        """

    @abstractmethod
    def stack(self, rows: Rows, copies: int = 1) -> Stack:
        """These rows, `copies` times over, sharing no memory that a model could write to.

        One copy of a slice keeps its labels. Other stacks may repeat a row, and joins fail on
        repeated labels, so those are numbered from 0.
        """

    @abstractmethod
    def same(self, first: Any, second: Any) -> bool:
        """Whether two containers from `Stack.swapped` hold the same, NaN being equal to NaN."""

    @abstractmethod
    def codes(self, columns: HostArray, rows: slice) -> Array:
        """An integer in [0, number of distinct) for each of these rows, equal for two rows only
        if no model could tell them apart in these columns. On the table's device."""

    @abstractmethod
    def column(self, position: int) -> Array:
        """One column as a NumPy or CuPy array of its values; of objects for text."""

    @abstractmethod
    def take(self, rows: Rows) -> "Table":
        """A table of these rows."""

    @abstractmethod
    def mixed(self, rows: HostArray, columns: HostArray, donors: HostArray) -> "Table":
        """A table of `rows`, in which `columns[j]` of row i comes from row `donors[i, j]`."""

    @abstractmethod
    def drop(self, position: int) -> "Table":
        """A table without this column."""

    def on_host(self) -> "Table":
        """The table for a model that cannot read GPU memory; itself if it is on the host."""
        return self

    def bytes_on(self, gpu_index: int) -> int:
        """About what `on_gpu` allocates on this GPU, if it makes a copy."""
        return 0 if gpu_index == self.gpu_index else self.n_rows * self.row_bytes

    def on_gpu(self) -> "Table":
        """The table for a model that takes CuPy arrays, on the current GPU.

        Itself if it is there already, or if an array would lose something (categories, text,
        sparsity, large integers).
        """
        return self
