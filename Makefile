PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PLUGINS := $(wildcard plugins/tunerhub-*)
# Tiny models gain nothing from threads. Where a test asks for two, they must not spin while the other core is taken.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
# Python compiles the few modules that are used, once; pip would compile all of them.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart test test-fast lint docs bench bench-data bench-memory bench-dpo

install: $(INSTALLED)

# Python's own pip takes twice as long. torch goes first and alone, so that nothing else gets to choose its build.
$(INSTALLED): pyproject.toml constraints.txt $(PLUGINS:=/pyproject.toml)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) pip==26.3.1
	$(PIP_INSTALL) torch==2.13.0
	$(PIP_INSTALL) --editable '.[dev]' $(PLUGINS:%=--editable %)
	touch $@

quickstart: install
	$(BIN)/tunerhub train

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) -m 'not slow'

docs: install
	$(BIN)/python scripts/reference.py
	$(BIN)/python scripts/promises.py

bench: install
	$(BIN)/python benchmarks/speed.py $(SAMPLES) $(OPTIONS)

bench-data: install
	$(BIN)/python benchmarks/preparation.py $(SAMPLES)

bench-dpo: install
	$(BIN)/python benchmarks/dpo_against_trl.py

bench-memory: install
	$(BIN)/python benchmarks/partitioning.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy $(wildcard plugins/*/tunerhub_*)
	$(BIN)/lint-imports
