"""scikit-learn's kernel machines and nearest neighbours."""

from gpu_pfi.models.readers.base import Reader

READERS: dict[str, Reader] = {}
