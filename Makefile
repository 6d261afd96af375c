# Every target but those for a GPU installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More extras to install, such as: make demo EXTRAS=cuda13
EXTRAS ?=
WORKERS ?= 2

comma := ,
more := $(if $(EXTRAS),$(comma)$(EXTRAS))
bin := $(VENV)/bin

.PHONY: demo test lint measure-gpu has-gpu test-gpu benchmark-gpu sanitize-gpu

demo: $(VENV)/installed-demo$(more)
	$(bin)/python examples/demo.py

test: $(VENV)/installed-dev$(more)
	$(bin)/python -m pytest -n $(WORKERS) --dist loadgroup

lint: $(VENV)/installed-dev$(more)
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy
	$(bin)/lint-imports

# For a machine that has CuPy, numba-cuda, pytest-xdist and compute-sanitizer already.
gpu_python := PYTHONPATH=.:kernels $(PYTHON)

measure-gpu: has-gpu
	$(MAKE) --keep-going --jobs=1 test-gpu benchmark-gpu sanitize-gpu

has-gpu:
	$(PYTHON) -c "import cupy; cupy.arange(2).sum().get()"
	mkdir -p output

test-gpu: has-gpu
	$(gpu_python) -m pytest -n auto --maxprocesses 14 -m gpu

benchmark-gpu: has-gpu
	$(gpu_python) -m benchmarks.gpu --seconds 180 --output output/gpu.md

sanitize-gpu: sanitize-memcheck sanitize-racecheck

sanitize-%: has-gpu
	PYTHONPATH=.:kernels compute-sanitizer --tool $* --report-api-errors no --error-exitcode 1 \
		--log-file output/$*.txt $(PYTHON) -m pytest tests/cuda/test_every_kernel.py

$(bin)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(bin)/python
	$(bin)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@
