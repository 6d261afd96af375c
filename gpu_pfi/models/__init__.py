"""Users' models behind one interface."""

from gpu_pfi.models.adapters import adapt
from gpu_pfi.models.adapters.columns import check_columns
from gpu_pfi.models.adapters.functions import Predictor
from gpu_pfi.models.base import Model, Output

__all__ = ["Model", "Output", "Predictor", "adapt", "check_columns"]
