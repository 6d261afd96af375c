"""Arithmetic on plain arrays, written once for the CPU and for CUDA."""
