"""Rows of any container as a torch tensor, and what a cast would change in them."""

import math
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, is_sparse, on_device_of, on_gpu
from gpu_pfi.data.conversion import (
    EXACT_IN_FLOAT64,
    Names,
    as_array,
    column_names,
    count_rows,
    frame_series,
    is_frame,
    is_on_gpu,
    series_values,
    too_large_for_float,
)

_BLOCK_VALUES = 1 << 20  # A survey's temporary arrays then take a few tens of MiB.

# The share of a column's range by which a cast may move a value. Even bfloat16, the coarsest
# dtype, stays five times below it on a standardised column.
_MOST_ROUNDING = 0.01


class NoTensor(ValueError):
    """No one tensor holds these rows. The message is the reason, as a clause."""


class NotNumbers(NoTensor):
    """The rows hold text, dates or the like."""


class Survey(NamedTuple):
    """What becomes of some rows when they are cast to a dtype."""

    dtype: Any
    """The dtype of the rows' own tensor; None if no tensor holds them."""

    loss: str | None = None
    """What would be lost, as a clause."""

    measured: frozenset[int] = frozenset()
    """The columns of measurements, in which a whole number is one by chance and may be rounded."""

    numbers: bool = True
    """Whether the rows hold only numbers."""


def row_blocks(X: Any, n_values: int) -> Iterator[Any]:
    """X in blocks of about this many values."""
    rows = X.tocsr() if is_sparse(X) else X
    step = max(2, n_values // math.prod(getattr(X, "shape", ())[1:]))
    for start in range(0, count_rows(X), step):
        yield getattr(rows, "iloc", rows)[start : start + step]


def as_tensor(X: Any) -> Any:
    """X as a tensor of its own dtype, with no copy where that can be avoided.

    Raises `NoTensor` if X holds anything but numbers, or if no one dtype holds them all.
    """
    torch = sys.modules["torch"]
    if isinstance(X, torch.Tensor):
        return X
    array = _frame_numbers(X) if is_frame(X) else _numbers(as_array(X))
    if on_gpu(array):
        # DLPack makes torch's stream wait for CuPy's, and has no negative strides.
        with on_device_of(array):
            return torch.from_dlpack(sys.modules["cupy"].ascontiguousarray(array))
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _frame_numbers(frame: Any) -> Array:
    """All columns in one dtype. Each is converted alone, so that none is rounded unseen."""
    dtypes = set(frame.dtypes) if is_instance(frame, "pandas", "DataFrame") else {None}
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        values = frame.to_numpy()  # On a small frame this is several times as fast.
        if len(dtypes) == 1 or not (abs(values) >= np.float64(EXACT_IN_FLOAT64)).any():
            return values
    columns = []
    for name, series in zip(column_names(frame) or (), frame_series(frame), strict=True):
        values = series_values(series)
        if values.ndim > 1:
            raise NotNumbers(f"its column {name!r} holds arrays, not numbers")
        columns.append(_numbers(values, f"its column {name!r}"))
    dtype = np.result_type(*{column.dtype for column in columns})
    if dtype.kind == "f":
        for column in filter(too_large_for_float, columns):
            _check_exact_in_float64(column.tolist())
    elif dtype.kind != "b" and np.can_cast(dtype, np.int64):
        dtype = np.dtype(np.int64)  # A module's arithmetic would overflow narrow integers.
    xp = sys.modules["cupy"] if is_on_gpu(frame) else np
    return xp.stack([xp.asarray(column) for column in columns], dtype=dtype).T


def _numbers(array: Array, subject: str = "it") -> Array:
    """An array of objects becomes int64 if all are integers, and otherwise float64."""
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind != "O":
        raise NotNumbers(f"{subject} holds {array.dtype} values, not numbers")
    import pandas

    missing = pandas.isna(array)
    present: HostArray = array[~missing]
    kinds = set(map(type, present))
    if others := {kind for kind in kinds if not issubclass(kind, Real | Decimal | np.bool_)}:
        first = next(value for value in present if type(value) in others)
        raise NotNumbers(f"{subject} holds values such as {first!r}, which are not numbers")
    numbers = np.where(missing, np.nan, array).astype(np.float64)
    whole = not missing.any() and all(issubclass(kind, Integral) for kind in kinds)
    if whole and (abs(numbers) < 2**63).all():
        return array.astype(np.int64)
    _check_exact_in_float64(array[abs(numbers) >= EXACT_IN_FLOAT64].tolist())
    return numbers


def _check_exact_in_float64(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Integral) and int(float(value)) != int(value):
            raise NoTensor(f"one tensor of all its values would change the whole number {value}")


def survey(X: Any, dtype: Any) -> Survey:
    """Find what casting all rows of X to `dtype` would lose. None means that they are not cast."""
    own, fit = [], True
    try:
        for tensor in map(as_tensor, row_blocks(X, _BLOCK_VALUES)):
            own.append(tensor.dtype)
            fit = fit and (dtype is None or _surely_fits(tensor, dtype))
    except NoTensor as reason:
        return Survey(None, str(reason), numbers=not isinstance(reason, NotNumbers))
    # A column of integers comes as floats in the blocks in which it has missing values.
    widest = max(own, key=lambda each: (each.is_floating_point, each.itemsize))
    loss, measured = None, frozenset[int]()
    if not fit:
        tensors = map(as_tensor, row_blocks(X, _BLOCK_VALUES))
        loss, measured = _changed_whole_number(tensors, dtype, column_names(X))
    if not loss and dtype not in (None, widest) and widest.is_floating_point:
        floats = (as_tensor(block).to(widest) for block in row_blocks(X, _BLOCK_VALUES))
        loss = _blurred_column(floats, dtype, column_names(X))
    return Survey(widest, loss, measured)


def _blurred_column(tensors: Iterable[Any], dtype: Any, names: Names) -> str | None:
    """Describe a column whose rounding is large beside its range, as that of timestamps may be."""
    torch, most = sys.modules["torch"], None
    for tensor in tensors:
        values = tensor.reshape(-1, tensor.shape[-1])
        each = values, -values, (values.to(dtype).to(values.dtype) - values).abs()
        finite = values.isfinite()
        found = torch.stack([one.where(finite, -math.inf).amax(dim=0) for one in each])
        most = found if most is None else most.maximum(found)
    assert most is not None
    highest, minus_lowest, error = most
    spread = highest + minus_lowest
    # A column that is constant but for the last bits of its own dtype has nothing to lose.
    varies = spread > 16 * torch.finfo(most.dtype).eps * highest.abs()
    for column in (varies & (error > _MOST_ROUNDING * spread)).nonzero()[:, 0].tolist():
        return (
            f"{dtype} would change its column {names[column] if names else column!r} by up to "
            f"{float(error[column]):.3g}, and the column spans only {float(spread[column]):.3g}"
        )
    return None


def loss_in_cast(tensor: Any, dtype: Any, measured: frozenset[int]) -> str | None:
    """`Survey.loss` for one call's rows, which are too few to tell which columns are measured."""
    if _surely_fits(tensor, dtype):
        return None
    return _changed_whole_number([tensor], dtype, None, measured)[0]


def _surely_fits(tensor: Any, dtype: Any) -> bool:
    """Whether the dtypes or the range show, cheaply, that the cast changes no whole number."""
    torch, own = sys.modules["torch"], tensor.dtype
    if own in (dtype, torch.bool):
        return True
    if not dtype.is_floating_point:
        return not own.is_floating_point and own != torch.uint64
    if own.is_floating_point and own.itemsize < dtype.itemsize:
        return True
    # torch has few operators for unsigned integers.
    low, high = (tensor if own.is_signed else tensor.double()).aminmax()
    limit = 2 / torch.finfo(dtype).eps  # The dtype holds every whole number up to here.
    return bool(-limit < float(low) and float(high) < limit)


def _changed_whole_number(
    tensors: Iterable[Any],
    dtype: Any,
    names: Names,
    measured: frozenset[int] = frozenset(),
) -> tuple[str | None, frozenset[int]]:
    """Describe a whole number that the cast would change, and find the columns of measurements.

    Rounding a measurement is harmless, but rounding an ID gives another ID. A column is taken to
    hold measurements if most of the values that the cast changes in it have a fraction.
    """
    torch = sys.modules["torch"]
    excess: Any = 0  # For each column, the changed whole numbers less the changed fractions.
    examples: dict[int, tuple[Any, Any]] = {}
    for tensor in tensors:
        values = tensor.reshape(-1, tensor.shape[-1])
        cast = values.to(dtype)
        changed = whole = (cast.to(values.dtype) != values) & (values == values)
        if values.dtype == torch.uint64:
            changed = whole = changed | (cast < 0)
        elif values.is_floating_point() and dtype.is_floating_point:
            whole = changed & (values == values.trunc())
        excess = excess + 2 * whole.sum(dim=0) - changed.sum(dim=0)
        for column in set(whole.any(dim=0).nonzero()[:, 0].tolist()) - examples.keys():
            row = int(whole[:, column].nonzero()[0, 0])
            examples[column] = values[row, column].item(), cast[row, column].item()
    measured |= frozenset((excess < 0).nonzero()[:, 0].tolist())
    for column in sorted(examples.keys() - measured):
        before, after = (str(value).removesuffix(".0") for value in examples[column])
        name = names[column] if names else column
        return f"{dtype} would change {before} in its column {name!r} to {after}", measured
    return None, measured
