"""The links of scikit-learn's loss objects."""

from collections.abc import Callable
from typing import Any

from gpu_pfi.backend.arrays import Array
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.readers.identity import exact_name

_LINKS: dict[str, Callable[[Array], Array]] = {
    "sklearn.IdentityLink": links.identity,
    "sklearn.LogLink": links.exponential,
    "sklearn.LogitLink": links.sigmoid,
    "sklearn.HalfLogitLink": links.scaled(links.sigmoid, 2.0),
    "sklearn.MultinomialLogit": links.softmax,
}


def link_of(loss: Any) -> Callable[[Array], Array]:
    name = exact_name(loss.link)
    if not (exact_name(loss).startswith("sklearn.") and name.startswith("sklearn.")):
        raise Unsupported("the model has a custom loss")
    if name not in _LINKS:
        raise EngineFailure(f"the model's loss has the unknown link {name}")
    return _LINKS[name]
