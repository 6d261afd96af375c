"""What a run returns: host data, with its tables, text forms and plots."""

from gpu_pfi.results.comparison import Comparison
from gpu_pfi.results.result import Result

__all__ = ["Comparison", "Result"]
