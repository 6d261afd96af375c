"""Keeps each launch of a tree kernel short, however large the model is.

Nothing interrupts a kernel. Ctrl-C waits for it, and the driver of a card that also serves a
display ends it after about two seconds. Work is counted in estimated nanoseconds of one CPU core,
so the cuts do not depend on a clock.
"""

from gpu_pfi.backend.arrays import Array
from gpu_pfi.backend.devices import Device, Workspace
from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.margins import Fill

MOST_WORK = {"cpu": 1 << 28, "gpu": 1 << 32}
"""A card that only matches four cores would take half of its driver's limit."""


def rows_in_a_launch(row_work: float, good_rows: int, device: Device) -> int:
    """A multiple of `good_rows`, unless even so many are too much work."""
    rows = max(int(MOST_WORK[device.kind] / max(row_work, 1)), 1)
    return rows // good_rows * good_rows or rows


def in_parts(fill: Fill, most_rows: int, device: Device, workspace: Workspace) -> Fill:
    """`fill`, given `most_rows` at a time. A wrapper or the check may ask for more at once."""

    def fill_all(encoded: Array, first_row: int, donors: Array, margins: Array) -> None:
        n_rows = margins.shape[2]
        if n_rows <= most_rows:
            fill(encoded, first_row, donors, margins)
            return
        for rows in blocks(n_rows, most_rows):
            shape = *margins.shape[:2], rows.stop - rows.start
            part = workspace.array("part of the margins", shape, margins.dtype)
            given = donors if donors.shape[1] == 1 else device.put(donors[:, rows])
            fill(encoded, first_row + rows.start, given, part)
            margins[:, :, rows] = part

    return fill_all
