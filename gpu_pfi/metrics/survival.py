"""Harrell's C-index, and the forms in which y gives censored times."""

from typing import final

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, drop_last_bits, to_host
from gpu_pfi.data.targets import Targets, Unscorable
from gpu_pfi.metrics.base import Definition, Distances, RowLosses, Unsuited, WholeScorer
from gpu_pfi.models import Output
from gpu_pfi_kernels.concordance import Partners, weigh_lower_partners

DROPPED_BITS = 16
"""Of a float64 prediction. Equal hazards that were summed in another order differ in the last few,
and scikit-survival too counts them as tied."""


def times_and_events(targets: Targets) -> tuple[HostArray, HostArray]:
    """Each row's time, and whether that is the time of its event rather than of censoring."""
    y = targets.row_data.y
    if y.dtype.names and y.shape[1] == 1 and all(y.dtype[n].kind in "biuf" for n in y.dtype.names):
        # A field of booleans is the event, whatever the times are.
        names = sorted(y.dtype.names, key=lambda name: y.dtype[name].kind == "b")
        columns = np.array([y[name][:, 0] for name in names], np.float64)
    else:
        columns = to_host(targets.truth)
    if len(columns) == 1:
        return abs(columns[0]), columns[0] > 0
    if len(columns) == 2 and np.isfinite(columns).all():
        for times, events in columns, columns[::-1]:
            if np.isin(events, (0, 1)).all():
                return times, events == 1
        lower, upper = columns
        if ((upper == lower) | (upper == -1)).all():  # as CatBoost's SurvivalAft takes them
            return lower, upper == lower
    raise Unsuited(
        "y must give each row's time, and whether it was censored then, for metric 'c_index'. "
        "Pass columns of (time, event), with 1 for an event and 0 for censoring; times that are "
        "negative where censored; or scikit-survival's array."
    )


@final
class Concordance(WholeScorer, RowLosses):
    """Of the pairs in which one row outlived the other's event, the share that the model orders so.

    A row that was censored at the very time of an event outlived it. Tied predictions count half,
    and a pair's weight is the product of its rows'. The `setting` says what the model predicts.

    A row's loss is the weight of its partners in discordant pairs. As with AUC, the losses are
    scaled so that their mean is twice 1 - C.
    """

    # The predictions rounded, their order, their sorted copy, and two weights of partners.
    bytes_per_prediction = 48
    has_alternatives = False
    largest_loss = 1.0
    pairwise = True

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        if targets.row_data.n_stand_ins:
            return  # On a cluster, only a scorer that has all rows is asked for scores.
        times, events = times_and_events(targets)
        distinct = np.unique(times[events])
        # How many of the events' distinct times each row outlived, and how many it did not.
        passed = np.searchsorted(distinct, times, "right") - events
        left, size = len(distinct) - passed, len(distinct) + 1
        weights = to_host(targets.weights) if len(targets.weights) else np.ones(len(times))
        put = self.device.put

        def partners(nodes: HostArray, reach: HostArray) -> tuple[Partners, HostArray]:
            """With the weight of all of each row's partners."""
            totals = np.bincount(nodes, weights, size).cumsum()[reach]
            return Partners(put(nodes, np.int32), put(reach, np.int32), targets.weights), totals

        self._survivors, later = partners(left + 1, left * events)
        self._events, earlier = partners(np.where(events, passed + 1, size), passed)
        pairs = float((weights * later).sum())
        if not pairs:
            raise Unscorable(
                f"metric {definition.name!r} needs a row that outlived another's event, and y has "
                f"no such pair among its {events.sum():,} events. Pass more rows. In one column of "
                "times, those of events are positive."
            )
        self._scale = targets.total_weight / pairs
        self._later, self.rare = put(later), put(events)
        self.centre = put((later + earlier) * self._scale)
        self._tree_shape = self.device.lanes(weigh_lower_partners), size
        self.resident_bytes = 80 * targets.n_rows  # Finding the partners takes more than they do.
        self.bytes_per_variant = 8 * self._tree_shape[0] * size

    def scores(self, predictions: Array) -> Array:
        concordant = self._lower(self._survivors, *self._sorted(predictions))
        return self.targets.mean(concordant) * self._scale

    def distances(self, predictions: Array, rows: slice) -> Distances:
        ranked = self._sorted(predictions)
        lost = self._lower(self._events, *ranked)
        lost -= self._lower(self._survivors, *ranked)
        lost += self._later
        lost *= self._scale
        return Distances(lost[:, None], self.device.xp.zeros((1, lost.shape[1])), squared=False)

    def mean_change(self, weighted_mean: float) -> float:
        return weighted_mean / 2

    def _sorted(self, predictions: Array) -> tuple[Array, Array]:
        """Each variant's risks in ascending order, and the rows in that order."""
        device, values = self.device, self.one_score(predictions)
        risks = values if self.definition.setting == "risk" else -values
        if risks.dtype == np.float64:
            risks = risks.copy()
            drop_last_bits(risks, DROPPED_BITS)
        orders = device.put(device.xp.argsort(risks, axis=1))
        return device.put(device.xp.take_along_axis(risks, orders, axis=1)), orders

    def _lower(self, partners: Partners, risks: Array, orders: Array) -> Array:
        device, lower = self.device, self.device.xp.empty(risks.shape)
        trees = device.xp.empty((device.teams(weigh_lower_partners, len(risks)), *self._tree_shape))
        device.run(weigh_lower_partners, len(risks), risks, orders, partners, trees, lower)
        return lower
