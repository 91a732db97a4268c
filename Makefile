PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PLUGINS := $(wildcard plugins/tunerhub-*)
# Tiny models gain nothing from threads. Where a test asks for two, they must not spin while the other core is taken.
pytest_in = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(1)/bin/python -m pytest --numprocesses 2 --dist loadgroup
PYTEST := $(call pytest_in,.venv)
torch_in = $(shell sed -n 's/^torch==//p' $(1))
# The exactness tests that also run on the oldest libraries.
CORE := \
	tests/training/test_exactness.py tests/forward/test_architectures.py tests/preprocessors/test_masks.py \
	tests/preprocessors/test_thinking.py tests/trainers/test_preference.py tests/tuners tests/promises plugins \
	tests/trainers/test_classify.py tests/commands/test_classifiers.py tests/training/test_images.py tests/data/test_photos.py \
	tests/runs/test_resume.py::test_a_run_stopped_at_step_7_resumes_to_the_same_bits \
	tests/commands/test_export.py::test_a_merged_model_has_the_trained_logits_and_a_true_tie_flag
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart test test-fast test-oldest test-oldest-libraries check-gpu lint docs bench bench-answers bench-data bench-memory
.PHONY: bench-trl bench-swift bench-grpo bench-grpo-learning bench-distill bench-classify bench-images
.PHONY: bench-hybrids bench-experts bench-saving bench-streaming

# Fills the target's folder, at the versions in the file $(1). Python's own pip takes twice as long. torch goes first
# and alone, so that nothing else gets to choose its build. Python compiles the few modules that are used, once; pip
# would compile all of them.
pip_install = $(@D)/bin/python -m pip install --quiet --no-compile --constraint $(1)
define fill
test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
$(pip_install) pip==26.3.1
$(pip_install) torch
$(pip_install) --editable '.[dev]' $(PLUGINS:%=--editable %)
touch $@
endef

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(PLUGINS:=/pyproject.toml)
	$(call fill,constraints.txt)

.venv-oldest/torch-%/.installed: pyproject.toml constraints-oldest.txt $(PLUGINS:=/pyproject.toml)
	mkdir -p $(@D)
	sed 's/^torch==.*/torch==$*/' constraints-oldest.txt > $(@D)/constraints.txt
	$(call fill,$(@D)/constraints.txt)

quickstart: install
	$(BIN)/tunerhub train

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) -m 'not slow'

test-oldest: .venv-oldest/torch-$(call torch_in,constraints-oldest.txt)/.installed
	$(call pytest_in,$(<D)) $(CORE)

# For CI, since PyPI's build of the oldest torch brings gigabytes of CUDA.
test-oldest-libraries: .venv-oldest/torch-$(call torch_in,constraints.txt)/.installed
	$(call pytest_in,$(<D)) $(CORE)

# With the user's own Python, whose torch suits the GPU.
check-gpu:
	$(PYTHON) benchmarks/check_gpu.py $(OPTIONS)

docs: install
	$(BIN)/python scripts/reference.py
	$(BIN)/python scripts/promises.py

bench: install
	$(BIN)/python benchmarks/speed.py $(SAMPLES) $(OPTIONS)

bench-answers: install
	$(BIN)/python benchmarks/answers.py $(SAMPLES) $(OPTIONS)

bench-data: install
	$(BIN)/python benchmarks/preparation.py $(SAMPLES)

bench-trl: install
	$(BIN)/python benchmarks/against_trl.py $(OPTIONS)

bench-swift: install
	$(BIN)/python benchmarks/against_swift.py $(SAMPLES) $(OPTIONS)

bench-grpo: install
	$(BIN)/python benchmarks/grpo_speed.py $(SAMPLES) $(OPTIONS)

bench-grpo-learning: install
	$(BIN)/python benchmarks/grpo_learning.py $(OPTIONS)

bench-distill: install
	$(BIN)/python benchmarks/distill_gain.py $(SAMPLES) $(OPTIONS)

bench-classify: install
	$(BIN)/python benchmarks/classification.py $(SAMPLES)

bench-images: install
	$(BIN)/python benchmarks/pictures.py

bench-hybrids: install
	$(BIN)/python benchmarks/hybrids.py $(OPTIONS)

bench-experts: install
	$(BIN)/python benchmarks/expert_adapters.py speed $(OPTIONS)

bench-saving: install
	$(BIN)/python benchmarks/saving.py $(OPTIONS)

bench-streaming: install
	$(BIN)/python benchmarks/streaming.py $(OPTIONS)

bench-memory: install
	$(BIN)/python benchmarks/partitioning.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy $(wildcard plugins/*/tunerhub_*)
	$(BIN)/lint-imports
