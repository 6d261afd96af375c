"""Fitted models as flat forms. Each family is a module with a table of the classes it reads."""

from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.readers import xgboost
from gpu_pfi.models.readers.identity import Reader, exact_name

_READERS: dict[str, Reader] = {
    **xgboost.READERS,
}


def read(model: object) -> Forest | Linear:
    """The flat form of a fitted model. Raises `Unsupported` for any that is not known exactly."""
    reader = _READERS.get(exact_name(model))
    if reader is None:
        raise Unsupported(f"{type(model).__name__} is not a class that a fast engine reads")
    return reader(model)
