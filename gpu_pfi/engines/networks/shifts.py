"""Three ways from the first layer's own output to the margins of shuffled rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device, Workspace
from gpu_pfi.backend.threads import blocks
from gpu_pfi.models.perceptrons import PASS, Chain, Later, relu
from gpu_pfi.shuffles.donors import BASELINE, Variants
from gpu_pfi_kernels.networks import FLIPS, ROWS, Rows, Scratch, last_layer, second_layer

Shift: TypeAlias = Callable[[Rows, Array, Workspace], None]
"""Writes some variants' margins for a block of a tile's rows, into the tile's margins."""

MOST_FUSED_OUTPUTS = 8
"""`last_layer` moves the units again for each output, so a matrix product wins beyond these."""

FEWEST_REPEATS = 3
"""For `second_layer`. A feature's slopes cost as much as one repeat's whole layer."""

REPEATS_AT_ONCE = 16


class Way(ABC):
    """`columns` has each feature's rows of `weights`, which are the first layer's on the device."""

    name: str

    def __init__(self, weights: Array, columns: Sequence[HostArray]) -> None:
        self.weights, self.columns = weights, columns

    @abstractmethod
    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        """For the variants in `runs`, each of which is one feature's."""

    def _column(self, feature: int) -> int:
        return -1 if feature == BASELINE else int(self.columns[feature][0])


class Arrays(Way):
    """Any later layers and any groups of columns, on either device."""

    name = "layers"

    def __init__(
        self, weights: Array, columns: Sequence[HostArray], later: Later, device: Device, batch: int
    ) -> None:
        """The later layers get `batch` rows at once, or one variant's."""
        super().__init__(weights, columns)
        self._later, self._device, self.batch = later, device, batch

    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        put, xp, parts = self._device.put, self._device.xp, []

        def columns_of(run: slice) -> HostArray:
            feature = variants.feature[run.start]
            return np.empty(0, np.intp) if feature == BASELINE else self.columns[feature]

        def width_of(run: slice) -> int:
            return len(columns_of(run))

        # Variants with equally many columns go through the layers together.
        for _, some in groupby(sorted(runs, key=width_of), width_of):
            alike = list(some)
            at = np.concatenate([np.arange(run.start, run.stop) for run in alike])
            counts = [run.stop - run.start for run in alike]
            columns = np.repeat([columns_of(run) for run in alike], counts, axis=0)
            parts.append((put(at), put(sources[at]), put(columns)))

        def shift(rows: Rows, margins: Array, workspace: Workspace) -> None:
            own, (n_rows, n_units) = rows.own, rows.own.shape
            among = slice(rows.place, rows.place + n_rows)
            donors = rows.donors[:, among] if rows.donors.shape[1] > 1 else rows.donors
            receivers = xp.arange(rows.first_row, rows.first_row + n_rows)[None, :, None]
            for at, source, columns in parts:
                for part in blocks(len(at), max(self.batch // n_rows, 1)):
                    chosen = columns[part]
                    if chosen.shape[1]:
                        given = rows.values[donors[source[part]][:, :, None], chosen[:, None]]
                        kept = rows.values[receivers, chosen[:, None]]
                        changes = xp.subtract(given, kept, dtype=own.dtype)
                        weights = self.weights[chosen]
                    else:
                        changes, weights = (
                            xp.zeros((1, n_rows, 1), own.dtype),
                            self.weights[None, :1],
                        )
                    scratch = workspace.array("units", (len(chosen), n_rows, n_units), own.dtype)
                    made = self._later.shifted(own, changes, weights, scratch)
                    margins[at[part], :, among] = made.reshape(len(chosen), n_rows, -1).swapaxes(
                        1, 2
                    )

        return shift


class Fused(Way):
    """A kernel for features of one column."""

    width = 0
    """The values that it holds for each row of a block."""

    @abstractmethod
    def work(self, n_repeats: int) -> float:
        """What a prediction costs, in multiply-adds."""


class LastLayer(Fused):
    """One hidden layer of ReLU units, and few outputs."""

    name = "last layer"

    def __init__(self, weights: Array, columns: Sequence[HostArray], chain: Chain) -> None:
        super().__init__(weights, columns)
        _, last, self._bias = chain.layers[0]
        self._last = np.ascontiguousarray(last.T)

    def work(self, n_repeats: int) -> float:
        return 3.0 * self._last.size

    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        at = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        columns = [self._column(variants.feature[run.start]) for run in runs]
        counts = [run.stop - run.start for run in runs]
        table = np.column_stack([at, np.repeat(columns, counts), sources[at]]).astype(np.int32)

        def shift(rows: Rows, margins: Array, workspace: Workspace) -> None:
            changes = np.empty(ROWS, self.weights.dtype)
            last_layer(rows, self.weights, table, self._last, self._bias, changes, margins)

        return shift


class SecondLayer(Fused):
    """ReLU units before a wide layer. A feature's repeats move a row along one line, so they share
    that layer's product, and correct it for the few units that change sign."""

    name = "sign changes"

    def __init__(self, weights: Array, columns: Sequence[HostArray], chain: Chain) -> None:
        super().__init__(weights, columns)
        self._second, *rest = chain.layers
        self._rest = Chain(tuple(rest))
        is_fused = len(rest) == 1 and rest[0].activation is relu and len(rest[0].bias) == 1
        self._last = rest[0].weights.ravel() if is_fused else np.empty(0, weights.dtype)
        each = 2 if is_fused else 1 + len(self._second.bias) + self._rest.width
        self.width = 2 * sum(self._second.weights.shape) + REPEATS_AT_ONCE * each

    def work(self, n_repeats: int) -> float:
        n_units, width = self._second.weights.shape
        # A unit changes sign in about 0.4 / sqrt(columns) of the variants, at a third of the speed.
        flips = 3 * (0.4 * n_units / len(self.weights) ** 0.5 + FLIPS)
        rest = 0 if len(self._last) else self._rest.work
        return float(n_units * (width + 2 * PASS) / n_repeats + flips * (width + 2 * PASS) + rest)

    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        _, second, bias = self._second
        (n_units, width), dtype = second.shape, second.dtype
        columns = [self._column(variants.feature[run.start]) for run in runs]

        def shift(rows: Rows, margins: Array, workspace: Workspace) -> None:
            n_rows = len(rows.own)
            is_on = workspace.array("is on", rows.own.shape, dtype)
            rates = workspace.array("rates", rows.own.shape, dtype)
            start, slope = workspace.array("lines", (2, n_rows, width), dtype)
            shape = REPEATS_AT_ONCE, n_rows, 1 if len(self._last) else width
            out = workspace.array("second layer", shape, dtype)
            scratch = _scratch(n_rows, n_units, width, dtype)
            np.greater(rows.own, 0, out=is_on)
            np.matmul(np.maximum(rows.own, 0, out=rates), second, out=start)
            start += bias
            for run, column in zip(runs, columns, strict=True):
                weights = self.weights[column]
                np.matmul(np.multiply(is_on, weights, out=rates), second, out=slope)
                for at in blocks(run.stop, REPEATS_AT_ONCE, run.start):
                    made = out[: at.stop - at.start]
                    lines = second, start, slope, self._last
                    second_layer(rows, column, weights, sources[at], *lines, scratch, made)
                    if len(self._last):
                        made += self._rest.layers[0].bias
                    else:
                        made = self._rest(made.reshape(-1, width)).reshape(len(made), n_rows, -1)
                    margins[at, :, rows.place : rows.place + n_rows] = made.swapaxes(1, 2)

        return shift


def _scratch(n_rows: int, n_units: int, width: int, dtype: Any) -> Scratch:
    candidates, flipped = np.empty((2, n_units + FLIPS), np.uint32)
    changes, floats = np.empty((REPEATS_AT_ONCE, n_rows), dtype), np.empty((3, len(flipped)), dtype)
    flags = np.empty(n_units, np.uint8)
    return Scratch(changes, flags, candidates, flipped, floats, np.empty(width, dtype))


def fused_way(
    weights: Array, columns: Sequence[HostArray], later: Later, n_repeats: int
) -> Fused | None:
    """The CPU's kernel for these layers, if one serves them."""
    if not isinstance(later, Chain) or not later.layers or later.layers[0].activation is not relu:
        return None
    if len(later.layers) == 1 and len(later.layers[0].bias) <= MOST_FUSED_OUTPUTS:
        return LastLayer(weights, columns, later)
    return SecondLayer(weights, columns, later) if n_repeats >= FEWEST_REPEATS else None
