"""Importance during PyTorch Lightning's training."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Unpack

from gpu_pfi.integrations import installed_by
from gpu_pfi.integrations.callback import OnResult, Recorder
from gpu_pfi.models import Predictor
from gpu_pfi.models.adapters.functions import Returns
from gpu_pfi.options import OptionKeywords, require

with installed_by("lightning"):
    import torch
    from lightning.pytorch import Callback, strategies
    from lightning.pytorch.utilities.seed import isolate_rng

_SHARDED = strategies.FSDPStrategy, strategies.ModelParallelStrategy


class ImportanceCallback(Recorder, Callback):  # type: ignore[misc]
    """Records the importances of a LightningModule's `forward` in `history`.

    Under distributed training global rank 0 alone computes. Where ranks are spawned processes,
    the history stays in that process: use `on_result` to get results out.

    Parameters
    ----------
    X, y
        The rows to score.
    every, unit
        How many optimiser steps, or epochs, lie between results. `history` is keyed by the number
        of them done.
    on_result
        Called with `(step, result)`.
    output, classes
        What the module returns, as in `Predictor`. Needed only where the metric leaves it open.
    forward
        `forward(module, X)` says how to call the module, as in `Predictor`.
    **options
        Those of `permutation_importance`. `memory_limit` is 512 MiB unless given.

    Examples
    --------
    >>> callback = ImportanceCallback(X, y, every=1, unit="epoch", output="logit")  # doctest: +SKIP
    >>> Trainer(callbacks=[callback]).fit(module, loader)  # doctest: +SKIP
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        every: int,
        unit: Literal["step", "epoch"] = "step",
        on_result: OnResult | None = None,
        output: Returns | None = None,
        classes: Any = None,
        forward: Callable[[Any, Any], Any] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        require(unit in ("step", "epoch"), "unit", unit, '"step" or "epoch"')
        require(output is not None or classes is None, "classes", classes, "output= with it")
        super().__init__(X, y, every=every, on_result=on_result, **options)
        self.unit = unit
        self._predictor = None
        if output is not None or forward is not None:
            stand_in = torch.nn.Identity()
            self._predictor = Predictor(stand_in, output=output, classes=classes, forward=forward)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        strategy = trainer.strategy
        deep = isinstance(strategy, strategies.DeepSpeedStrategy) and strategy.zero_stage_3
        if deep or isinstance(strategy, _SHARDED):
            raise ValueError(
                f"{type(strategy).__name__} spreads the model over the ranks, so one cannot "
                'predict alone. Use strategy="ddp", or evaluate a checkpoint.'
            )
        self._begin(trainer.global_step if self.unit == "step" else trainer.current_epoch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.is_global_zero:
            step = trainer.global_step if self.unit == "step" else trainer.current_epoch
            self._reach(step, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and self.unit == "epoch":
            self._reach(trainer.current_epoch + 1, pl_module)

    def _apart(self, work: Callable[[Any], Any], model: Any) -> Any:
        # `forward` may draw from NumPy or Python. The module's own GPU generator is put back by
        # every evaluation, and asking for the others' would wake GPUs that this rank does not use.
        with isolate_rng(include_cuda=False):
            return work(replace(self._predictor, model=model) if self._predictor else model)
