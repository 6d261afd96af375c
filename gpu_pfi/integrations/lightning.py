"""Importance during PyTorch Lightning's training."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Unpack

from gpu_pfi.integrations import installed_by
from gpu_pfi.integrations.callback import OnResult, Recorder
from gpu_pfi.models import Predictor
from gpu_pfi.models.adapters.functions import Returns
from gpu_pfi.options import OptionKeywords, require
from gpu_pfi.results import Comparison, Result

with installed_by("lightning"):
    import torch
    from lightning.pytorch import Callback, strategies
    from lightning.pytorch.utilities.seed import isolate_rng

_SHARDED = strategies.FSDPStrategy, strategies.ModelParallelStrategy


class ImportanceCallback(Recorder, Callback):  # type: ignore[misc]
    """Records the importances of a LightningModule's `forward` in `history`.

    The module predicts in the trainer's precision. Each result also goes to the trainer's loggers,
    under "importance/" and the keys of its `to_dict`.

    Under distributed training global rank 0 alone computes. Where ranks are spawned processes,
    the history stays in that process: use `on_result` to get results out.

    Parameters
    ----------
    X, y
        The rows to score, usually held out, in any form that `permutation_importance` takes.
        A `DataLoader` of `(inputs, y)` batches needs no `y`.
    every : int
        How many units lie between results. `history` is keyed by the number of them done.
    unit : {"step", "epoch"}
        Whether to count optimiser steps or epochs.
    on_result : callable, optional
        Called with `(step, result)` as each result is made, for example to log it.
    output : {"value", "probability", "logit", "label"}, optional
        What the module returns. It may be left out if `metric` takes values or labels.
    classes : sequence, optional
        The labels in y of the output's columns, as in `Predictor`.
    forward : callable, optional
        `forward(module, X)` calls the module and returns its predictions, as in `Predictor`.
    **options
        Those of `gpu_pfi.permutation_importance`, such as `metric`, `n_repeats` and `n_samples`.
        Every step uses the same shuffles. `memory_limit` is 512 MiB unless given.

    Attributes
    ----------
    history : Comparison
        The `Result` of each step of the latest fit. It has `to_frame()` and `plot()`.

    Examples
    --------
    >>> import lightning, torch
    >>> from gpu_pfi.integrations.lightning import ImportanceCallback
    >>> class Line(lightning.LightningModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.slopes = torch.nn.Parameter(torch.zeros(3))
    ...     def forward(self, X):
    ...         return X @ self.slopes
    ...     def training_step(self, batch):
    ...         return torch.nn.functional.mse_loss(self(batch[0]), batch[1])
    ...     def configure_optimizers(self):
    ...         return torch.optim.SGD(self.parameters(), lr=0.1)
    >>> X = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    >>> y = 3 * X[:, 1] + X[:, 2]
    >>> callback = ImportanceCallback(X[300:], y[300:], every=5, output="value", seed=0)
    >>> trainer = lightning.Trainer(max_steps=10, callbacks=[callback], barebones=True)
    >>> training = torch.utils.data.TensorDataset(X[:300], y[:300])
    >>> trainer.fit(Line(), torch.utils.data.DataLoader(training, batch_size=100))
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
            self._log(trainer, self._reach(step, pl_module))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and self.unit == "epoch":
            self._log(trainer, self._reach(trainer.current_epoch + 1, pl_module))

    def _log(self, trainer: Any, answer: Result | Comparison | None) -> None:
        # The module's own `log` would wait for the other ranks, and add to what callbacks monitor.
        if answer is not None:
            for logger in trainer.loggers:
                logger.log_metrics(answer.to_dict("importance/"), step=trainer.global_step)

    def _apart(self, work: Callable[[Any], Any], model: Any) -> Any:
        # `forward` may draw from NumPy or Python. The module's own GPU generator is put back by
        # every evaluation, and asking for the others' would wake GPUs that this rank does not use.
        with isolate_rng(include_cuda=False), model.trainer.precision_plugin.forward_context():
            return work(replace(self._predictor, model=model) if self._predictor else model)
