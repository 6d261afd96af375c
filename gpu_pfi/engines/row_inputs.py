"""Calling a model on rows that each bring something beside X: an offset, or the trees to ask."""

from collections.abc import Callable

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.engines.agreement import agree
from gpu_pfi.engines.base import Job, Predictions, comparable, with_scores
from gpu_pfi.engines.margins import outputs_of
from gpu_pfi.models import Model, Output
from gpu_pfi.models.bags import as_bag
from gpu_pfi.models.offsets import as_booster, refusal


def predicting(job: Job, model: Model) -> tuple[Callable[..., Predictions], HostArray | None]:
    """A function of `(X, outputs)`, and None; or one that also takes X's rows of an array."""
    if job.unseen is not None:
        return as_bag(model).predict, job.unseen
    if job.offset is not None:
        return WithOffset(model), to_host(job.offset)
    return model.predict, None


class WithOffset:
    """Only XGBoost predicts with an offset, so the link is ours. The first call checks that it
    turns the model's own margins into its own predictions."""

    def __init__(self, model: Model) -> None:
        self._booster, self._checked = as_booster(model), False

    def __call__(self, X: object, outputs: frozenset[Output], offset: HostArray) -> Predictions:
        X = self._booster.transform(X)
        if not self._checked:
            self._check_link(X, with_scores(outputs, self._booster.last))
        return self._predict(X, outputs, offset)

    def _predict(
        self, X: object, outputs: frozenset[Output], offset: HostArray | None
    ) -> Predictions:
        booster = self._booster
        margins = to_host(booster.margins(X, offset)).reshape(-1, booster.n_outputs)
        with np.errstate(over="ignore", invalid="ignore"):  # The caller reports what is not finite.
            made = outputs_of(margins.T[None].astype(booster.head.dtype), booster.head, outputs)
        return {output: values[0].T for output, values in made.items()}

    def _check_link(self, X: object, outputs: frozenset[Output]) -> None:
        last, outputs = self._booster.last, outputs - {"label"} or outputs
        if not outputs <= last.outputs:
            raise refusal("its last step does not give the output that the metric needs")
        theirs, ours = last.predict(X, outputs), self._predict(X, outputs, None)
        for output in outputs:
            if not agree(*comparable(output, to_host(theirs[output]), ours[output]), by_size=True):
                raise refusal(f"its {output} output is not a known function of its margins")
        self._checked = True
