"""What follows the `@` in a metric's name, and how the model supplies it where that is left out."""

import math
from dataclasses import replace
from typing import Any

from gpu_pfi.metrics.base import Definition, Parameter, Unsuited
from gpu_pfi.models import Model
from gpu_pfi.models.objective import Objective


def _direction(objective: Objective) -> str | None:
    """A regressor estimates the times, but a Poisson model is as often fitted to the events."""
    return "time" if objective.predicts == "y" and objective.power != 1 else objective.predicts


POWER = Parameter(
    "the power",
    allowed="a number of 1 or more, or of 0 or less",
    example="1.5",
    convert=float,
    allows=lambda power: math.isfinite(power) and not 0 < power < 1,
    of_model=lambda objective: objective.power,
    keyword="power",
)
QUANTILE = Parameter(
    "the quantile",
    allowed="a number from 0 to 1",
    example="0.9",
    convert=float,
    allows=lambda level: 0 <= level <= 1,
    of_model=lambda objective: objective.quantile,
    keyword="alpha",
)
CUTOFF = Parameter(
    "the number of places",
    allowed="a whole number from 1 up",
    example="10",
    convert=int,
    allows=lambda places: places > 0,
    of_model=lambda objective: objective.cutoff,
    optional=True,
)
DIRECTION = Parameter(
    "the direction",
    allowed="'risk' if higher predictions mean sooner events, or 'time' if they mean later ones",
    example="risk",
    convert=str,
    allows=lambda direction: direction in ("risk", "time"),
    of_model=_direction,
    in_name=False,
)


def converted(parameter: Parameter, given: Any) -> Any:
    """The setting that this text or number stands for; None if it is not allowed."""
    try:
        setting = parameter.convert(given)
    except (TypeError, ValueError):
        return None
    return setting if parameter.allows(setting) else None


def with_given_setting(definition: Definition, text: str) -> Definition:
    name, parameter = definition.name, definition.parameter
    if parameter is None:
        raise ValueError(f"metric='{name}@{text}' takes nothing after an @. Pass {name!r}.")
    if (setting := converted(parameter, text)) is None:
        raise ValueError(
            f"metric='{name}@{text}' is not allowed: {parameter.meaning} after the @ must be "
            f"{parameter.allowed}, as in '{name}@{parameter.example}'."
        )
    return _named_with(definition, setting)


def with_model_setting(definition: Definition, model: Model) -> Definition:
    """The definition as it stands for this model."""
    name, parameter = definition.name, definition.parameter
    if parameter is None or definition.setting is not None:
        return definition
    if (setting := converted(parameter, parameter.of_model(model.objective))) is None:
        if parameter.optional:
            return definition
        raise Unsuited(
            f"metric {name!r} needs {parameter.meaning}, which this model does not tell. Put it "
            f"after an @, as in '{name}@{parameter.example}'. It is {parameter.allowed}."
        )
    return (_named_with if parameter.in_name else replace)(definition, setting=setting)


def _named_with(definition: Definition, setting: Any) -> Definition:
    text = str(setting).removesuffix(".0")
    return replace(definition, name=f"{definition.name}@{text}", setting=setting)
