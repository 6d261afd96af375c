"""The user's data, in whichever container it came, behind one interface."""

from typing import Any

from gpu_pfi.backend.arrays import is_sparse
from gpu_pfi.data.conversion import as_vector, is_frame, is_series, refuse_lazy
from gpu_pfi.data.dense import dense_table
from gpu_pfi.data.frames import check_same_order, frame_table, series_table
from gpu_pfi.data.sparse import sparse_table
from gpu_pfi.data.table import Rows, Stack, Swap, Table

__all__ = ["Rows", "Stack", "Swap", "Table", "as_table", "as_vector", "check_same_order"]


def as_table(X: Any) -> Table:
    """X as a `Table`. Arrays and frames are neither copied nor read."""
    if isinstance(X, Table):
        return X
    refuse_lazy(X, "X")
    if is_frame(X):
        return frame_table(X)
    if is_series(X):
        return series_table(X)
    if is_sparse(X):
        return sparse_table(X)
    return dense_table(X)
