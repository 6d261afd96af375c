"""scikit-learn's multi-layer perceptrons."""

from gpu_pfi.models.readers.base import Reader

READERS: dict[str, Reader] = {}
