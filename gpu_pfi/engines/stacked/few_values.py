"""Features with few values, of which most shuffled rows need no prediction of their own."""

from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.engines.base import Job

SAMPLED_ROWS = 256


def codes_if_few(job: Job, feature: int) -> HostArray | None:
    """The feature's codes, if many shuffled rows would keep their value or repeat one."""
    n_rows = job.table.n_rows
    if job.budget.fitting(24 * job.n_jobs) < n_rows:
        return None
    counts = np.bincount(job.codes(feature, SAMPLED_ROWS))
    # Ten repeats then meet most values twice, or leave a third of the rows as they are.
    if len(counts) > 12 and counts.max() < 0.6 * counts.sum():
        return None
    codes = job.codes(feature, n_rows)
    return np.asarray(codes, np.min_scalar_type(codes.max()))


class Changes(NamedTuple):
    """The rows whose value changes, with each (row, new value) only once."""

    rows: HostArray
    donors: HostArray

    places: HostArray
    """(repeats, rows): where each prediction is, among the unchanged rows and then these."""


def find_changes(codes: HostArray, rows: slice, donors: HostArray) -> Changes:
    given, own = codes[donors], codes[rows]
    n_values, n_rows = int(max(given.max(), own.max())) + 1, len(own)
    row = np.arange(n_rows)
    if n_values <= 2 * len(donors):  # pairs are laid out by value, else by repeat
        at = given.astype(np.intp) * n_rows + row
        pairs = np.full((n_values, n_rows), -1)
        pairs.ravel()[at] = donors
        pairs[own, row] = -1
    else:
        at = np.arange(donors.size).reshape(donors.shape)
        pairs = np.where(given == own, -1, donors)
    changed = np.flatnonzero(pairs >= 0)
    place = np.tile(row, len(pairs))
    place[changed] = n_rows + np.arange(len(changed))
    return Changes(rows.start + changed % n_rows, pairs.flat[changed], place[at])
