"""Speed and memory, beside the alternatives. Each command takes --help.

python -m benchmarks [JOB ...]      CPU jobs beside scikit-learn
python -m benchmarks.costs          what options and larger sizes cost
python -m benchmarks.startup        import and first calls
python -m benchmarks.large          data beyond the memory limit
python -m benchmarks.cluster        two Dask workers against one
python -m benchmarks.training       what a callback adds to a fit
python -m benchmarks.coverage       how often intervals hold the truth
python -m benchmarks.chart TABLE    a picture of a saved CPU table
python -m benchmarks.gpu [JOB ...]  GPU jobs beside tuned CuPy and torch loops
"""
