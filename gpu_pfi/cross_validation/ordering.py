"""Whether folds that follow the order of the rows each see only a part of a column's range."""

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import device_of
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.engines.base import spread

MOST_ROWS, MOST_COLUMNS = 2000, 2000

LARGEST_SHARE = 0.25
"""Of a column's variance that may lie between the folds, where no shuffle reaches it."""

CHANCE = 1e-9
"""How often a column of rows in random order is taken for an ordered one."""


class OrderedRows(ValueError):
    """A number of folds does not say how to split these rows."""


def check_unordered(tests: list[HostArray], data: Dataset, with_y: bool) -> None:
    """The order may be a sort, which calls for random folds, or time, which forbids them."""
    folds = np.empty(data.n_rows, np.int64)
    for fold, test in enumerate(tests):
        folds[test] = fold
    rows = spread(data.n_rows, MOST_ROWS)
    names, count = data.options.feature_names or data.table.names, len(tests)
    columns = np.unique(np.concatenate(data.groups))
    with device_of(data.table.gpu_index).active():
        table, y = data.table.take(rows), data.row_data.take(rows).y
        found = {"y": y[:, 0]} if with_y else {}
        for at in columns[columns < len(names)][:MOST_COLUMNS].tolist():
            found[f"column {names[at]!r}"] = table.column(at)
        for name, values in found.items():
            if _differs_by_fold(values, folds[rows], count):
                raise OrderedRows(
                    f"cv={count} takes the rows in order, and {name} changes along them, so each "
                    "fold would see only a part of its range. For rows that are merely sorted, "
                    f"pass cv=KFold({count}, shuffle=True, random_state=0), or StratifiedKFold "
                    f"likewise. For rows in time, pass TimeSeriesSplit({count}) or KFold({count})."
                )


def _differs_by_fold(values: Array, folds: HostArray, n_folds: int) -> bool:
    """Kruskal and Wallis's test, since ranks serve text, dates and outliers too."""
    from scipy.special import chdtri

    first = to_host(values).reshape(len(folds), -1)[:, 0]
    first = first.astype(str) if first.dtype.kind == "O" else first
    _, codes, counts = np.unique(first, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2)[codes] - len(folds) / 2
    sizes = np.maximum(np.bincount(folds, minlength=n_folds), 1)
    between = (np.bincount(folds, ranks, n_folds) ** 2 / sizes).sum()
    least = max(LARGEST_SHARE, chdtri(n_folds - 1, CHANCE) / (len(folds) - 1))
    return bool(between > least * (ranks * ranks).sum())
