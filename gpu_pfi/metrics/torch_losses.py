"""A torch loss module as the metric. Its score is what the module itself gives on all rows.

torch's own losses are known to work row by row, so they are summed in tiles. Any other module gets
all rows of one variant at a time. Each run works on a copy of the module.
"""

import copy
import inspect
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, on_gpu, to_host
from gpu_pfi.data.conversion import as_array
from gpu_pfi.data.targets import Targets
from gpu_pfi.errors import NotFinite
from gpu_pfi.metrics.base import Definition, Scorer, Unsuited, WholeScorer
from gpu_pfi.metrics.per_row import OwnLosses
from gpu_pfi.models import Output
from gpu_pfi.models.adapters.tensors import as_tensor

_OF_CLASSES = {"CrossEntropyLoss", "NLLLoss"}
"""Their mean is over the weights of the targets' classes, without those of `ignore_index`."""

_OF_INDICES = {*_OF_CLASSES, "MultiMarginLoss", "MultiLabelMarginLoss"}
_ONE_FOR_A_ROW = {"MultiMarginLoss", "MultiLabelMarginLoss", "MultiLabelSoftMarginLoss"}
_KNOWN = {
    *("L1Loss", "MSELoss", "SmoothL1Loss", "HuberLoss", "PoissonNLLLoss", "KLDivLoss"),
    *("BCELoss", "BCEWithLogitsLoss", "SoftMarginLoss", "HingeEmbeddingLoss"),
    *_OF_INDICES,
    *_ONE_FOR_A_ROW,
}

_FUNCTIONS = {
    "binary_cross_entropy": "BCELoss",
    "binary_cross_entropy_with_logits": "BCEWithLogitsLoss",
    "cross_entropy": "CrossEntropyLoss",
    "kl_div": "KLDivLoss",
}
"""Of `torch.nn.functional`, with their modules. The others are spelt as theirs are."""

_TRIAL_ROWS = 7
"""Few, since a loss that broadcasts makes their square, and unlike any usual number of outputs."""


def _as_module(metric: Any) -> Any:
    """The module that equals one of torch's loss functions, or a `partial` that sets its options.
    Anything else is returned as it is."""
    is_partial = isinstance(metric, partial) and not metric.args
    function, options = (metric.func, metric.keywords) if is_partial else (metric, {})
    if inspect.isfunction(function) and function.__module__ == "torch.nn.functional":
        spelling = _FUNCTIONS.get(function.__name__, function.__name__.replace("_", ""))
        for name in _KNOWN:
            if name.lower() == spelling.lower():
                return getattr(sys.modules["torch"].nn, name)(**options)
    return metric


def is_torch_loss(metric: Any) -> bool:
    """Whether it is a module of (prediction, target), or one of torch's own loss functions. Raises
    for a module that cannot be a loss."""
    if isinstance(metric, type) and metric.__module__ == "torch.nn.modules.loss":
        raise TypeError(f"metric is the class {metric.__name__}. Pass {metric.__name__}().")
    metric = _as_module(metric)
    if not is_instance(metric, "torch.nn", "Module"):
        return False
    name = type(metric).__name__
    if is_instance(metric, "torchmetrics", "Metric", "MetricCollection"):
        raise TypeError(
            f"metric is a torchmetrics {name}, which keeps state between calls. Pass a metric's "
            "name, or wrap its functional form in gpu_pfi.Metric(function, greater_is_better=...)."
        )
    with suppress(ValueError):  # TorchScript has no signature.
        try:
            inspect.signature(metric.forward).bind("prediction", "target")
        except TypeError:
            if not type(metric).__module__.startswith("torch."):
                return False
            raise TypeError(
                f"metric is a {name}, which does not take (prediction, target). Wrap it in a "
                "module that does, and that takes what it needs from the model's output."
            ) from None
    return True


def define_loss(loss: Any, per_row: bool = False, greater_is_better: bool = False) -> Definition:
    """With `per_row`, the user says that the module gives a loss for each row from that row."""
    loss = _as_module(loss)
    name, best = type(loss).__name__, None if greater_is_better else 0.0
    whole = Definition(
        name, partial(_WholeLoss, loss), ("raw", "value"), greater_is_better, best, masks=True
    )
    altered = loss._forward_hooks or loss._forward_pre_hooks or "forward" in vars(loss)
    if name in _KNOWN and type(loss) is getattr(sys.modules["torch"].nn, name) and not altered:
        whole = replace(whole, masks=False)
        return replace(whole, build=partial(_KnownLoss, loss), fallback=whole)
    return replace(whole, build=partial(_DeclaredLoss, loss)) if per_row else whole


def _tensor(array: Array) -> Any:
    beyond_torch = on_gpu(array) and not sys.modules["torch"].cuda.is_available()
    return as_tensor(to_host(array) if beyond_torch else array)


class _TorchLoss(Scorer):
    _reshapes: bool | None = None
    """Whether predictions take y's shape. It is found at the first call where the two differ."""

    def __init__(self, loss: Any, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(definition, targets, output)
        self._loss, self._placed = copy.deepcopy(loss).eval(), False

    @cached_property
    def y(self) -> Array:
        targets = self.targets
        y = targets.truth.T if targets.classes else self.device.put(targets.numbers)
        return y.reshape(-1, *targets.shape)

    def row_shape(self, width: int) -> tuple[int, ...]:
        """A torch loss gets the output just as it does in training."""
        shape = self.output_shape()
        return super().row_shape(width) if shape is None else shape

    def _call(self, predicted: Array, y: Array) -> Any:
        torch, prediction, target = sys.modules["torch"], _tensor(predicted), _tensor(y)
        if not self._placed:
            self._loss.to(prediction.device, prediction.dtype)
            self._placed = True
        with torch.no_grad():
            return self._loss(*self._arguments(prediction, target))

    def _arguments(self, prediction: Any, target: Any) -> tuple[Any, Any]:
        if target.is_floating_point():
            target = target.to(prediction.dtype)
        elif target.dtype != sys.modules["torch"].bool:
            target = target.long()
        if prediction.shape == target.shape or prediction.numel() != target.numel():
            return prediction, target
        if self._reshapes is None:
            self._reshapes = self._needs_one_shape(prediction[:_TRIAL_ROWS], target[:_TRIAL_ROWS])
        return prediction.reshape(target.shape) if self._reshapes else prediction, target

    def _needs_one_shape(self, prediction: Any, target: Any) -> bool:
        """A column of predictions less a vector of targets is silently a square of all pairs."""
        self.check_shape()
        answers = {}
        for reshapes, given in enumerate([prediction, prediction.reshape(target.shape)]):
            with suppress(Exception):  # If both fail, the error comes again on all rows.
                answers[bool(reshapes)] = self._loss(given.clone(), target.clone()).double().mean()
        if len(answers) == 2 and not answers[False].isclose(answers[True], equal_nan=True):
            raise ValueError(
                f"The model returns shape {tuple(prediction.shape[1:])} for each row and y has "
                f"{tuple(target.shape[1:])}, so metric {self.definition.name!r} may compare each "
                "row with all others. Reshape y, or pass gpu_pfi.Predictor(model, forward=...) "
                "that returns y's shape. If the loss needs these shapes, make it take equal ones."
            )
        return list(answers) == [True]


class _WholeLoss(_TorchLoss, WholeScorer):
    thread_safe = False
    row_advice = (
        "If the loss gives one for each row, from that row alone, pass "
        "gpu_pfi.Metric(loss, greater_is_better=False, per_row=True)."
    )

    def __init__(self, loss: Any, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(loss, definition, targets, output)
        self.bytes_per_prediction = 32 + 32 * max(len(targets.classes), targets.n_targets)

    def scores(self, predictions: Array) -> Array:
        # Only here are the weights the user's. A cluster binds metrics to weighted summaries of y.
        if len(self.targets.weights):
            raise ValueError(
                f"sample_weight needs a loss for each row, which metric {self.definition.name!r} "
                f"is not known to have. {self.row_advice}"
            )
        losses = (self._call(self.as_rows(each[None]), self.y.copy()) for each in predictions)
        scores: HostArray = np.array(
            [float(sys.modules["torch"].as_tensor(each).double().mean()) for each in losses]
        )
        if not np.isfinite(scores).all():
            raise NotFinite(
                f"metric {self.definition.name!r} is NaN or infinite. Use a loss that is defined "
                f"for all of y and of the predictions. {self.targets.row_data.gaps or ''}".strip()
            )
        return self.device.put(scores)


class _DeclaredLoss(_TorchLoss, OwnLosses):
    def losses(self, predicted: Array, y: Array) -> Array:
        return self.one_for_each_row(self._call(predicted, y), len(y))


class _KnownLoss(_TorchLoss, OwnLosses):
    def __init__(self, loss: Any, definition: Definition, targets: Targets, output: Output) -> None:
        super().__init__(loss, definition, targets, output)
        self._name, self._reduction = type(loss).__name__, loss.reduction
        self._loss.reduction, self.grows_with_rows = "none", loss.reduction == "sum"
        if self._reduction not in (
            "mean",
            "sum",
            "none",
            *["batchmean"] * (self._name == "KLDivLoss"),
        ):
            raise Unsuited  # The loss itself says what is wrong.
        for weights in getattr(loss, "weight", None), getattr(loss, "pos_weight", None):
            if weights is None or self._name in _OF_INDICES:
                continue
            if weights.ndim > len(targets.shape) and len(weights) > 1:
                raise Unsuited  # It holds a weight for each row, so it needs all rows in order.

    @cached_property
    def _takes_indices(self) -> bool:
        shape = self.output_shape()  # An estimator's is not known, and is that of y.
        soft = self._name == "CrossEntropyLoss" and shape in (None, self.targets.shape)
        return self._name in _OF_INDICES and not soft

    def _arguments(self, prediction: Any, target: Any) -> tuple[Any, Any]:
        if not self._takes_indices:
            self.check_shape(size=prediction[0].numel())
            return prediction.reshape(target.shape), target.to(prediction.dtype)
        if target.is_floating_point() and not target.equal(target.trunc()):
            raise ValueError(
                f"metric {self.definition.name!r} takes the numbers of classes here, but y holds "
                "fractions. Pass whole numbers."
            )
        lone_column = target.shape[1:] == (1,) and prediction.ndim == 2
        return prediction, (target[:, 0] if lone_column else target).long()

    def losses(self, predicted: Array, y: Array) -> Array:
        losses = self._call(predicted, y)
        return as_array(losses.reshape(len(y), -1).sum(dim=1) if losses.ndim > 1 else losses)

    def counts(self, rows: slice) -> Array | float:
        if self._reduction in ("sum", "batchmean") or self._name in _ONE_FOR_A_ROW:
            return 1.0
        if self._name in _OF_CLASSES and not self._takes_indices:
            return float(self.targets.n_targets // self.targets.shape[0])
        if self._name not in _OF_CLASSES or self._reduction == "none":
            return float(self.targets.n_targets)
        y = self.y[rows].reshape(-1, self.targets.n_targets)
        counted = y != self._loss.ignore_index
        if self._loss.weight is None:
            return counted.sum(axis=1).astype(np.float64)
        weights = self.device.put(as_array(self._loss.weight), np.float64)
        return (weights[(y * counted).astype(np.int64)] * counted).sum(axis=1)
