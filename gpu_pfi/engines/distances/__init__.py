"""Kernel machines and neighbours, in whose distances a column is one term."""
