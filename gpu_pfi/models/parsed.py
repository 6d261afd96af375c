"""A model together with what the fast engines read from it."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from gpu_pfi.errors import Unsupported, reading_model
from gpu_pfi.models.base import Model
from gpu_pfi.models.forms import Form, Linear
from gpu_pfi.models.pipelines import Split, split_pipeline
from gpu_pfi.models.pipelines.folding import can_fold, folded
from gpu_pfi.models.pipelines.known import steps_of
from gpu_pfi.models.readers import read

Found = TypeVar("Found")


class ParsedModel:
    """A model's pipeline split and flat form, each read when it is first asked for.

    Data sets with the same columns can share one.
    """

    def __init__(self, model: Model, names: Sequence[Hashable]) -> None:
        self.model, self._names = model, names
        self.cache: dict[Hashable, Any] = {}
        """What engines have derived from the form, for other rows to use."""

    @property
    def split(self) -> Split | None:
        """The steps that work column by column, and the rest; None if it is no pipeline."""
        return None if isinstance(self._split, Unsupported) else self._split

    @cached_property
    def _split(self) -> Split | Unsupported | None:
        return _or_reason(split_pipeline, self.model.original, self._names)

    @cached_property
    def form(self) -> Form | Unsupported:
        """The flat form of `split.final`, or the reason why there is none: `engine_reason`."""
        if isinstance(self._split, Unsupported):
            return self._split
        return _or_reason(self._read)

    def _read(self) -> Form:
        if self.split and self.split.reason:
            return self.model.complete_form(_read_with_linear_steps(self.split))
        whole = self.model.original
        final = self.split.final if self.split else whole
        return self.model.complete_form(read(final, whole, self._names))


def _read_with_linear_steps(split: Split) -> Linear:
    *steps, last = steps_of(split.final)
    # Only these can be linear, and reading a forest to find that out would take long.
    if can_fold(steps) and hasattr(last.fitted, "coef_"):
        form = read(last.fitted)
        if isinstance(form, Linear):
            return folded(steps, form)
    raise Unsupported(split.reason)


def _or_reason(function: Callable[..., Found], *arguments: object) -> Found | Unsupported:
    try:
        with reading_model():
            return function(*arguments)
    except Unsupported as reason:
        return reason.without_traceback()
