"""Running engines for a pipeline's last step, on tables and donors that arise within one tile."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace
from gpu_pfi.backend.memory import Budget
from gpu_pfi.backend.threads import blocks, do_all
from gpu_pfi.data import Table
from gpu_pfi.engines.base import Engine, Job, Predict, Predictions, Tile
from gpu_pfi.shuffles.donors import Draw, GivenDonors, Variants


class Shuffle(NamedTuple):
    """A variant of a tile, as a feature of another engine and its donors."""

    variant: int
    feature: int
    donors: HostArray


def job_on(
    job: Job, table: Table, groups: list[HostArray], names: list[Hashable], limit: int
) -> Job:
    """A job with features of its own, within `limit` bytes that `job` has reserved."""
    data = replace(job.data, table=table, groups=groups, names=names)
    return replace(job, data=data, table=table, budget=Budget(limit), original=None)


def predict_shuffles(engine: Engine, shuffles: Sequence[Shuffle], made: Predictions) -> None:
    """Write their predictions to `made`, which is shaped (variants, outputs, rows). An output that
    it lacks is added, for one variant."""
    if not shuffles:
        return
    shuffles = sorted(shuffles, key=lambda shuffle: shuffle.feature)
    distinct = {id(shuffle.donors): shuffle.donors for shuffle in shuffles}
    source_of = {key: source for source, key in enumerate(distinct)}
    donors, device = GivenDonors(np.stack(list(distinct.values())), engine.device), engine.device
    variants = Variants(
        np.array([shuffle.feature for shuffle in shuffles], np.int32),
        np.array([source_of[id(shuffle.donors)] for shuffle in shuffles]),
        np.ones(len(shuffles)),
    )
    places, n_rows = np.array([shuffle.variant for shuffle in shuffles]), donors.n_rows
    engine.choose_batching(n_rows)
    threads = engine.threads(len(variants) * n_rows)
    tile = _fitting_tile(engine, len(variants), donors, max(threads, 1))

    def keep(predict: Predict, draw: Draw, at: Array, rows: slice) -> None:
        for output, values in predict(rows, draw.donors(rows)).items():
            if output not in made:
                made[output] = device.xp.empty((1, values.shape[1], n_rows), values.dtype)
            made[output][at, :, rows] = _with_width(values, made[output].shape[1])

    with engine.running(threads):
        for part in blocks(len(variants), tile.variants):
            draw = donors.draw(variants[part])
            predict = engine.predictor(variants[part], draw.sources, False)
            work = partial(keep, predict, draw, device.put(places[part]))
            do_all(work, blocks(n_rows, tile.rows), device, threads if made else 0)
    engine.raise_faults()


def _fitting_tile(engine: Engine, n_variants: int, donors: GivenDonors, threads: int) -> Tile:
    tile = engine.best_tile(n_variants, donors)
    while threads * engine.tile_bytes(tile, donors) > engine.job.budget.left:
        if tile.rows >= 2 * engine.good_rows and not engine.whole_rows:
            tile = Tile(tile.variants, (tile.rows + 1) // 2)
        elif tile.variants > 1:
            tile = Tile((tile.variants + 1) // 2, tile.rows)
        else:
            break
    return tile


def _with_width(values: Array, width: int) -> Array:
    """Engines differ in whether two classes have a probability each, or the second alone."""
    if values.shape[1] >= width:
        return values[:, -width:]
    return namespace(values).concatenate([1 - values, values], axis=1)
