"""Fast permutation feature importance, on CUDA and on the CPU."""

from gpu_pfi.comparing import compare_models, compare_subgroups
from gpu_pfi.errors import FallbackWarning
from gpu_pfi.evaluator import Evaluator
from gpu_pfi.importance import permutation_importance, permutations
from gpu_pfi.metrics import Metric
from gpu_pfi.models import Predictor
from gpu_pfi.permuted import plot_permuted
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.correlation import correlated_groups

__all__ = [
    "Comparison",
    "Evaluator",
    "FallbackWarning",
    "Metric",
    "Predictor",
    "Result",
    "compare_models",
    "compare_subgroups",
    "correlated_groups",
    "permutation_importance",
    "permutations",
    "plot_permuted",
]
