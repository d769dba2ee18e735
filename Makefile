# Each target sets up its own virtual environment, so a fresh clone needs only Python and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q

.PHONY: demo test test-all test-slow test-lowest lint bench

demo: $(VENV)/.with-demo
	$(BIN)/python examples/demo.py $(if $(IMAGE),"$(IMAGE)")

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.with-test
	$(PYTEST) -m slow

test-all: test test-slow

# Declaring, tuning, building, loading and running, on the oldest release of each dependency that pyproject.toml allows.
test-lowest: $(VENV)-lowest/.installed
	$(VENV)-lowest/bin/python -m pytest -q tests/cli tests/runtime/opencl tests/format_1/test_kernel_files.py \
		tests/tuning/test_search.py

lint: $(VENV)/.with-lint $(VENV)/.with-test $(VENV)/.with-bench
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.with-%
$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[pocl,$*]"
	touch $@

$(VENV)-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	grep -oE '"[a-z][][a-z0-9_-]*>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/floors.txt --editable ".[pocl,onnx]" pytest
	touch $@
