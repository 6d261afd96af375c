"""Models that find their columns in a frame by name."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pfi.data.conversion import Names
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.forms import Forest
from gpu_pfi.models.pipelines.wrappers import flat_steps
from gpu_pfi.models.readers.encoding import Encoding


def last_step_names(model: Any, names: Sequence[Hashable]) -> Names:
    """The names of the columns that a model's last step should get, if X has these."""
    for step in reversed(flat_steps(model)[:-1]):
        if hasattr(step, "get_feature_names_out"):
            return list(step.get_feature_names_out())
    return None if isinstance(names, range) else names


def placed(forest: Forest, encode: Encoding, names: Names) -> Forest:
    """The forest with each split on the column of X in which the model finds its feature.

    `names` are only expected. The encoder refuses rows whose columns lie elsewhere.
    """
    assert encode.locate is not None
    try:
        positions = encode.locate(names)
    except Unsupported:  # a step can name its columns and still hand on an array
        positions = encode.locate(None)
    column = np.where(forest.column < 0, -1, positions[forest.column]).astype(np.int32)
    return replace(forest, column=column, encode=replace(encode, positions=positions))
