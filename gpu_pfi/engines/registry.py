"""Which engine serves a model. A new engine is a folder, and a line in `ENGINES`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from gpu_pfi.engines.base import Engine, Job, WrapperRefusal
from gpu_pfi.engines.composed.builder import composed_engine
from gpu_pfi.engines.distances.builder import kernel_engine, neighbours_engine
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.forest.out_of_bag import out_of_bag_engine
from gpu_pfi.engines.from_form import from_form
from gpu_pfi.engines.linear.sparse import linear_engine
from gpu_pfi.engines.networks.builder import network_engine
from gpu_pfi.engines.stacked.engine import StackedEngine
from gpu_pfi.engines.steps.builder import steps_engine
from gpu_pfi.engines.symmetric.builder import symmetric_engine
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.parsed import ParsedModel

Builder: TypeAlias = Callable[[ParsedModel, Job], Engine | None]
"""Returns None for a model of another kind. Raises `Unsupported`, with the reason, for one of its
own kind that it cannot serve."""


ANY = "any"
"""In place of a name, for a builder whose engine is that of the model's parts."""


class Built(NamedTuple):
    engine: Engine

    refusal: Unsupported | None
    """Why the model or a part of it is on the stacked engine, or how a faster engine failed."""


def build(parsed: ParsedModel, job: Job) -> Built:
    """The first engine that `job.engine` allows and that serves. Raises `Unsupported` if none."""
    refusals: dict[str, Unsupported] = {}
    for name, builder in ENGINES if job.unseen is None else OUT_OF_BAG_ENGINES:
        if name != ANY and job.engine not in ("auto", name):
            continue
        try:
            if job.table.irregular and name not in ("network", "stacked"):
                raise Unsupported(job.table.irregular)
            # An engine that refuses gives back what it had reserved.
            if engine := builder(parsed, replace(job, budget=job.budget.copy())):
                telling = _most_telling([engine.refusal, *refusals.values()])
                is_slow = "stacked" in engine.name.split("+")
                engine.refusal = telling if is_slow or isinstance(telling, EngineFailure) else None
                return Built(engine, engine.refusal)
        except Unsupported as reason:
            refusals.setdefault(str(reason), reason.without_traceback())
    refusal = _most_telling(list(refusals.values()))
    raise refusal or Unsupported(f"it is a {type(parsed.form).__name__.lower()} model")


def _most_telling(refusals: Sequence[Unsupported | None]) -> Unsupported | None:
    """A failure must be warned of. Otherwise the last counts, as the first may only say that the
    model has no flat form, and the later ones come from the builders of its own kind."""
    for kind in EngineFailure, WrapperRefusal, Unsupported:
        if found := [refusal for refusal in refusals if isinstance(refusal, kind)]:
            return found[-1]
    return None


def _build_part(parsed: ParsedModel, job: Job) -> Engine:
    return build(parsed, job).engine


def _stacked(parsed: ParsedModel, job: Job) -> Engine:
    model = parsed.model
    moves = model.gpu == "able" and job.original is None
    return StackedEngine((job.on_device() if moves else job).for_model(model), model)


ENGINES: list[tuple[str, Builder]] = [
    ("forest", partial(from_form, Forest, ForestEngine)),
    ("forest", symmetric_engine),
    ("linear", partial(from_form, Linear, linear_engine)),
    ("network", network_engine),
    ("kernel", kernel_engine),
    ("neighbours", neighbours_engine),
    (ANY, partial(composed_engine, _build_part)),
    (ANY, partial(steps_engine, _build_part)),
    ("stacked", _stacked),
]
"""The fastest first. The names are those that `engine=` takes."""

OUT_OF_BAG_ENGINES: list[tuple[str, Builder]] = [
    ("forest", out_of_bag_engine),
    (ANY, partial(steps_engine, _build_part)),
    ("stacked", _stacked),
]
"""Those that can ask other trees for each row."""
