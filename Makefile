# Every target but those for a GPU installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More extras to install, such as: make demo EXTRAS=cuda13
EXTRAS ?=
WORKERS ?= 2

comma := ,
more := $(if $(EXTRAS),$(comma)$(EXTRAS))
bin := $(VENV)/bin

.PHONY: demo test lint test-gpu measure-gpu

demo: $(VENV)/installed-demo$(more)
	$(bin)/python examples/demo.py

test: $(VENV)/installed-dev$(more)
	$(bin)/python -m pytest -n $(WORKERS) --dist loadgroup

lint: $(VENV)/installed-dev$(more)
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy
	$(bin)/lint-imports

# For a machine that has CuPy, numba-cuda and pytest-xdist already.
test-gpu:
	$(PYTHON) -c "import cupy; cupy.arange(2).sum().get()"
	PYTHONPATH=.:kernels $(PYTHON) -m pytest -n $(WORKERS) -m gpu

measure-gpu: test-gpu
	mkdir -p output
	PYTHONPATH=.:kernels $(PYTHON) -m benchmarks.gpu --seconds 240 --output output/gpu.md

$(bin)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(bin)/python
	$(bin)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@
