PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PLUGINS := $(wildcard plugins/tunerhub-*)
# Tiny models gain nothing from threads. Where a test asks for two, they must not spin while the other core is taken.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart test test-fast lint docs bench bench-data bench-memory bench-dpo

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
