"""Predictions to scores. A metric knows nothing of models beyond the kind of output it takes."""

from gpu_pfi.metrics.custom import Metric

__all__ = ["Metric"]
