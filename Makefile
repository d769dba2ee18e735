# Each target sets up its own virtual environment, so a fresh clone needs only Python and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q

.PHONY: demo test test-all test-slow lint bench

demo: $(VENV)/.with-demo
	$(BIN)/python examples/demo.py $(if $(IMAGE),"$(IMAGE)")

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.with-test
	$(PYTEST) -m slow

test-all: test test-slow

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
