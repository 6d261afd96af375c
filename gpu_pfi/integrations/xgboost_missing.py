"""What an XGBoost training was given that its Booster does not keep and a callback is not told.

The objective and the marker of missing values are read from the frame of `xgboost.train`.
A DMatrix that was sliced or loaded says NaN whatever it was made with, and looks like any other.
But it stores its marker nowhere. So NaN is refused where X has such a value that may be a marker.
"""

import inspect
import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray, is_instance, is_sparse
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data import Table
from gpu_pfi.data.conversion import frame_columns, frame_library, without_tensor
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.readers.encoding import as_floats

_WRAPPERS = ("xgboost.sklearn", "xgboost.dask", "xgboost.spark")
"""They make the DMatrix themselves, with their own `missing`."""

_SIZES = [*(10.0**digits - 1 for digits in range(2, 10)), float(np.finfo(np.float32).max), np.inf]
_CUSTOMARY = np.array([0, -1, -9, *_SIZES, *np.negative(_SIZES)], np.float32)
"""The numbers that people use as markers: 0, -1, runs of nines and the extremes of float32."""

_CHANCE = 1e-3
"""How seldom an ordinary value of a column may be so frequent in X and absent from training."""

_BLOCK = 1 << 20
"""How many entries of the DMatrix are copied at once, which bounds the copy to some 8 MiB."""


class _Suspects(NamedTuple):
    """The values of one column of X that could be a marker."""

    customary: HostArray

    frequent: HostArray
    """These are so frequent that training should have met them too."""

    commonest: HostArray
    """All its values, the commonest first; none if the column has NaN."""


class _Stored(NamedTuple):
    """What a DMatrix holds."""

    found: HostArray
    """Those of the values sought that are in any column."""

    counts: HostArray
    lowest: HostArray
    highest: HostArray
    """For each column."""


class Training(NamedTuple):
    """The call of `xgboost.train` that is in progress."""

    matrix: Any
    by_wrapper: bool

    custom_objective: bool
    """False for an `XGBClassifier`, which gives probabilities whatever it was trained on."""


def current_training() -> Training | None:
    """Find the innermost `xgboost.train` among this thread's callers."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    for depth, frame in enumerate(frames):
        if modules[depth] == "xgboost.training" and "dtrain" in frame.f_locals:
            wrappers = [
                caller.f_locals.get("self")
                for caller, module in zip(frames[depth:], modules[depth:], strict=True)
                if module.startswith(_WRAPPERS)
            ]
            classifies = any(is_instance(each, "xgboost", "XGBClassifier") for each in wrappers)
            custom = frame.f_locals.get("obj") is not None and not classifies
            return Training(frame.f_locals["dtrain"], bool(wrappers), custom)
    return None


def trained_missing(training: Training | None, table: Table) -> float:
    """The training's marker of missing values. Raises where X, in `table`, leaves it in doubt."""
    if training is None:
        raise TypeError(
            "Outside xgboost.train, ImportanceCallback cannot see which value marks missing data. "
            "Pass missing=numpy.nan, or the DMatrix's own `missing`."
        )
    matrix = training.matrix
    if math.isnan(matrix.missing) and not training.by_wrapper and _may_have_forgotten(matrix):
        # XGBoost gives its own error for an X that does not hold numbers.
        with suppress(Unsupported):
            _refuse_possible_marker(matrix, table)
    return float(matrix.missing)


def _may_have_forgotten(matrix: Any) -> bool:
    """A quantile or external-memory DMatrix can be neither sliced nor saved."""
    if not matrix.num_row():
        return False
    try:
        matrix.slice([0], allow_groups=True)
    except sys.modules["xgboost"].core.XGBoostError:
        return False
    return True


def _refuse_possible_marker(matrix: Any, table: Table) -> None:
    """Raise ValueError if X holds a likely marker that the training matrix stores nowhere.

    A customary marker is likely if it lies outside its column's range in training. Where that
    column had gaps, so are a customary marker within the range and any frequent value.
    """
    if len(table.names) != matrix.num_col():
        return  # The check of X's columns reports this.
    share = table.n_rows / (table.n_rows + matrix.num_row())
    columns = [_suspects(column, share) for column in _numbers(table)]
    sought = np.unique(np.concatenate([values for each in columns for values in each]))
    if not len(sought):
        return

    stored = _stored(matrix, sought)
    has_gaps = stored.counts < matrix.num_row()
    # Training had gaps, and X shows none as NaN or as absent entries: any value may be the marker.
    unexplained = not is_sparse(table.view(slice(0, 1))) and all(
        len(each.commonest) for each, gaps in zip(columns, has_gaps, strict=True) if gaps
    )
    for at, (customary, frequent, commonest) in enumerate(columns):
        low, high = stored.lowest[at], stored.highest[at]
        possible = customary[(customary < low) | (customary > high)]
        if has_gaps[at]:
            # Within the range, -9 and 99 are everyday values. So are all but 0 if X has NaN too.
            telling = ~np.isin(abs(customary), (9, 99)) if len(commonest) else customary == 0
            within = customary[telling]
            others = commonest if unexplained else commonest[:0]
            possible = np.concatenate([frequent, possible, within, others])
        if len(unseen := possible[~np.isin(possible, stored.found)]):
            raise ValueError(
                "ImportanceCallback cannot tell which value marks missing data: column "
                f"{table.names[at]!r} of X holds {unseen[0]!s}, which the training DMatrix stores "
                "nowhere, and a DMatrix that was sliced or loaded has forgotten its `missing`. "
                "Pass the `missing` that the DMatrix was first made with, or missing=numpy.nan if "
                "it was given none."
            )


def _suspects(column: HostArray, share: float) -> _Suspects:
    """`share` is the chance that a row went to X rather than to training."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    by_chance = len(values) * share**counts
    return _Suspects(
        customary=values[np.isin(values, _CUSTOMARY)],
        frequent=values[(by_chance < _CHANCE) & (counts > 1)],
        commonest=values[np.argsort(-counts, kind="stable")]
        if counts.sum() == len(column)
        else values[:0],
    )


def _numbers(table: Table) -> Iterator[HostArray]:
    """Each column of X as XGBoost compares it with the marker; empty unless it holds numbers."""
    rows = table.on_host().view(slice(0, table.n_rows))
    if is_sparse(rows):
        rows = rows.tocsc()
        columns = np.split(rows.data, rows.indptr[1:-1])
    elif library := frame_library(rows):
        found = frame_columns(rows, library)
        columns = [each.values if each.labels is None else np.empty(0) for each in found]
    else:
        columns = list(np.asarray(without_tensor(rows)).reshape(table.n_rows, -1).T)
    return (as_floats(column, np.float32) for column in columns)


def _stored(matrix: Any, sought: HostArray) -> _Stored:
    width = matrix.num_col()
    found, counts = np.zeros(len(sought), bool), np.zeros(width, np.int64)
    lowest, highest = np.full(width, np.inf, np.float32), np.full(width, -np.inf, np.float32)
    per_row = max(matrix.num_nonmissing() // matrix.num_row(), 1)
    for part in blocks(matrix.num_row(), max(_BLOCK // per_row, 1)):
        block = matrix.slice(np.arange(part.start, part.stop), allow_groups=True).get_data()
        found |= np.isin(sought, block.data)
        counts += np.bincount(block.indices, minlength=width)
        np.minimum.at(lowest, block.indices, block.data)
        np.maximum.at(highest, block.indices, block.data)
    return _Stored(sought[found], counts, lowest.astype(np.float64), highest.astype(np.float64))
