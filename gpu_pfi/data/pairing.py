"""Whether rows that are paired by position would pair otherwise by their index labels."""

from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import is_instance


def check_same_order(X: Any, values: Any, argument: str) -> None:
    """Raise ValueError if `values` has the index labels of X in another order.

    Indexes with different labels cannot be meant to pair by label, so they pass.
    """
    own, other = _index_of(X), _index_of(values)
    if own is None or other is None or len(own) != len(other):
        return
    one_library = is_instance(own, "pandas", "Index") == is_instance(other, "pandas", "Index")
    if one_library and own.equals(other):
        return
    own, other = (each.to_pandas() if hasattr(each, "to_pandas") else each for each in (own, other))
    # Codes also match the labels that `equals` tells apart by their dtypes alone.
    codes, labels = own.append(other).factorize(use_na_sentinel=False)
    first, second = np.split(codes, 2)
    shared = all(np.bincount(half, minlength=len(labels)).all() for half in (first, second))
    if not shared or np.array_equal(first, second):
        return
    by_label = (
        f"{argument}.loc[X.index]"
        if own.is_unique
        else f"X and {argument} in one order (labels repeat, so take both from one frame)"
    )
    raise ValueError(
        f"{argument} has the same index labels as X in another order, so its rows could pair by "
        f"label or by position. Pass {by_label} to pair by label, or {argument}.to_numpy() to "
        "pair by position."
    )


def _index_of(data: Any) -> Any:
    labelled = any(is_instance(data, name, "DataFrame", "Series") for name in ("pandas", "cudf"))
    return data.index if labelled else None
