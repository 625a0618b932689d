PYTHON ?= python3
VENV ?= .venv
# Installed before the package, to choose a build of torch: make test TORCH=torch==2.13.0
TORCH ?= torch
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/has-demo
	$(BIN)/python tutorials/01_quickstart.py

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.collection

$(VENV)/has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
