"""A linear model's summed losses, made without its shuffled margins."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, to_host
from gpu_pfi.backend.threads import blocks, in_order
from gpu_pfi.data.partition import Partition
from gpu_pfi.data.targets import Loss, Targets
from gpu_pfi.engines.base import Expected, Job
from gpu_pfi.shuffles.donors import SharedDonors
from gpu_pfi_kernels.linear import FUSED_ROWS, Terms, sum_linear_errors

VALUES_AT_ONCE = {"cpu": 1 << 23, "gpu": 1 << 32}
"""In one launch: a few milliseconds of work, so that threads share it evenly."""


def sum_squared_errors(
    job: Job, values: Array, terms: Terms, single: bool, targets: Targets, donors: SharedDonors,
    rows: slice, n_threads: int,
) -> tuple[HostArray, HostArray] | None:  # fmt: skip
    """The baseline's sums, and their changes shaped (columns, repeats, targets).

    `single` rounds margins to float32. Returns None if the sums do not fit in memory.
    """
    device, xp, width = job.device, job.device.xp, values.shape[1]
    repeats, bases = np.arange(donors.n_repeats), terms.base.tolist()
    n_rows = rows.stop - rows.start
    size = min(max(VALUES_AT_ONCE[device.kind] // (len(repeats) * width), FUSED_ROWS), n_rows)
    most_teams = device.teams(sum_linear_errors, math.ceil(size / FUSED_ROWS))
    in_a_task = (most_teams + 4 * len(bases)) * len(repeats) * width + (len(repeats) + 5) * size
    if 8 * in_a_task * (2 * job.n_jobs + 1) > job.budget.left:
        return None

    def add_up(part: slice) -> tuple[Array, Array]:
        count, table = part.stop - part.start, donors.table(repeats, part)
        teams = device.teams(sum_linear_errors, math.ceil(count / FUSED_ROWS))
        own, losses, changes = xp.zeros((2, count)), [], []
        for output, base in enumerate(bases):
            sums = xp.zeros((teams, len(repeats), width))
            model = values, terms.weights[output], base, single
            data = targets.truth[output], targets.weights, part.start, table
            device.run(sum_linear_errors, teams, *model, *data, own, sums)
            weights = targets.weights[part] if len(targets.weights) else 1
            losses.append((own[1] * weights).sum())
            changes.append(sums.sum(axis=0).T)
        return xp.stack(losses), xp.stack(changes, axis=-1)

    parts = blocks(rows.stop, size, rows.start)
    baseline = changes = xp.zeros(())
    for losses, more in in_order(add_up, parts, device, n_threads if parts[1:] else 0):
        baseline, changes = baseline + losses, changes + more
    return to_host(baseline), to_host(changes)


class AdditiveClosedForm:
    """With a donor, a row's error is its error without the feature plus the donor's contribution.
    So the mean over donors needs only their moments, or their order."""

    def __init__(
        self, contributions: Callable[[int | None], Array], strata: Partition | None
    ) -> None:
        self.contributions, self._strata = contributions, strata

    @cached_property
    def margins(self) -> Array:
        """They take a pass over all rows, which asking whether there is a closed form must not."""
        return self.contributions(None)

    def expected(
        self, loss: Loss, targets: Targets, feature: int, donors: Array | None, by_row: bool
    ) -> Expected:
        own = self.contributions(feature)
        xp, n_rows = namespace(own), own.shape[1]
        donors = own if donors is None else donors
        weights = targets.weights[:n_rows] if len(targets.weights) else xp.ones(n_rows)
        errors = self.margins - targets.truth[:, :n_rows]
        before, rest = errors**2 if loss == "squared" else abs(errors), errors - own
        strata, donated = self._strata, None
        if strata is None:
            after = _mean_losses(loss, rest, donors, xp.ones(donors.shape[1]))
        else:
            after = _losses_within(loss, rest, own, xp.ones(n_rows), strata)
        if by_row and strata is not None:
            lost = before.mean(axis=0) * weights
            donated = _losses_within(loss, own, rest, weights, strata).mean(axis=0)
            donated -= strata.without_own(strata.sums(lost)[strata.labels], lost)
        elif by_row:
            given = _mean_losses(loss, own, rest, weights) * weights.sum()
            donated = (given.mean(axis=0) - (before * weights).sum(axis=1).mean()) / n_rows
        return Expected(
            to_host((after * weights).sum(axis=1)), (after - before).mean(axis=0), donated
        )


def _mean_losses(loss: Loss, own: Array, others: Array, weights: Array) -> Array:
    """For each of `own`, the weighted mean over `others` of the loss of their sum; by target."""
    xp, shares = namespace(own), weights / weights.sum()
    centres = (others * shares).sum(axis=1, keepdims=True)
    own, others = own + centres, others - centres
    if loss == "squared":
        return own**2 + (others**2 * shares).sum(axis=1, keepdims=True)
    zero = xp.zeros(1)
    for mine, theirs in zip(own, others, strict=True):
        # The others that make the sum negative count with the opposite sign.
        order = xp.argsort(theirs)
        negative = xp.searchsorted(theirs[order], -mine)
        share = xp.concatenate([zero, shares[order].cumsum()])[negative]
        moment = xp.concatenate([zero, (theirs * shares)[order].cumsum()])[negative]
        mine[...] = mine * (1 - 2 * share) - 2 * moment
    return own


def _losses_within(
    loss: Loss, own: Array, others: Array, weights: Array, strata: Partition
) -> Array:
    """For each of `own`, the mean over the other rows of its stratum of their weight times the
    loss of the sum with their `others`; by target."""
    xp, labels, totals = namespace(own), strata.labels, strata.sums(weights)
    means, zeros, weight = xp.empty(own.shape), xp.zeros(len(labels)), totals[labels]
    for target, (mine, theirs) in enumerate(zip(own, others, strict=True)):
        centres = (strata.sums(theirs * weights) / xp.where(totals > 0, totals, 1))[labels]
        mine, theirs = mine + centres, theirs - centres
        if loss == "squared":
            itself = (mine + theirs) ** 2
            summed = weight * mine**2 + strata.sums(weights * theirs**2)[labels]
        else:
            # One order holds each stratum's others, and the points below which a sum is negative.
            itself, values = abs(mine + theirs), xp.concatenate([theirs, -mine])
            order = xp.lexsort(xp.stack([values, xp.concatenate([labels, labels])]))
            places = xp.argsort(order)[len(labels) :]
            below, moment = (
                xp.concatenate([each, zeros])[order].cumsum()[places]
                for each in (weights, weights * theirs)
            )
            below -= (totals.cumsum() - totals)[labels]  # The earlier strata's moments are 0.
            summed = mine * (weight - 2 * below) - 2 * moment
        means[target] = strata.without_own(summed, weights * itself)
    return means
