"""An RBF machine's sums for a shuffled column, from a series in the change of its value.

In units where the kernel is exp(-|x - s|²), moving a column from u to v multiplies the kernel of
point s by exp(u² - v²) exp(2 (v - u) s). The power series of the second factor makes a row's sum a
polynomial in v - u, whose coefficients are the moments of s under the row's weighted kernels. One
matrix product gives those for all columns, and a variant then costs nothing for each point.

The bounds below keep each kernel within about 1e-12 of its value. Other variants are left undone.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.distances.points import PointsEngine
from gpu_pfi.engines.margins import STREAMING_THREADS
from gpu_pfi.models.forms import KernelMachine
from gpu_pfi.shuffles.donors import Variants

LARGEST_EXPONENT = 4.0
"""Of the second factor. Terms of the series cancel by up to exp(2 x 4), which is 3,000."""

TRUNCATION = 1e-14

LARGEST_VALUE = 10.0
"""Of u, and of v - u. A kernel that underflowed to 0 would have grown to no more than 1e-260."""

LARGEST_ROW_SQUARE = 1000.0
"""Distances come from expanded squares, whose rounding grows with a row's squared length."""

COLUMNS_AT_ONCE = 8
ROWS_AT_ONCE = {"cpu": 256, "gpu": 8192}
FEWEST_ROWS = 16

PRODUCT_NANOSECONDS, HORNER_NANOSECONDS, DIRECT_NANOSECONDS = 0.06, 2.0, 0.45
"""For a term and a point; for a term and a variant; and without the series, for a weighted sum's
point and variant. There a kernel itself costs as much as three sums."""

Expand = Callable[[Array, int, Array, Array, Array], None]
"""`expand(encoded rows, first row, donors, sums, done)` fills `sums[variant, output, row]`, and
sets `done[variant, row]`, where the series holds."""


class _Batch(NamedTuple):
    """The variants of a few columns, which share a matrix product."""

    n_terms: int
    columns: Array
    variants: Array

    slots: Array
    sources: Array
    """Each variant's position in `columns`, and its row of the donors."""

    settings: Array
    """(3, columns, 1): the points' middle, the factor to our units, and the largest change."""


def _n_terms(exponents: HostArray) -> HostArray:
    orders = np.arange(1, 64)
    remainders = np.cumprod(exponents[:, None] / orders, axis=1) * np.exp(exponents)[:, None]
    return np.asarray(1 + (remainders > TRUNCATION).sum(axis=1))


class Series:
    def __init__(self, engine: PointsEngine, form: KernelMachine) -> None:
        self._engine, self._blocks, put = engine, form.blocks, engine.device.put
        units, low, high = np.sqrt(form.scales), form.points.min(axis=0), form.points.max(axis=0)
        reaches = units * (high - low) / 2
        # A donor's value is seldom further off than the points' whole range.
        exponents = np.minimum(4.1 * reaches**2, LARGEST_EXPONENT)
        with np.errstate(invalid="ignore"):  # Where all points agree, any change is exact.
            largest = np.fmin(exponents / (2 * reaches), LARGEST_VALUE)
        self._settings = np.array([(low + high) / 2, units, largest])
        self._n_terms = _n_terms(exponents)

        n_sums, n_points = form.weights.shape
        cost = PRODUCT_NANOSECONDS * n_sums * n_points
        cost += HORNER_NANOSECONDS * engine.n_repeats * engine.n_outputs
        direct = DIRECT_NANOSECONDS * (n_sums + 3) * n_points * engine.n_changes
        usual_exponents = 2 * reaches * units * np.sqrt(2 * form.points.var(axis=0))
        self.columns = {
            feature: int(group[0])
            for feature, group in enumerate(engine.groups)
            if len(group) == 1
            and usual_exponents[group[0]] <= LARGEST_EXPONENT
            and self._n_terms[group[0]] * cost < direct[feature]
        }
        """The features that it serves, each with its column."""
        self._n_rows = self._reserve(form) if self.columns else 0
        if not self._n_rows:
            self.columns = {}
            return
        centres = np.median(form.points, axis=0)  # No outlier moves them.
        self._centres, self._scaling = put(centres), put(units)
        points = (form.points - centres) * units
        lengths = (points**2).sum(axis=1)
        self._factors = put(np.vstack([2 * points.T, -lengths, -np.ones(n_points)]))
        self._weights = put(form.weights)

    def _reserve(self, form: KernelMachine) -> int:
        """Returns how many rows it can work on at once; 0 if too few."""
        engine, (n_sums, n_points) = self._engine, form.weights.shape
        terms = COLUMNS_AT_ONCE * int(self._n_terms.max())
        each = n_points * (n_sums + 1) + terms * (engine.n_outputs + 2 * n_sums) + 4 * engine.width
        n_rows = min(ROWS_AT_ONCE[engine.device.kind], max(engine.job.table.n_rows, FEWEST_ROWS))
        threads = engine.job.n_jobs
        threads = threads if engine.device.kind == "cpu" else min(threads, STREAMING_THREADS)
        while n_rows >= FEWEST_ROWS:
            size = 8 * threads * (n_rows * each + terms * n_points) + 3 * form.points.nbytes
            if engine.job.budget.try_reserve(size):
                return n_rows
            n_rows //= 2
        return 0

    def expander(self, variants: Variants, sources: HostArray) -> Expand:
        served = [(self.columns[f], at) for f, at in variants.runs() if f in self.columns]
        served.sort(key=lambda each: self._n_terms[each[0]])
        batches = [self._batch(served[at], sources) for at in blocks(len(served), COLUMNS_AT_ONCE)]

        def expand(values: Array, first_row: int, donors: Array, sums: Array, done: Array) -> None:
            for rows in blocks(sums.shape[2], self._n_rows) if batches else ():
                own = values[first_row + rows.start : first_row + rows.stop].astype(np.float64)
                kernels, is_near = self._weighted_kernels(own)
                givers = donors if donors.shape[1] == 1 else donors[:, rows]
                for batch in batches:
                    given = values[givers[batch.sources], batch.columns[batch.slots][:, None]]
                    made, holds = self._sums(batch, kernels, own, given)
                    holds &= is_near
                    sums[batch.variants, :, rows] = made * holds[:, None]
                    done[batch.variants, rows] = holds

        return expand

    def _weighted_kernels(self, own: Array) -> tuple[Array, Array]:
        """(sums, rows, points), and whether they are accurate for each row."""
        engine, xp = self._engine, self._engine.device.xp
        rows = (own - self._centres) * self._scaling
        lengths = (rows * rows).sum(axis=1, keepdims=True)
        is_near = lengths <= LARGEST_ROW_SQUARE
        rows = xp.concatenate([rows, xp.ones(lengths.shape), lengths], axis=1) * is_near
        shape = len(self._weights), len(own), engine.n_points
        kernels = engine.workspace.array("kernels", shape[1:], np.float64)
        xp.exp(xp.matmul(rows, self._factors, out=kernels), out=kernels)
        weighted = engine.workspace.array("weighted kernels", shape, np.float64)
        return xp.multiply(kernels, self._weights[:, None], out=weighted), is_near[:, 0]

    def _batch(self, served: list[tuple[int, slice]], sources: HostArray) -> _Batch:
        columns = np.array([column for column, _ in served])
        variants = np.concatenate([np.arange(at.start, at.stop) for _, at in served])
        slots = np.repeat(np.arange(len(served)), [at.stop - at.start for _, at in served])
        arrays = columns, variants, slots, sources[variants], self._settings[:, columns, None]
        return _Batch(int(self._n_terms[columns].max()), *map(self._engine.device.put, arrays))

    def _moments(self, batch: _Batch, kernels: Array) -> Array:
        """(terms, columns, outputs, rows), each over its order's factorial."""
        engine, xp, (middles, units, _) = self._engine, self._engine.device.xp, batch.settings
        points = (engine.points[batch.columns] - middles) * units
        powers = engine.workspace.array("powers", (batch.n_terms, *points.shape), np.float64)
        powers[0] = 1
        for order in range(1, batch.n_terms):
            xp.multiply(powers[order - 1], points * (2 / order), out=powers[order])
        powers, (n_sums, n_rows, _) = powers.reshape(-1, engine.n_points), kernels.shape
        kernels = kernels.reshape(-1, engine.n_points)
        moments = xp.zeros((len(powers), engine.n_outputs, n_rows))
        for block, outputs in self._blocks:
            some = powers[:, block] @ kernels[:, block].T
            moments[:, outputs] += some.reshape(-1, n_sums, n_rows)
        return moments.reshape(batch.n_terms, -1, engine.n_outputs, n_rows)

    def _sums(self, batch: _Batch, kernels: Array, own: Array, given: Array) -> tuple[Array, Array]:
        """(variants, outputs, rows), which are finite; and where they hold."""
        xp, slots = self._engine.device.xp, batch.slots
        old, (middles, units, largest) = own.T[batch.columns[slots]], batch.settings[:, slots]
        changes, old = (given - old) * units, (old - middles) * units
        holds = (abs(changes) <= largest) & (abs(old) <= LARGEST_VALUE)
        changes *= holds
        moments = self._moments(batch, kernels)
        sums = moments[-1][slots]
        for order in range(batch.n_terms - 2, -1, -1):
            sums *= changes[:, None]
            sums += moments[order][slots]
        sums *= xp.exp(-changes * (2 * old + changes))[:, None]
        return sums, holds
