"""Which of many p-values to believe, at a given false discovery rate."""

from numbers import Real

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.options import require


def check_fdr(fdr: object) -> None:
    holds = isinstance(fdr, Real) and 0 < float(fdr) < 1
    require(holds, "fdr", fdr, "a false discovery rate between 0 and 1, such as 0.1")


def benjamini_hochberg(p_values: HostArray, fdr: float) -> HostArray:
    """Return a mask of the discoveries. A NaN counts as a test, and is never one of them."""
    ordered, count = np.sort(p_values), len(p_values)
    passed = ordered[ordered <= fdr * np.arange(1, count + 1) / count]
    return np.asarray(p_values <= passed.max(initial=-1))
