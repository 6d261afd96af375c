"""Running a stretch of a recorded graph again, on other rows."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array
from gpu_pfi.data.conversion import as_array
from gpu_pfi.models.adapters.tensors import as_tensor
from gpu_pfi.models.graphs.chains import dense_layer
from gpu_pfi.models.graphs.fusing import MATRIX_PRODUCTS, fused
from gpu_pfi.models.graphs.operators import PRODUCTS, RESHAPES
from gpu_pfi.models.graphs.recording import Graph, Step
from gpu_pfi.models.perceptrons import PASS, Layer


class Replay:
    """The steps that lead from some tensors of a graph to another, and read no earlier one."""

    def __init__(
        self, graph: Graph, steps: Sequence[Step], starts: Sequence[int], end: int
    ) -> None:
        self._steps, self._end = steps, end
        self._dtypes = {number: graph.tensors[number].dtype for number in starts}
        self.writes = any(step.call.writes for step in steps)
        self._last_use = {n: at for at, step in enumerate(steps) for n in step.call.slots()}
        self.work = self.width = 0
        for call, results in steps:
            made = sum(graph.sources[number].numel() for number in results)
            if call.name in PRODUCTS:
                self.work += call.arguments[PRODUCTS[call.name] + 1].numel()
            if call.name not in RESHAPES:
                self.work, self.width = self.work + PASS * made, self.width + made

    def __call__(self, given: Sequence[Any]) -> Any:
        starts = zip(self._dtypes.items(), given, strict=True)
        tensors = {number: tensor.to(dtype) for (number, dtype), tensor in starts}
        for at, (call, results) in enumerate(self._steps):
            tensors.update(zip(results, call.run(tensors), strict=True))
            for number in set(call.slots()) - {self._end}:
                if self._last_use[number] == at:
                    del tensors[number]
        return tensors[self._end]


class ReplayedLayers:
    """A network's later layers, which torch runs on the module's own device."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        """The first of the steps is the first layer."""
        self.own_work = Replay(graph, steps[1:], steps[0].results, graph.output).work
        first, *later = fused(graph, steps)
        self.first, starts = dense_layer(first.call), list(first.results)
        """With the units of a product that follows it at once, as in a residual block."""
        if later and later[0].call.name in MATRIX_PRODUCTS and later[0].call.slots() == starts:
            second, (activation, weights, bias) = dense_layer(later[0].call), self.first
            weights = np.hstack([weights, weights @ second.weights])
            bias = np.append(bias, bias @ second.weights + second.bias)
            self.first, starts = Layer(activation, weights, bias), [*starts, *later.pop(0).results]
        self._widths = [graph.tensors[number].shape[1] for number in starts]
        self._replay = Replay(graph, later, starts, graph.output)
        self.work, self.width = self._replay.work, self._replay.width

    def shifted(self, own: Array, changes: Array, weights: Array, scratch: Array) -> Array:
        # torch makes the shift too, so that all its threads share that.
        torch = sys.modules["torch"]
        own, changes, weights, scratch = map(as_tensor, (own, changes, weights, scratch))
        add_product = torch.addcmul if changes.shape[2] == 1 else torch.baddbmm
        units = add_product(own, changes, weights, out=scratch).flatten(0, 1)
        return as_array(self._replay(units.split(self._widths, 1)).reshape(len(units), -1))
