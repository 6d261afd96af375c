"""What every entry point does: bind the metrics, place the data, run an engine, report."""

from gpu_pfi.evaluation.evaluation import Evaluation

__all__ = ["Evaluation"]
