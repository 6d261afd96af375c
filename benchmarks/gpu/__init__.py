"""The GPU jobs: `python -m benchmarks.gpu [JOB ...]`."""
