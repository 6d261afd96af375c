"""`TransformedTargetRegressor`: a regressor's predictions through an inverse transform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray, namespace
from gpu_pfi.engines.base import Predictions
from gpu_pfi.engines.composed import parts as p
from gpu_pfi.models.recognition import exact_class, is_elementwise, is_plain, parts_of

_ON_BOTH_DEVICES = np.exp, np.expm1, np.square, np.sqrt, np.log, np.log1p, np.tanh

LEAST_JUMP = 1e-3
"""As a share of the predictions' range. A smaller step may be a steep slope."""


def transformed_target(model: Any, outputs: p.Outputs) -> p.Composition:
    transformer, parts = model.transformer_, [p.part("regressor_", model.regressor_, outputs)]
    known, restore = all(map(is_plain, parts_of(transformer))), transformer.inverse_transform
    if exact_class(transformer) == "FunctionTransformer":
        inverse = transformer.inverse_func
        known = inverse is None or (is_elementwise(inverse) and not transformer.inv_kw_args)
        if inverse is None:
            return p.Composition(parts, None)
        if known and inverse in _ON_BOTH_DEVICES:

            def apply(answers: list[Predictions]) -> p.Combined:
                values = answers[0]["value"]
                function = getattr(namespace(values), inverse.__name__)
                return p.Combined({"value": (_expm1 if function is np.expm1 else function)(values)})

            return p.Composition(parts, apply)
        # The transformer's check of its input takes longer than most functions do.
        restore = partial(inverse, **transformer.inv_kw_args or {})

    inverse_call = _Inverse(restore)
    return p.Composition(parts, inverse_call, calls=True, known=known, literal=inverse_call.literal)


class _Inverse:
    """A function with levels, such as `floor`, jumps between them. A mean of leaves often lies on
    such a jump, so the function is also given values on either side of each."""

    def __init__(self, restore: Callable[[HostArray], Any]) -> None:
        self._restore = restore
        self._has_levels: bool | None = None
        """It is found in the first call, which the check makes."""

    def literal(self, answers: list[Predictions]) -> p.Combined:
        values = answers[0]["value"]
        return p.Combined({"value": p.as_tile(self._restored(p.as_rows(values).copy()), values)})

    def __call__(self, answers: list[Predictions]) -> p.Combined:
        combined, values = self.literal(answers), answers[0]["value"]
        if self._has_levels is False:
            return combined
        rows = p.as_rows(values)
        reach = p.REACH * np.maximum(abs(rows), abs(rows).mean(axis=0))
        with np.errstate(all="ignore"):
            below, above = self._restored(rows - reach), self._restored(rows + reach)
            jumps = abs(above - below) > LEAST_JUMP * np.ptp(above, axis=0)
        if self._has_levels is None:
            self._has_levels = bool((above == below).any())
        if not self._has_levels:
            return combined
        return combined._replace(unsure=p.as_tile(jumps.any(axis=1), values))

    def _restored(self, rows: HostArray) -> HostArray:
        made = np.asarray(self._restore(rows)).reshape(len(rows), -1)
        return made.astype(np.result_type(made.dtype, np.float32), copy=False)


def _expm1(values: HostArray) -> HostArray:
    """NumPy's own takes up to eight times as long, which only values near 0 have need of."""
    near_zero = np.flatnonzero(abs(values) < 1 / 16)
    if len(near_zero) > values.size // 4:
        return np.asarray(np.expm1(values))
    made: HostArray = np.exp(values)
    made -= 1
    made.put(near_zero, np.expm1(values.take(near_zero)))
    return made
