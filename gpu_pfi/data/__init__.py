"""The user's data, in whichever container it came, behind one interface."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import is_instance, is_sparse
from gpu_pfi.data.conversion import as_vector, is_frame, is_series, parts_of, refuse_lazy
from gpu_pfi.data.dense import dense_table
from gpu_pfi.data.frames import check_parts_in_order, check_same_order, frame_table, series_table
from gpu_pfi.data.lazy import is_lazy_array, lazy_table
from gpu_pfi.data.parts import PartsTable, has_parts
from gpu_pfi.data.regions import along
from gpu_pfi.data.sparse import sparse_table
from gpu_pfi.data.table import Rows, Stack, Swap, Table

__all__ = ["Rows", "Stack", "Swap", "Table", "as_table", "as_vector", "check_same_order"]


def as_table(X: Any, y: Any = None, axis: int = -1) -> Table:
    """X as a `Table`. Arrays and frames are neither copied nor read.

    The length of `y` tells a tuple of rows from a tuple of parts.
    """
    if isinstance(X, Table):
        return X
    if not has_parts(X, y):
        return along(_table(X, is_part=False), axis)
    tables = {key: _part(key, part) for key, part in parts_of(X).items()}
    check_parts_in_order(X)
    # A part with one or two dimensions has no choice of axis.
    deep = [key for key, table in tables.items() if len(table.row_shape) > 1] or list(tables)
    return PartsTable(X, tables | {key: along(tables[key], axis) for key in deep})


def _table(X: Any, is_part: bool) -> Table:
    refuse_lazy(X, "X")
    if is_instance(X, "torch.utils.data", "DataLoader"):
        raise TypeError("X is a DataLoader, which cannot be used here. Pass its tensors.")
    if is_instance(X, "torch.utils.data", "Dataset"):
        raise TypeError("X is a torch Dataset. Pass DataLoader(X, batch_size=256), with no y.")
    if is_frame(X):
        return frame_table(X)
    if is_series(X):
        return series_table(X, is_part)
    if is_sparse(X):
        return sparse_table(X)
    return lazy_table(X) if is_lazy_array(X) else dense_table(X, is_part)


def _part(key: Hashable, part: Any) -> Table:
    if part is None or np.isscalar(part) or has_parts(part, None):
        raise TypeError(
            f"Part {key!r} of X is a {type(part).__name__}, not an array, tensor or frame with a "
            "row for each row. Pass one flat dict or tuple of those, and give the model anything "
            "else in gpu_pfi.Predictor(model, forward=...)."
        )
    try:
        return _table(part, is_part=True)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Part {key!r} of X is refused. Reading X as that part: {error}") from error
