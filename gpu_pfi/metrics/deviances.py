"""The losses of models of counts, amounts and quantiles."""

from typing import final

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.data.targets import Targets
from gpu_pfi.errors import NotFinite
from gpu_pfi.metrics.base import Definition, Unsuited
from gpu_pfi.metrics.losses import LossFunction
from gpu_pfi.models import Output


def _over_targets(losses: Array) -> Array:
    return losses[:, 0] if losses.shape[1] == 1 else losses.mean(axis=1)


@final
class Deviance(LossFunction):
    """Tweedie's deviance, whose power is the definition's `setting`."""

    bytes_per_prediction = 32

    def __init__(self, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self._power = float(definition.setting)
        n_rows = targets.n_rows - targets.row_data.n_stand_ins
        if self._power < 1 or not n_rows:
            return
        least = float(targets.truth[:, :n_rows].min())
        if least < 0 or (least == 0 and self._power >= 2):
            needed = "above 0" if self._power >= 2 else "of 0 or more"
            other = '"tweedie@1.5", which allows zeros' if least == 0 else '"mse"'
            raise Unsuited(
                f"y holds {least:g}, but metric {definition.name!r} needs values {needed}. Correct "
                f"or drop such rows, or use a metric such as {other}."
            )

    def losses(self, predictions: Array, truth: Array) -> Array:
        with np.errstate(all="ignore"):
            losses = _over_targets(self._halves(predictions.astype(np.float64), truth))
        losses *= 2
        return losses

    def _halves(self, means: Array, y: Array) -> Array:
        """Half of each deviance. A mean outside the domain makes it NaN or infinite."""
        xp, power = self.device.xp, self._power
        if power == 0:
            return (means - y) ** 2 / 2
        if power == 1:
            halves = xp.where(y > 0, y, 1.0) / means
            xp.log(halves, out=halves)
            halves *= y
            means -= y
            halves += means
            return halves
        if power == 2:
            ratios = xp.divide(y, means, out=means)
            return ratios - 1 - xp.log(ratios)
        halves = xp.log(xp.where(means > 0, means, np.nan) if power < 0 else means)
        halves *= 1 - power
        xp.exp(halves, out=halves)
        means /= 2 - power
        means -= y / (1 - power)
        halves *= means
        halves += xp.maximum(y, 0) ** (2 - power) / ((1 - power) * (2 - power))
        return halves

    def finish(self, sums: HostArray) -> HostArray:
        if not np.isfinite(sums).all():
            raise NotFinite(
                f"metric {self.definition.name!r} needs finite predictions above 0, but model "
                "predicts others for some rows, as they are or shuffled. Use a model with a log "
                'link, or a metric such as "mse".'
            )
        return super().finish(sums)


@final
class Pinball(LossFunction):
    """The loss that a quantile minimises, whose level is the definition's `setting`."""

    bytes_per_prediction = 24

    def losses(self, predictions: Array, truth: Array) -> Array:
        level, shortfalls = self.definition.setting, truth - predictions
        losses = shortfalls * level
        shortfalls *= level - 1
        return _over_targets(self.device.xp.maximum(losses, shortfalls, out=losses))
