"""Building the engine of a wrapper, from an engine for each of its parts."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pfi.backend.devices import Workspace
from gpu_pfi.data import Table, as_table
from gpu_pfi.engines.base import Build, Engine, Job, WrapperRefusal
from gpu_pfi.engines.composed.check import check_composition
from gpu_pfi.engines.composed.engine import ComposedEngine, Member
from gpu_pfi.engines.composed.parts import Composition, Convert, Outputs, Part
from gpu_pfi.engines.composed.trees import as_one_forest
from gpu_pfi.engines.composed.wrappers import WRAPPERS
from gpu_pfi.errors import EngineFailure, Unsupported, describe, is_out_of_memory, reading_model
from gpu_pfi.models.forms import Form
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.recognition import exact_class, named_steps


def composed_engine(build: Build, parsed: ParsedModel, job: Job) -> Engine | None:
    steps = named_steps(parsed.model.original)
    if job.engine == "stacked" or len(steps) != 1 or exact_class(steps[0][1]) not in WRAPPERS:
        return None
    if not isinstance(parsed.form, Unsupported):
        return None  # This is the one forest that its trees were read as.
    wrapper = steps[0][1]
    if job.engine in ("auto", "forest") and not isinstance(job.rounding, tuple):
        try:
            if forest := _one_forest(parsed, wrapper, job.table.names):
                return build(forest, replace(job, engine="forest"))
        except EngineFailure:
            raise
        except Unsupported:
            pass  # The wrapper may convert X to something that its trees do take.
    composition = _composition(wrapper, job.outputs)
    if composition.splits_ties and job.compares_rows:
        raise WrapperRefusal(composition.splits_ties)
    members = list(_members(build, parsed, composition, job))
    job = replace(job, budget=members[-1].engine.job.budget)
    refusals = [
        _of_part(part, member.engine.refusal)
        for part, member in zip(composition.parts, members, strict=True)
        if member.engine.refusal
    ]
    refusal = max(refusals, key=lambda each: isinstance(each, EngineFailure), default=None)
    if refusal and all(member.engine.name == "stacked" for member in members):
        raise refusal
    with _models_own_errors():
        check_composition(job, parsed.model, composition, members)
    for member in members:
        member.job.budget = member.engine.job.budget = job.budget
        member.engine.workspace = Workspace(job.device)  # The plan does not count the check's.
    engine = members[0].engine
    if composition.combine:
        engine = ComposedEngine(job, parsed.model, composition, members)
    engine.refusal = refusal
    return engine


def forms_in(parsed: ParsedModel, names: Sequence[Hashable]) -> Iterator[Form]:
    """A model's flat form, or those of the parts of the wrapper that it is or that it ends in."""
    if not isinstance(parsed.form, Unsupported):
        yield parsed.form
        return
    for _, last in named_steps(parsed.model.original)[-1:]:
        if exact_class(last) in WRAPPERS:
            with suppress(Unsupported):
                for number, part in enumerate(_composition(last, parsed.model.outputs).parts):
                    own = names if part.columns is None else range(len(part.columns))
                    yield from forms_in(_parsed_part(parsed, number, part, own), own)


def _composition(wrapper: Any, outputs: Outputs) -> Composition:
    with reading_model():
        return WRAPPERS[exact_class(wrapper)](wrapper, outputs)


def _one_forest(parsed: ParsedModel, wrapper: Any, names: Sequence[Hashable]) -> ParsedModel | None:
    if "one forest" not in parsed.cache:
        with reading_model():
            form = as_one_forest(wrapper)
        forest = ParsedModel(parsed.model, names)
        vars(forest)["form"] = form
        parsed.cache["one forest"] = form and forest
    found: ParsedModel | None = parsed.cache["one forest"]
    return found


def _parsed_part(
    parsed: ParsedModel, number: int, part: Part, names: Sequence[Hashable]
) -> ParsedModel:
    key = "part", number, names if isinstance(names, range) else tuple(names)
    found: ParsedModel = parsed.cache.setdefault(key, ParsedModel(part.model, names))
    return found


def _members(
    build: Build, parsed: ParsedModel, composition: Composition, job: Job
) -> Iterator[Member]:
    whole, host = job, job.for_model(parsed.model).table
    table = _converted(composition.convert, host, job) if composition.convert else None
    # On a cluster, each part gets the engine and the rounding that it had in the trial.
    agreed = job.rounding if composition.combine else [(job.engine, job.rounding)]
    for number, part in enumerate(composition.parts):
        engine_name, rounding = agreed[number] if agreed else (job.engine, None)
        width = job.width if part.model.classes is None else max(len(part.model.classes), 2)
        own = replace(job, outputs=part.outputs, width=width, engine=engine_name, rounding=rounding)
        if rows := _converted(part.take, table or host, own) if part.take else table:
            data = replace(job.data, table=rows, groups=_groups_of(part, job))
            own = replace(own, data=data, table=rows, original=whole.original or whole)
        try:
            engine = build(_parsed_part(parsed, number, part, own.table.names), own)
        except Unsupported as reason:
            raise _of_part(part, reason) from None
        job = replace(job, budget=engine.job.budget)
        yield Member(engine, part.model, own)


def _groups_of(part: Part, job: Job) -> list[Any]:
    """Each feature's columns in a part's input, which may lack a column of X or repeat it."""
    if part.columns is None:
        return job.groups
    places: list[list[int]] = [[] for _ in job.table.names]
    for place, column in enumerate(part.columns.tolist()):
        places[column].append(place)
    own = ([place for column in group.tolist() for place in places[column]] for group in job.groups)
    return [np.array(sorted(each), np.intp) for each in own]


def _converted(convert: Convert, table: Table, job: Job) -> Table:
    with _models_own_errors():
        given = table.view(slice(0, 256))
        sample = convert(given)
        if sample is not given and not job.budget.try_reserve(
            as_table(sample).row_bytes * table.n_rows
        ):
            raise WrapperRefusal("the copies of X that its parts take do not fit in memory_limit")
        return as_table(convert(table.view(slice(0, table.n_rows))))


@contextmanager
def _models_own_errors() -> Iterator[None]:
    """The stacked engine calls the whole model, which then raises its error itself."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Unsupported | Warning):
            raise
        cause = "memory ran out" if is_out_of_memory(error) else describe(error)
        raise WrapperRefusal(f"its parts could not be run one by one ({cause})") from error


def _of_part(part: Part, reason: Unsupported) -> Unsupported:
    kind = EngineFailure if isinstance(reason, EngineFailure) else WrapperRefusal
    return kind(f"in its part {part.name}, {reason}")
