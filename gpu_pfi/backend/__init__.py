"""The devices, threads and memory that a run uses."""
