PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST = $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
OLDEST ?= .venv-oldest

.PHONY: run test test-gpu test-oldest test-all check lint docs bench bench-gpu gpu
run: .venv/.core
	$(BIN)/python train.py data=indexed $(ARGS)

test: SELECTION := -m "not exhaustive"
test-all: SELECTION := --hypothesis-profile thorough
test-all: .venv/.drills
# The tests start many processes, which would each compile the source where Python is told to keep no bytecode.
test test-all: .venv/.dev
	$(BIN)/python -m compileall -q hyper_parallel
	$(PYTEST) $(SELECTION) $(ARGS)

# One process, since the tests share the devices. With the variable, a process that has looked for a GPU may still fork.
test-gpu: gpu
	PYTORCH_NVML_BASED_CUDA_CHECK=1 $(BIN)/pytest -m gpu $(ARGS)

test-oldest: BIN := $(OLDEST)/bin
test-oldest: $(OLDEST)/.installed
	$(BIN)/python -m compileall -q hyper_parallel
	$(PYTEST) -m "not exhaustive" $(ARGS)

check: lint
	$(PYTEST) -m "not slow and not exhaustive" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/python -m mkdocs build --strict

bench: .venv/.bench
	for name in loader cold tokens resume planning packing balance prepare chat stream blend recipes gpt storage omni context_parallel model_step rollouts preference repack \
			selection chosen set_weights blocks shards scale; do \
		echo "== $$name"; $(BIN)/python benchmarks/$$name.py $(ARGS) || exit 1; \
	done

bench-gpu: gpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# Without a GPU this fails, so that skipped tests do not pass for a result. The kernels here need no compiler to install.
gpu: .venv/.dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no CUDA device.')"
	$(PIP) liger-kernel flash-linear-attention

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[test]' liger-kernel
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps torchtitan
	touch $@ .venv/.core

.venv/.drills: .venv/.dev
	$(PIP) --no-build-isolation --editable '.[dev,drills]'
	touch $@

.venv/.bench: .venv/.dev
	$(PIP) --editable '.[dev,bench]'
	touch $@
