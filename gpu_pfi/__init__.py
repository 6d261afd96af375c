"""Fast permutation feature importance, on CUDA and on the CPU.

Start with `permutation_importance`. To see which engine, kernel, tile and threads a call takes, set
the level of the logger "gpu_pfi" to DEBUG.
"""

from gpu_pfi.comparing import compare_models, compare_subgroups
from gpu_pfi.comparing_outputs import compare_outputs
from gpu_pfi.cross_validation import cv_importance
from gpu_pfi.errors import FallbackWarning
from gpu_pfi.evaluator import Evaluator
from gpu_pfi.importance import permutation_importance, permutations, plot_permuted
from gpu_pfi.metrics import Metric
from gpu_pfi.models import Predictor
from gpu_pfi.out_of_bag import oob_importance
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.correlation import correlated_groups
from gpu_pfi.version import __version__ as __version__

__all__ = [
    "Comparison",
    "Evaluator",
    "FallbackWarning",
    "Metric",
    "Predictor",
    "Result",
    "compare_models",
    "compare_outputs",
    "compare_subgroups",
    "correlated_groups",
    "cv_importance",
    "oob_importance",
    "permutation_importance",
    "permutations",
    "plot_permuted",
]

# A pickle names a class by its module, and only this one's name is sure to stay.
for _public in Comparison, Evaluator, FallbackWarning, Metric, Predictor, Result:
    _public.__module__ = __name__
