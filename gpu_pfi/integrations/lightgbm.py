"""Importance during LightGBM's training."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Unpack

import numpy as np
import psutil

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data.conversion import without_tensor
from gpu_pfi.integrations import installed_by
from gpu_pfi.integrations.callback import Margins, OnResult, Recorder, checked_margins
from gpu_pfi.models import Model
from gpu_pfi.models.adapters.boosters import LightGBMBooster
from gpu_pfi.models.adapters.functions import checked_classes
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
    With a custom objective, other than an `LGBMClassifier`'s, `output` or `metric` must be given.

    Parameters
    ----------
    X, y
        The rows to score, usually held out, in any form that `permutation_importance` takes.
    every : int
        How many rounds lie between results.
    on_result : callable, optional
        Called with `(step, result)` as each result is made, for example to log it.
    output : {"value", "logit"}, optional
        What the margins are under a custom objective: estimates of y, or logits of classes.
    classes : sequence, optional
        The labels in y of the model's classes, in its order. By default the `classes_` of the
        `LGBMClassifier` that is fitted, and under `lightgbm.train` 0, 1, ...
    **options
        Those of `gpu_pfi.permutation_importance`, such as `metric`, `n_repeats` and `n_samples`.
        Every step uses the same shuffles. `memory_limit` is 512 MiB unless given. A training with
        `init_score` needs `offset`, which is that of the rows of X.

    Attributes
    ----------
    history : Comparison
        The `Result` of each step of the latest fit. It has `to_frame()` and `plot()`.

    Examples
    --------
    >>> import numpy as np
    >>> import lightgbm
    >>> from gpu_pfi.integrations.lightgbm import ImportanceCallback
    >>> X = np.random.default_rng(0).normal(size=(400, 3))
    >>> y = 3 * X[:, 1] + X[:, 2]
    >>> callback = ImportanceCallback(X[300:], y[300:], every=5, seed=0)
    >>> model = lightgbm.LGBMRegressor(n_estimators=10, verbose=-1)
    >>> model = model.fit(X[:300], y[:300], callbacks=[callback])
    >>> list(callback.history)
    [5, 10]
    >>> int(callback.history[10].importances_mean.argmax())
    1
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        *,
        every: int,
        on_result: OnResult | None = None,
        output: Margins | None = None,
        classes: Any = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(X, y, every=every, on_result=on_result, **options)
        self.output, self._classes = checked_margins(output), checked_classes(classes)
        self.order = 25  # It runs after the callbacks that log, and before early stopping at 30.

    def __call__(self, env: Any) -> None:
        if env.iteration == env.begin_iteration:
            if not isinstance(env.model, lightgbm.Booster):
                raise TypeError("ImportanceCallback follows one model. Use lightgbm.train, not cv.")
            # To go on from `init_model`, LightGBM puts that model's scores in `init_score` itself.
            training = None if env.iteration else getattr(env.model, "train_set", None)
            if training is not None and np.any(training.get_field("init_score")):
                self._require_offset("init_score")
            self._begin(env.iteration)
            fitted = _wrapper_classes()
            self._labels = fitted if self._classes is None else self._classes
            self._classifies = fitted is not None
            self._computes = _is_first_machine(env.params)
        if self._computes:
            self._reach(env.iteration + 1, env.model)

    def _apart(self, work: Callable[[Any], Any], model: Any) -> Any:
        booster = LightGBMBooster(model, lambda count: self._labels_of(count, self._labels))
        adapted: Model = booster
        if (custom := booster.task is None) and (self.output or self._classifies):
            width = model.num_model_per_iteration()
            adapted = self._declared(booster, partial(_margins, model), width, self._labels)
        elif self.output and (self.output == "value") != (booster.task == "regression"):
            raise ValueError(
                f"output={self.output!r} is for a custom objective, and LightGBM's own says that "
                f"this is a {booster.task} model. Leave it out."
            )
        try:
            return self._advised(work, adapted, custom)
        finally:
            # Each prediction sets the number of threads for all of LightGBM, and training's sums
            # depend on it. One more prediction sets it back.
            threads = _parameter(model.params, _THREADS, 0)
            model.predict(np.zeros((1, model.num_feature())), num_threads=threads)


def _margins(booster: Any, X: Any) -> Any:
    return booster.predict(without_tensor(X))


def _wrapper_classes() -> HostArray | None:
    """A callback is given only the Booster, so look among the callers for an `LGBMClassifier`."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "lightgbm.sklearn":
            return getattr(frame.f_locals.get("self"), "_classes", None)
    return None


def _parameter(params: Mapping[str, Any], names: tuple[str, ...], default: Any) -> Any:
    return next((params[name] for name in names if params.get(name) is not None), default)


def _is_first_machine(params: Mapping[str, Any]) -> bool:
    """LightGBM does not tell its rank, which is the place of its own address in `machines`."""
    machines = _parameter(params, _MACHINES, "")
    if not machines:
        return True
    first = machines.split(",")[0] if isinstance(machines, str) else next(iter(machines))
    port = _parameter(params, _PORT, 12400)  # LightGBM's default
    own = {f"{one.address}:{port}" for each in psutil.net_if_addrs().values() for one in each}
    return first.strip() in own
