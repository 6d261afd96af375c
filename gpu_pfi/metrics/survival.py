"""Harrell's C-index, and the forms in which y gives censored times."""

from typing import final

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.data.targets import Targets, Unscorable
from gpu_pfi.metrics.base import Definition, Unsuited, WholeScorer
from gpu_pfi.models import Output
from gpu_pfi_kernels.concordance import Lives, sum_concordant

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
class Concordance(WholeScorer):
    """Of the pairs in which one row outlived the other's event, the share that the model orders so.

    A row that was censored at the very time of an event outlived it. Tied predictions count half,
    and a pair's weight is the product of its rows'. The `setting` says what the model predicts.
    """

    # The predictions with their sign, those rounded, their order, and their sorted copy.
    bytes_per_prediction = 32
    has_alternatives = False

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        if targets.row_data.n_stand_ins:
            return  # On a cluster, only a scorer that has all rows is asked for scores.
        times, events = times_and_events(targets)
        distinct = np.unique(times[events])
        slots = len(distinct) - np.searchsorted(distinct, times, "right") + events
        weights = to_host(targets.weights) if len(targets.weights) else np.ones(len(times))
        through = np.bincount(slots, weights).cumsum()
        self._pairs = float((weights[events] * through[slots[events] - 1]).sum())
        if not self._pairs:
            raise Unscorable(
                f"metric {definition.name!r} needs a row that outlived another's event, and y has "
                f"no such pair among its {events.sum():,} events. Pass more rows. In one column of "
                "times, those of events are positive."
            )
        put = self.device.put
        self._lives = Lives(put(slots, np.int32), put(events), targets.weights)
        self._tree_shape = self.device.lanes(sum_concordant), len(distinct) + 2
        self.resident_bytes = 48 * targets.n_rows  # Finding the slots takes more than they do.
        self.bytes_per_variant = 8 * self._tree_shape[0] * (self._tree_shape[1] + 1)

    def scores(self, predictions: Array) -> Array:
        device, xp, values = self.device, self.device.xp, self.one_score(predictions)
        risks = values if self.definition.setting == "risk" else -values
        if risks.dtype == np.float64:
            bits = risks.view(np.int64) + (1 << (DROPPED_BITS - 1))
            bits &= -1 << DROPPED_BITS
            risks = bits.view(np.float64)
        orders = device.put(xp.argsort(risks, axis=1))
        risks = device.put(xp.take_along_axis(risks, orders, axis=1))
        trees = xp.empty((device.teams(sum_concordant, len(risks)), *self._tree_shape))
        partial = xp.empty((len(risks), self._tree_shape[0]))
        device.run(sum_concordant, len(risks), risks, orders, self._lives, trees, partial)
        return partial.sum(axis=1) / self._pairs
