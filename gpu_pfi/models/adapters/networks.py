"""PyTorch modules, run on their own device and dtype and left as they were found."""

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from itertools import chain
from operator import itemgetter
from typing import Any, Literal

from gpu_pfi.backend.arrays import Array, HostArray, is_instance, is_sparse, namespace
from gpu_pfi.data.conversion import count_rows, is_frame, is_on_gpu, parts_of
from gpu_pfi.errors import is_out_of_memory
from gpu_pfi.models.adapters.activations import largest_activation
from gpu_pfi.models.adapters.functions import Function, Returns
from gpu_pfi.models.adapters.outputs import as_rows
from gpu_pfi.models.adapters.parts import PartFeeder
from gpu_pfi.models.adapters.tensors import (
    NoTensor,
    NotNumbers,
    Survey,
    as_tensor,
    loss_in_cast,
    row_blocks,
    survey,
)
from gpu_pfi.models.base import Model, Output
from gpu_pfi.models.torch_modules import fixed_input_shape

# A sparse matrix is made dense this many values at a time, which is 64 MiB of float32.
_DENSE_VALUES = 1 << 24


def network_of(function: Any) -> Any:
    """The module that a callable is, or is a method of; else None."""
    module = getattr(function, "__self__", function)
    return module if is_instance(module, "torch.nn", "Module") else None


class Network(Function):
    """A torch module. Its input dtype is chosen once, by `for_data` or else from its first rows."""

    _survey: Survey | None = None

    _dtypes: list[Any]
    """The input dtypes that it may take, best first. Empty if `forward` gets X as it was given."""

    _feeder: PartFeeder | None = None
    """In place of those two, for X as a dict or a tuple."""

    def __init__(
        self,
        original: Any,
        model: Any,
        returns: Returns | None = None,
        classes: HostArray | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        super().__init__(original, partial(forward, model) if forward else model, returns, classes)
        module, self._has_forward = network_of(model), forward is not None
        self._module = module
        tensors = list(chain(module.parameters(), module.buffers()))
        if any(map(sys.modules["torch"].nn.parameter.is_lazy, tensors)):
            raise ValueError("model has lazy parameters, so it is not fitted. Train it first.")
        self._device = tensors[0].device if tensors else None
        self._dtype = next((one.dtype for one in tensors if one.is_floating_point()), None)
        self._embeds = any(
            is_instance(part, "torch.nn", "Embedding", "EmbeddingBag") for part in module.modules()
        )
        self._fixed_shape = fixed_input_shape(module)
        self._most_rows_tried = 0
        if self._device is not None:
            on_cuda = self._device.type == "cuda"
            self.gpu = "able" if on_cuda else "never"
            self.gpu_index = self._device.index if on_cuda else None

    def _undeclared_output(self, needs: Collection[Output] | None) -> Literal["value", "label"]:
        predict = getattr(self.original, "predict", None)
        if callable(predict) and not is_instance(predict, "torch.nn", "Module"):  # Not a layer.
            passing = "gpu_pfi.Predictor(model, forward=lambda model, X: model"
            raise ValueError(
                "model is a torch module that also has a predict method, which may give other "
                f"values. To score that, pass {passing}.predict(X)). To score the module's own "
                f"output, pass {passing}(X))."
            )
        return super()._undeclared_output(needs)

    def for_data(self, rows: Callable[[], Any]) -> Model:
        prepared = copy.copy(self)
        prepared._survey = prepared._feeder = None
        if not prepared.is_network_of(rows()) and prepared.gpu == "able":
            prepared.gpu = "as given"  # A frame would reach the GPU as an array.
        return prepared

    def is_network_of(self, X: Any) -> bool:
        if parts_of(X):
            if self._feeder is None:
                self._dtypes, self._feeder = [], self._feeder_for(X)
            return self._feeder.all_tensors
        if self._survey is None:
            found = survey(X, self._dtype)
            self._dtypes, self._survey = self._dtypes_for(X, found), found
        return bool(self._dtypes)

    def _feeder_for(self, X: Any) -> PartFeeder:
        feeder = PartFeeder(X, self._function, self._has_forward, self._device, self._dtype)
        if not self._has_forward:
            for key, found in feeder.refused.items():
                raise _no_tensor(f"in X[{key!r}], {found.loss}", found.numbers)
            self._how_called = f"model({feeder.unpacking}X)"
        return feeder

    def in_batches_of(self, size: int) -> "Network":
        """For a module that returns one tensor: the adapter whose every call has so many rows."""
        other = copy.copy(self)
        other._function = partial(_in_batches, size, self._function)
        return other

    def activation_bytes(self, X: Any) -> int:
        with self.predicting():
            return largest_activation(self._module, partial(self._call, X), count_rows(X))

    def _dtypes_for(self, X: Any, found: Survey) -> list[Any]:
        """The candidates for `_dtypes`. Raises if X can be given in none without loss."""
        torch, own = sys.modules["torch"], found.dtype
        if found.loss and self._has_forward:
            return [] if own is None or is_frame(X) else [own]
        if own is None:
            raise _no_tensor(str(found.loss), found.numbers)
        if found.loss and own.is_floating_point:
            raise _lossy_cast(X, found.loss, own, self._dtype, self.gpu_index)
        if found.loss:
            return [torch.int64]
        if self._dtype is None:
            # A frozen or quantised module shows no weights, and yet takes only float32.
            return list(dict.fromkeys([own, torch.float32]))
        if own.is_floating_point:
            return [self._dtype]
        # A module may index with its input without holding an Embedding, as `one_hot` does.
        dtypes = [torch.int64, self._dtype] if self._embeds else [self._dtype, torch.int64]
        return [*dtypes, own] if own == torch.uint8 else dtypes

    def predicting(self) -> AbstractContextManager[object]:
        held = super().predicting()
        return _without_gradients(held) if sys.modules["torch"].is_grad_enabled() else held

    def _call(self, X: Any) -> Any:
        torch = sys.modules["torch"]
        # After a module's call the caches are cold, so the usual case is spared all other steps.
        if self._survey and type(X) is torch.Tensor and X.is_cpu and self._dtypes == [X.dtype]:
            on_cpu = self._device is None or self._device.type == "cpu"
            if on_cpu and self._fixed_shape is None:
                return self._answer(self._function(X.contiguous()), len(X), data_on_gpu=False)
        with nullcontext() if self.gpu_index is None else torch.cuda.device(self.gpu_index):
            takes_tensors = self.is_network_of(X)
            if self._feeder is not None:
                return self._answer(
                    self._feeder(self._function, X),
                    count_rows(X),
                    any(map(is_on_gpu, parts_of(X).values())),
                )
            if not takes_tensors:
                return self._call_module(X, X)
            pieces = row_blocks(X, _DENSE_VALUES) if is_sparse(X) else [X]
            return _joined([self._feed(piece) for piece in pieces])

    def _feed(self, X: Any) -> Array:
        assert self._survey is not None
        try:
            tensor = as_tensor(X)
        except NoTensor as reason:
            if self._has_forward:
                raise _decided_too_early(str(reason)) from None
            raise _no_tensor(str(reason), not isinstance(reason, NotNumbers)) from None
        if len(self._dtypes) > 1 and len(tensor) > self._most_rows_tried:
            return self._try_dtypes(X, tensor)
        try:
            return self._run(X, tensor, self._dtypes[0])
        except RuntimeError as error:
            loss = None if self._has_forward else self._survey.loss
            if loss and re.search("type|Long", str(error)):  # It does not take them as integers.
                raise _lossy_cast(X, loss, tensor.dtype, self._dtype, self.gpu_index) from error
            raise

    def _try_dtypes(self, X: Any, tensor: Any) -> Array:
        """Only calling a module shows what it takes. Beside an embedding, integers may be indices
        or counts, and a module may scale uint8 pixels but not floats. So there each dtype is
        tried, and they must not give two answers."""
        answers: dict[Any, Array] = {}
        errors = []
        for dtype in self._dtypes:
            if answers and not self._embeds and dtype != sys.modules["torch"].uint8:
                continue
            try:
                answers[dtype] = self._run(X, tensor.clone(), dtype).copy()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
        if not answers:
            raise next((each for each in errors if not isinstance(each, RuntimeError)), errors[0])
        (best, answer), *others = answers.items()
        for dtype, other in others:
            # A module that draws random numbers differs from itself as well.
            if not self._agree(answer, other) and self._agree(answer, self._run(X, tensor, best)):
                raise ValueError(
                    f"X holds only integers, and the model answers differently to them as {best} "
                    f"and as {dtype}. Say which it takes: gpu_pfi.Predictor(model, forward=lambda "
                    f"model, X: model(X.to({best}))), or the same with {dtype}."
                )
        self._dtypes, self._most_rows_tried = list(answers), len(tensor)
        return answer

    def _agree(self, first: Array, second: Array) -> bool:
        if first.dtype.kind != "f":
            return bool((first == second).all())
        # Integers are divided in float32, whatever the module's dtype, and rounding adds up.
        share = max(1e-4, 4 * sys.modules["torch"].finfo(self._dtype).eps)
        return bool(abs(first - second).max() <= share * abs(first).max())

    def _run(self, X: Any, tensor: Any, dtype: Any) -> Array:
        assert self._survey is not None
        # On a cluster, these rows may not be among those that were surveyed.
        if loss := loss_in_cast(tensor, dtype, self._survey.measured):
            if self._has_forward:
                raise _decided_too_early(loss)
            raise _lossy_cast(X, loss, tensor.dtype, self._dtype or dtype, self.gpu_index)
        tensor = tensor.to(device=self._device, dtype=dtype).contiguous()
        shape, n_rows = self._fixed_shape, len(tensor)
        if shape is None or shape[0] == n_rows or shape[1:] != tensor.shape[1:]:
            return self._call_module(X, tensor)
        # An exported module may take one number of rows only.
        answers = [self._call_module(X, tensor[rows]) for rows in _full_batches(n_rows, shape[0])]
        return _joined(answers)[:n_rows]

    def _call_module(self, X: Any, given: Any) -> Array:
        return self._answer(self._function(given), count_rows(given), is_on_gpu(X))

    def _answer(self, returned: Any, n_rows: int, data_on_gpu: bool) -> Array:
        torch = sys.modules["torch"]
        if not data_on_gpu and isinstance(returned, torch.Tensor):
            plain = returned.dtype is torch.float32
            returned = returned.numpy(force=True) if plain else returned.cpu()
        return as_rows(returned, n_rows, self._how_called)


@contextmanager
def _without_gradients(held: AbstractContextManager[object]) -> Iterator[None]:
    # Under `inference_mode`, a cache that `forward` builds could never be used in training.
    with held, sys.modules["torch"].no_grad():
        yield


def _full_batches(n_rows: int, size: int) -> Any:
    """The rows of each batch. The first rows fill the last."""
    return (sys.modules["torch"].arange(n_rows + -n_rows % size, device="cpu") % n_rows).split(size)


def _in_batches(size: int, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    trees = import_module("torch.utils._pytree")
    n_rows, answers = len(trees.tree_leaves((arguments, options))[0]), []
    for rows in _full_batches(n_rows, size):
        given, named = trees.tree_map(itemgetter(rows), (arguments, options))
        answers.append(function(*given, **named))
    return sys.modules["torch"].cat(answers)[:n_rows]


def _lossy_cast(X: Any, loss: str, own: Any, wanted: Any, gpu_index: int | None) -> ValueError:
    exact = "X"
    if is_frame(X):
        name = str(own).removeprefix("torch.")
        array = "X.to_cupy()" if is_on_gpu(X) else f"numpy.asarray(X, {name!r})"
        exact = f"torch.tensor({array}{'' if gpu_index is None else f', device={gpu_index}'})"
    passing = "gpu_pfi.Predictor(model, forward=lambda model, X: model"
    return ValueError(
        f"X cannot be cast for the model: {loss}. If such numbers are measurements that the model "
        f"gets rounded, pass {passing}({exact}.to({wanted}))). If it needs them exactly, as with "
        f"IDs, pass {passing}({exact}))."
    )


def _no_tensor(reason: str, numbers: bool) -> Exception:
    return (ValueError if numbers else TypeError)(
        f"X cannot be given to a torch module: {reason}. Pass gpu_pfi.Predictor(model, "
        "forward=forward), where forward(model, X) makes tensors of X and calls the model."
    )


def _decided_too_early(loss: str) -> ValueError:
    return ValueError(
        f"forward was given tensors for some rows of X, but others cannot be one: {loss}. Pass "
        "gpu_pfi.Predictor([model], forward=forward), where forward(models, X) gets X as it is, "
        "makes tensors of it and calls models[0]."
    )


def _joined(answers: list[Array]) -> Array:
    return answers[0] if len(answers) == 1 else namespace(answers[0]).concatenate(answers)
