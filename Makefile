PYTHON ?= python$(file < .python-version)
VENV ?= .venv
# Installed before the package, to choose a build of torch: make test TORCH=torch==2.13.0
TORCH ?= torch
BIN := $(VENV)/bin
CONDA := $(abspath $(VENV))/conda

.PHONY: demo test test-conda lint bench

demo: $(VENV)/has-demo
	$(BIN)/python tutorials/01_quickstart.py

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup

# conda-forge's Python lacks some of the system's calls. It borrows the packages of $(VENV), and needs micromamba.
test-conda: $(VENV)/has-dev
	micromamba create --quiet --yes --prefix $(CONDA) --channel conda-forge \
		python=$$($(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")')
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(CONDA)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(CONDA)/bin/python -m pytest tests/collectors/test_rows.py tests/collectors/test_free_running.py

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
