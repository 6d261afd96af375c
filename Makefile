# Every target but those for a GPU installs what it needs, into $(VENV) or .venv-lowest.
PYTHON ?= python3
VENV ?= .venv
# More extras to install, such as: make demo EXTRAS=cuda13
EXTRAS ?=
WORKERS ?= 2
# Paths or options for pytest, such as: make test TESTS=tests/metrics
TESTS ?=

comma := ,
more := $(if $(EXTRAS),$(comma)$(EXTRAS))
bin := $(VENV)/bin
pip := $(bin)/python -m pip --quiet --disable-pip-version-check

.PHONY: demo test test-newest test-lowest lint measure-gpu has-gpu test-gpu benchmark-gpu sanitize-gpu

demo: $(VENV)/installed-demo$(more)
	$(bin)/python examples/demo.py

test: $(VENV)/installed-dev$(more)
	$(bin)/python -m pytest -n $(WORKERS) --dist loadgroup $(TESTS)

# xgboost-cpu lags behind xgboost, whose GPU libraries --no-deps leaves out.
test-newest: $(VENV)/installed-dev$(more)
	$(pip) uninstall --yes xgboost-cpu xgboost
	$(pip) install --no-compile --no-deps xgboost
	$(MAKE) test

# With each requirement at its lower bound, which takes Python 3.11.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python -m pytest -n $(WORKERS) --dist loadgroup --ignore tests/cuda

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) .ci/lowest.py > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check \
		--constraint $(@D)/constraints.txt --editable ".[test]"
	touch $@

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
	$(pip) install --no-compile --editable ".[$*]"
	touch $@
