PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PLUGINS := $(wildcard plugins/tunerhub-*)

.PHONY: install quickstart test test-fast lint bench bench-data bench-memory

install: $(INSTALLED)

# torch goes first and alone, so that nothing else gets to choose its build.
$(INSTALLED): pyproject.toml constraints.txt $(PLUGINS:=/pyproject.toml)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]' $(PLUGINS:%=--editable %)
	touch $@

quickstart: install
	$(BIN)/tunerhub train

test: install
	$(BIN)/python -m pytest

test-fast: install
	$(BIN)/python -m pytest -m 'not slow'

bench: install
	$(BIN)/python benchmarks/speed.py $(SAMPLES) $(OPTIONS)

bench-data: install
	$(BIN)/python benchmarks/preparation.py $(SAMPLES)

bench-memory: install
	$(BIN)/python benchmarks/partitioning.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy $(wildcard plugins/*/tunerhub_*)
	$(BIN)/lint-imports
