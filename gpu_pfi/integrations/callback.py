"""What the callbacks of all training libraries share."""

import copy
import re
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, Unpack

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.comparing import as_comparison
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.evaluator import Evaluator, by_metric, dataset_of, evaluator_of
from gpu_pfi.execution.setup import bind_metrics, parse_model
from gpu_pfi.models import Model
from gpu_pfi.models.adapters.declared import Declared
from gpu_pfi.models.adapters.scales import CUSTOM_OBJECTIVE
from gpu_pfi.options import OptionKeywords, is_whole, repeatable, require
from gpu_pfi.pickling import Pickled
from gpu_pfi.results import Comparison, Result

MEMORY_LIMIT = 1 << 29
"""A share of what is free would be too much: training may need that memory later."""

OnResult = Callable[[int, Any], object]


Margins: TypeAlias = Literal["value", "logit"]


def checked_margins(output: Margins | None) -> Margins | None:
    require(output in (None, "value", "logit"), "output", output, '"value", "logit" or None')
    return output


class Recorder(Pickled):
    """Evaluates a model as it is trained. A library's callback calls `_begin`, then `_reach`."""

    output: Margins | None = None
    """What a booster's margins are under a custom objective, if the user has said so."""

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        every: int,
        on_result: OnResult | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        require(is_whole(every, 1), "every", every, "a whole number from 1 up")
        if on_result is not None and not callable(on_result):
            raise TypeError(f"on_result must be a function of (step, result); got {on_result!r}.")
        self.every, self.on_result = int(every), on_result
        # A copy in another process is built from these, and must get the same shuffles.
        options = repeatable(options)
        if options.get("memory_limit") is None:
            options["memory_limit"] = MEMORY_LIMIT
        options.setdefault("progress", False)
        self._X, self._y, self._options = X, y, options
        self._metric = self._dataset.options.metric
        self._results: dict[int, dict[Hashable, Result]] = {}
        self._step, self._checked = 0, False

    @property
    def history(self) -> Comparison:
        """The results of the latest fit by step; with several metrics, by `(step, metric)`."""
        return as_comparison(self._results, self._metric, "step")

    @cached_property
    def _evaluator(self) -> Evaluator[Any]:
        return Evaluator(self._X, self._y, **self._options)

    @property
    def _dataset(self) -> Dataset:
        """The data as it was at the latest step that was evaluated or checked."""
        return dataset_of(self._evaluator, refresh=False)

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_evaluator"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each clone of an estimator gets a history of its own, and shares the data."""
        twin = copy.copy(self)
        vars(twin).update(vars(self), _results=dict(self._results))
        return twin

    def _begin(self, step: int) -> None:
        """A fit that goes on from where the last one ended keeps its history."""
        earlier = self._results if step == self._step else {}
        self._results = {at: results for at, results in earlier.items() if at <= step}
        self._step, self._checked = step, False

    def _reach(self, step: int, model: Any) -> Result | Comparison | None:
        """Returns the answer, if one was due."""
        # Steps may come in twos, or the same one several times.
        due, self._step = step // self.every > self._step // self.every, step
        if not due and self._checked:
            return None
        self._checked = True
        dataset_of(self._evaluator)
        answer: Result | Comparison | None = self._apart(
            self._evaluate if due else self._check, model
        )
        if answer is not None:
            self._results[step] = by_metric(answer)
            if self.on_result is not None:
                self.on_result(step, answer)
        return answer

    def _require_offset(self, name: str) -> None:
        """For a training that has an offset, which its library calls `name`."""
        if self._options.get("offset") is None:
            raise ValueError(
                f"The model is trained with {name}, so its predictions need one too. Pass the "
                f"callback offset=, with the {name} of each of its own rows."
            )

    def _apart(self, work: Callable[[Any], Any], model: Any) -> Any:
        """Call `work` on the model in such a way that its training cannot notice."""
        raise NotImplementedError

    def _check(self, model: Any) -> None:
        """A model that does not suit the data or the metric stops the fit at its first step."""
        bind_metrics(parse_model(model, self._dataset).model, self._dataset, Device())

    def _advised(self, work: Callable[[Any], Any], model: Model, custom_objective: bool) -> Any:
        """The usual advice is to pass a `Predictor`, which a callback's user cannot do."""
        try:
            return work(model)
        except ValueError as error:
            if not custom_objective or self.output or not re.search("Predictor|'auto'", str(error)):
                raise
            cause = "The metric cannot read this model's output"
            if "'auto'" in str(error):
                cause = "metric='auto' cannot compare this model's output with y"
            raise ValueError(
                f"{cause}: {CUSTOM_OBJECTIVE}. Pass the callback output='logit' if they are logits "
                "of classes. If they estimate y, say so with output='value' or by naming a metric "
                "such as 'rmse'. Otherwise pass a gpu_pfi.Metric of the margins."
            ) from error

    def _evaluate(self, model: Any) -> Result | Comparison:
        answer = evaluator_of(self._dataset)(model)
        if index := next(iter(by_metric(answer).values())).device.partition(":")[2]:
            gpu = Gpu(int(index))
            with gpu.active():
                gpu.xp.get_default_memory_pool().free_all_blocks()
        return answer

    def _declared(
        self, booster: Model, margins: Callable[[Any], Any], width: int, classes: HostArray | None
    ) -> Model:
        """The booster of a custom objective, whose `width` margins are what `output` says."""
        if self.output == "value":
            return Declared(booster, margins, "value", None)
        model = Declared(booster, margins, "logit", self._labels_of(max(width, 2), classes))
        if self.output is None:  # A classifier's margins rank its classes, on a scale of their own.
            model.outputs, model.decides_by_logit = frozenset({"decision", "label"}), False
        return model

    def _labels_of(self, n_classes: int, classes: HostArray | None) -> HostArray:
        """What y calls the classes that a Booster numbers."""
        if classes is None:
            labels = self._dataset.labels().tolist()
            if set(labels) <= set(range(n_classes)):
                return np.arange(n_classes)
            raise ValueError(
                f"y holds {labels[:10]}, but the model numbers its classes 0 to {n_classes - 1}. "
                "Encode y as for training, with those numbers, or pass classes=[...] with what y "
                "calls each of them, in that order."
            )
        if len(classes) != n_classes:
            raise ValueError(
                f"The model has {n_classes} classes, but classes holds {len(classes)}. Pass "
                "classes=[...] with the label of each of the model's classes, in its order."
            )
        return classes
