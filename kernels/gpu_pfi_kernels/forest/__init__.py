"""The kernels of the forest engine."""
