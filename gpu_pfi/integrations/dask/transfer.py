"""Taking rows out of partitions, and putting them together again. All of it runs on workers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from dask.array.dispatch import concatenate_lookup
from dask.dataframe.dispatch import concat

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of, to_host
from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.data import Rows, as_table
from gpu_pfi.shuffles.donors import Shuffles

Block: TypeAlias = Any
"""Rows of X, in the container that the user's partitions have."""

RowBatch: TypeAlias = tuple[Block, HostArray] | None
"""Rows on their way to another worker, with their places among those that it wants."""


class WithDonors(NamedTuple):
    """Some rows, followed by their donors in each of some repeats."""

    rows: slice
    repeats: HostArray
    n_rows: int
    n_repeats: int
    seed: int
    gpu: int | None

    def donors(self, device: Device) -> Array:
        shuffles = Shuffles(self.n_rows, self.n_repeats, self.seed, device)
        return shuffles.table(self.repeats, self.rows)

    def positions(self) -> Array:
        device = Device() if self.gpu is None else Gpu(self.gpu)
        with device.active():
            own = device.xp.arange(self.rows.start, self.rows.stop)
            return device.xp.concatenate([own, self.donors(device).ravel()])


def take(block: Block, rows: Rows) -> Block:
    return as_table(block).view(rows)


def join(blocks: Sequence[Block]) -> Block:
    """As computing the collection would, which unites the partitions' categories."""
    if hasattr(blocks[0], "iloc"):
        return concat(list(blocks), uniform=True)
    return concatenate_lookup.dispatch(type(blocks[0]))(list(blocks), axis=0)


def join_like(template: Block, blocks: Sequence[Block], order: HostArray) -> Block:
    """These rows of the joined blocks, with the dtypes and categories of `template`, one row."""
    return take(join([template, *blocks]), order + 1)


def join_cuts(template: Block, cuts: Sequence[slice], blocks: Sequence[Block]) -> Block:
    """A cut of each block, with the dtypes and categories of `template`."""
    joined = join([template, *map(take, blocks, cuts)])
    return take(joined, slice(1, joined.shape[0]))


def pack(wanted: WithDonors | HostArray, spans: Sequence[slice], *partitions: Block) -> RowBatch:
    """Those of the wanted rows that are in these partitions, whose rows in X are `spans`."""
    positions = wanted.positions() if isinstance(wanted, WithDonors) else wanted
    xp = namespace(positions)
    edges = np.array([(span.start, span.stop) for span in spans]).ravel()
    # Rows inside a span have an odd number of edges at or before them.
    stretch = xp.searchsorted(to_device_of(edges, positions), positions, side="right")
    places = xp.flatnonzero(stretch & 1)
    places = places[xp.argsort(stretch[places], kind="stable")]
    ends = np.searchsorted(to_host(stretch[places]), 2 * np.arange(len(spans) + 1)).tolist()
    blocks = [
        take(partition, positions[places[start:stop]] - span.start)
        for partition, span, start, stop in zip(partitions, spans, ends, ends[1:], strict=False)
        if stop > start
    ]
    return (join(blocks), to_host(places).astype(np.uint32)) if blocks else None


def unpack(template: Block, *batches: RowBatch) -> Block:
    """The wanted rows, in the order that they were wanted in."""
    blocks, places = zip(*filter(None, batches), strict=True)
    place = np.concatenate(places)
    order = np.empty(len(place), np.int64)
    order[place] = np.arange(len(place))
    return join_like(template, blocks, order)
