"""Importance during LightGBM's training."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np
import psutil

from gpu_pfi.integrations import installed_by
from gpu_pfi.integrations.callback import OnResult, Recorder, checked_classes
from gpu_pfi.models.adapters.boosters import LightGBMBooster
from gpu_pfi.options import OptionKeywords

with installed_by("lightgbm"):
    import lightgbm

# LightGBM's names for one parameter each, the main name first.
_THREADS = "num_threads", "num_thread", "nthread", "nthreads", "n_jobs"
_MACHINES = "machines", "workers", "nodes"
_PORT = "local_listen_port", "local_port", "port"


class ImportanceCallback(Recorder):
    """Records importances in `history`, for `lightgbm.train` and the scikit-learn wrappers.

    A step is the number of rounds done. Under distributed training the first of the parameter
    `machines` alone computes. A pickle of the callback includes `X` and `y`.

    Parameters
    ----------
    X, y
        The rows to score.
    every
        How many rounds lie between results.
    on_result
        Called with `(step, result)`.
    classes
        The model's classes, in its order. Needed only if y lacks one of them.
    **options
        Those of `permutation_importance`. `memory_limit` is 512 MiB unless given.

    Examples
    --------
    >>> callback = ImportanceCallback(X_valid, y_valid, every=10)  # doctest: +SKIP
    >>> lightgbm.LGBMClassifier().fit(X, y, callbacks=[callback])  # doctest: +SKIP
    >>> callback.history.to_frame()  # doctest: +SKIP
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        every: int,
        on_result: OnResult | None = None,
        classes: Any = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(X, y, every=every, on_result=on_result, **options)
        self._classes = checked_classes(classes)
        self.order = 25  # after the callbacks that log, and before the one that stops early

    def __call__(self, env: Any) -> None:
        if env.iteration == env.begin_iteration:
            if not isinstance(env.model, lightgbm.Booster):
                raise TypeError("ImportanceCallback follows one model. Use lightgbm.train, not cv.")
            self._begin(env.iteration)
            self._computes = _is_first_machine(env.params)
        if self._computes:
            self._reach(env.iteration + 1, env.model)

    def _apart(self, work: Callable[[Any], Any], model: Any) -> Any:
        adapted = LightGBMBooster(model, lambda count: self._labels_of(count, self._classes))
        try:
            return work(adapted)
        finally:
            # Each prediction sets the number of threads for all of LightGBM, and training's sums
            # depend on it. One more prediction sets it back.
            threads = _parameter(model.params, _THREADS, 0)
            model.predict(np.zeros((1, model.num_feature())), num_threads=threads)


def _parameter(params: Mapping[str, Any], names: tuple[str, ...], default: Any) -> Any:
    return next((params[name] for name in names if params.get(name) is not None), default)


def _is_first_machine(params: Mapping[str, Any]) -> bool:
    """LightGBM does not tell its rank, which is the place of its own address in `machines`."""
    machines = _parameter(params, _MACHINES, "")
    if not machines:
        return True
    first = machines.split(",")[0] if isinstance(machines, str) else next(iter(machines))
    port = _parameter(params, _PORT, 12400)
    own = {f"{one.address}:{port}" for each in psutil.net_if_addrs().values() for one in each}
    return first.strip() in own
