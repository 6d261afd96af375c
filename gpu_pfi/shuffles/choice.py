"""The rows and the shuffles that a call's options ask for."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.backend.memory import Budget
from gpu_pfi.backend.threads import blocks, do_all
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.partition import strata_of
from gpu_pfi.data.targets import Unscorable
from gpu_pfi.options import Options, is_whole
from gpu_pfi.shuffles.conditional import find_strata
from gpu_pfi.shuffles.donors import Donors, GivenDonors, SharedDonors, Shuffles, WithinStrata
from gpu_pfi.shuffles.within import cycle_table, table_type, with_company

LARGEST_KEPT = 1 << 28
"""In bytes. Making a larger table's parts on demand is as quick as fetching them."""

WORTH_THREADS = 50_000
"""In donors."""


def sampled_rows(
    n_rows: int, options: Options, within: HostArray | None = None
) -> HostArray | None:
    """The ascending positions of the rows to score, unrelated to the shuffles; None for all.

    `within` is that of the rows' `RowData`.
    """
    asked = options.n_samples
    if asked is None or asked == -1:
        return None
    count = int(asked) if is_whole(asked) else round(asked * n_rows)
    if count < 2:  # In one subgroup, this must not lose the others.
        raise Unscorable(
            f"n_samples={asked!r} is not allowed. Pass a fraction that leaves 2 or more of "
            f"{n_rows} rows."
        )
    if count >= n_rows:
        return None
    order = Shuffles(n_rows, 1, options.seed, Device(), stream=1)
    rows = np.sort(order.table(np.arange(1), slice(0, count))[0])
    return rows if within is None else with_company(rows, within, options.seed)


def sampled(data: Dataset) -> Dataset:
    rows = sampled_rows(data.n_rows, data.options, data.row_data.within)
    return data if rows is None else replace(data.take(rows), rows=rows)


def choose_shuffles(data: Dataset, device: Device, budget: Budget) -> Donors:
    options = data.options
    shuffles: SharedDonors = Shuffles(data.n_rows, options.n_repeats, options.seed, device)
    if data.given_donors is not None:
        shuffles = GivenDonors(data.given_donors, device)
    if (labelled := strata_of(data.row_data.within, device)) is not None:
        # A row's donor takes a sort of all rows to find, so the table is always kept.
        budget.reserve(data.n_rows * (table_type(data.n_rows).itemsize * options.n_repeats + 56))
        table = data.keep("shuffles", device, partial(cycle_table, shuffles, labelled))
        return GivenDonors(table, device)
    size = 8 * shuffles.n_rows * shuffles.n_repeats
    if size <= LARGEST_KEPT and budget.try_reserve(size):
        whole = partial(_whole_table, shuffles, device, options.n_threads)
        shuffles = GivenDonors(data.keep("shuffles", device, whole), device)
    if not options.conditional:
        return shuffles
    find = partial(find_strata, data.table, data.groups, options.n_threads)
    strata = data.keep("strata", Device(), find)
    budget.reserve(2 * size + sum(labels.nbytes for labels in strata if labels is not None))
    return WithinStrata(shuffles, strata, device)


def _whole_table(shuffles: SharedDonors, device: Device, n_threads: int) -> Array:
    n_rows, repeats = shuffles.n_rows, np.arange(shuffles.n_repeats)
    if isinstance(device, Gpu) or n_rows * len(repeats) < WORTH_THREADS:
        return shuffles.table(repeats, slice(0, n_rows))
    table = np.empty((len(repeats), n_rows), np.int64)

    def fill(rows: slice) -> None:
        table[:, rows] = shuffles.table(repeats, rows)

    # A block of 65,536 rows stays in the cache through all rounds of the permutation.
    size = min(max(math.ceil(n_rows / n_threads), 2048), 1 << 16)
    do_all(fill, blocks(n_rows, size), device, n_threads)
    return table
