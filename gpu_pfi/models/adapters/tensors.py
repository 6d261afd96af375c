"""Rows of any container as a torch tensor, and the whole numbers that a cast would change."""

import math
import sys
from collections.abc import Hashable, Iterable, Iterator
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, namespace, on_device_of, on_gpu
from gpu_pfi.data.conversion import as_array, count_rows, is_frame

_BLOCK_VALUES = 1 << 20  # A survey's temporary arrays then take a few tens of MiB.
_EXACT_IN_FLOAT64 = 2**53


class NoTensor(ValueError):
    """No one tensor holds these rows. The message is the reason, as a clause."""


class NotNumbers(NoTensor):
    """They hold text, dates or the like."""


class Survey(NamedTuple):
    """What becomes of some rows when they are cast to a dtype."""

    dtype: Any
    """That of their own tensor; None if no tensor holds them."""

    loss: str | None = None
    """What would be lost, as a clause."""

    measured: frozenset[int] = frozenset()
    """The columns of measurements, in which a whole number is one by chance and may be rounded."""

    numbers: bool = True
    """Whether the rows hold only numbers."""


def row_blocks(X: Any, n_values: int) -> Iterator[Any]:
    """X in blocks of about this many values."""
    rows = X.tocsr() if is_instance(X, "scipy.sparse", "spmatrix", "sparray") else X
    step = max(2, n_values // math.prod(getattr(X, "shape", ())[1:]))
    for start in range(0, count_rows(X), step):
        yield getattr(rows, "iloc", rows)[start : start + step]


def as_tensor(X: Any) -> Any:
    """In its own dtype, with no copy where that can be avoided. Raises `NoTensor`."""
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
    import narwhals.stable.v2 as narwhals

    if not is_instance(frame, "pandas", "DataFrame"):
        for name, dtype in narwhals.from_native(frame, eager_only=True).schema.items():
            if not (dtype.is_numeric() or dtype == narwhals.Boolean):
                raise NotNumbers(f"its column {name!r} holds {dtype} values, not numbers")
        array = _numbers(as_array(frame))
    else:
        array = _pandas_numbers(frame)
    xp = namespace(array)
    with on_device_of(array):
        if array.dtype == np.float64:
            large = xp.flatnonzero((xp.abs(array) >= _EXACT_IN_FLOAT64).any(axis=0))
            for position in large.tolist():
                column = narwhals.from_native(frame, eager_only=True)[:, position]
                if not column.dtype.is_float():
                    _check_exact_in_float64(column.to_list())
    return array


def _pandas_numbers(frame: Any) -> Array:
    dtypes = set(frame.dtypes)
    kinds = {dtype.kind for dtype in dtypes}
    nullable = not all(isinstance(dtype, np.dtype) for dtype in dtypes)
    if not kinds <= set("biuf") or not (nullable or {"b"} < kinds):
        return _numbers(frame.to_numpy())
    # Left to itself, pandas would make an object of each of these values.
    if kinds <= set("bi") and not frame.isna().to_numpy().any():
        return frame.to_numpy(np.int64)
    return frame.astype(np.float64).to_numpy()


def _numbers(array: Array) -> Array:
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind != "O":
        raise NotNumbers(f"it holds {array.dtype} values, not numbers")
    import pandas

    missing = pandas.isna(array)
    present: HostArray = array[~missing]
    kinds = set(map(type, present))
    if others := {kind for kind in kinds if not issubclass(kind, Real | Decimal | np.bool_)}:
        first = next(value for value in present if type(value) in others)
        raise NotNumbers(f"it holds values such as {first!r}, which are not numbers")
    numbers = np.where(missing, np.nan, array).astype(np.float64)
    whole = not missing.any() and all(issubclass(kind, Integral) for kind in kinds)
    if whole and (abs(numbers) < 2**63).all():
        return array.astype(np.int64)
    _check_exact_in_float64(array[abs(numbers) >= _EXACT_IN_FLOAT64].tolist())
    return numbers


def _check_exact_in_float64(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Integral) and int(float(value)) != int(value):
            raise NoTensor(f"one tensor of all its values would change the whole number {value}")


def survey(X: Any, dtype: Any) -> Survey:
    """Of all rows of X, cast to `dtype`; with None, of their own tensor."""
    own, fit = [], True
    try:
        for tensor in map(as_tensor, row_blocks(X, _BLOCK_VALUES)):
            own.append(tensor.dtype)
            fit = fit and (dtype is None or _surely_fits(tensor, dtype))
    except NoTensor as reason:
        return Survey(None, str(reason), numbers=not isinstance(reason, NotNumbers))
    # A column of integers comes as floats in the blocks in which it has gaps.
    widest = max(own, key=lambda each: (each.is_floating_point, each.itemsize))
    if fit:
        return Survey(widest)
    names = list(getattr(X, "column_names", None) or X.columns) if is_frame(X) else None
    return Survey(widest, *_changes(map(as_tensor, row_blocks(X, _BLOCK_VALUES)), dtype, names))


def loss_in_cast(tensor: Any, dtype: Any, measured: frozenset[int]) -> str | None:
    """`Survey.loss` for one call's rows, which are too few to tell which columns are measured."""
    return None if _surely_fits(tensor, dtype) else _changes([tensor], dtype, None, measured)[0]


def _surely_fits(tensor: Any, dtype: Any) -> bool:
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


def _changes(
    tensors: Iterable[Any],
    dtype: Any,
    names: list[Hashable] | None,
    measured: frozenset[int] = frozenset(),
) -> tuple[str | None, frozenset[int]]:
    """A column is of whole numbers unless most of the values that the cast changes are not."""
    torch = sys.modules["torch"]
    lead: Any = 0
    examples: dict[int, tuple[Any, Any]] = {}
    for tensor in tensors:
        values = tensor.reshape(-1, tensor.shape[-1])
        cast = values.to(dtype)
        changed = whole = (cast.to(values.dtype) != values) & (values == values)
        if values.dtype == torch.uint64:
            changed = whole = changed | (cast < 0)
        elif values.is_floating_point() and dtype.is_floating_point:
            whole = changed & (values == values.trunc())
        lead = lead + 2 * whole.sum(dim=0) - changed.sum(dim=0)
        for column in set(whole.any(dim=0).nonzero()[:, 0].tolist()) - examples.keys():
            row = int(whole[:, column].nonzero()[0, 0])
            examples[column] = values[row, column].item(), cast[row, column].item()
    measured |= frozenset((lead < 0).nonzero()[:, 0].tolist())
    for column in sorted(examples.keys() - measured):
        before, after = (str(value).removesuffix(".0") for value in examples[column])
        name = names[column] if names else column
        return f"{dtype} would change {before} in its column {name!r} to {after}", measured
    return None, measured
