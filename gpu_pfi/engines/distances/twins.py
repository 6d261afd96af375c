"""Twins: rows that are equal outside a feature, so that a shuffle of it can make them equal."""

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_device_of
from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.distances.points import PointsEngine

_ODD = np.uint64(0x9E3779B97F4A7C15)


def hashes(values: Array) -> Array:
    """uint64 (columns, rows), whose sum over some columns is equal in rows that agree in those."""
    xp = namespace(values)
    bits = xp.ascontiguousarray(values.T.astype(np.float64) + 0.0).view(np.uint64)  # No -0.0.
    bits += xp.arange(len(bits), dtype=np.uint64)[:, None] * _ODD
    for _ in range(2):
        bits ^= bits >> np.uint64(32)
        bits *= _ODD
    return bits ^ (bits >> np.uint64(32))


class Twins:
    """They are known by their values, since a tile may hold any rows. A false twin costs time."""

    def __init__(self, engine: PointsEngine, shared: dict[int, Array]) -> None:
        self._engine, self.shared = engine, shared
        """For each feature that has twins, the sorted hashes of their other columns."""

    @staticmethod
    def find(engine: PointsEngine, features: HostArray) -> "Twins | None":
        """None if they would not fit in memory."""
        xp, budget, n_rows = engine.device.xp, engine.job.budget, engine.job.table.n_rows
        if budget.fitting(8 * (len(features) + 4)) < n_rows:
            return None
        twins, keys = Twins(engine, {}), xp.empty((len(features), n_rows), np.uint64)
        for rows, values in engine.encoded.pieces():
            for part in blocks(len(values), budget.fitting(64 * engine.width)):
                own = hashes(values[part])
                whole = own.sum(axis=0)
                for slot, feature in enumerate(features.tolist()):
                    keys[slot, rows][part] = twins._outside(feature, own, whole)
        for feature, own in zip(features.tolist(), keys, strict=True):
            own.sort()
            if len(repeated := own[1:][own[1:] == own[:-1]]):
                twins.shared[feature] = xp.unique(repeated)
        return twins if budget.try_reserve(sum(s.nbytes for s in twins.shared.values())) else None

    def _outside(self, feature: int, own: Array, whole: Array) -> Array:
        return whole - own[to_device_of(self._engine.groups[feature], own)].sum(axis=0)

    def among(self, values: Array, features: list[int]) -> dict[int, Array]:
        """For those of the features that have any, whether each of these rows is one."""
        found: dict[int, Array] = {}
        if features := [feature for feature in features if feature in self.shared]:
            own = hashes(values)
            whole = own.sum(axis=0)
        for feature in features:
            keys, known = self._outside(feature, own, whole), self.shared[feature]
            found[feature] = known[namespace(keys).searchsorted(known[:-1], keys)] == keys
        return found
