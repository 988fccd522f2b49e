PYTHON ?= python3
KAGGLE_PYTHON ?= python3.12
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
EXTRA ?= dev
TESTS ?= tests
COMPILE ?= --no-compile
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(COMPILE) --constraint $(CONSTRAINTS)
HAS_GPU := nvidia-smi --list-gpus >/dev/null 2>&1
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal --durations 15

# pip compiles nothing, which saves minutes; Python compiles the few files that are used, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-kaggle test-xla test-gpu gpu gpu-installed lint bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.$(EXTRA)
	$(PYTEST) -m "not exhaustive" $(TESTS)

test-all: $(VENV)/.$(EXTRA)
	$(PYTEST)

test-kaggle:
	$(MAKE) test PYTHON=$(KAGGLE_PYTHON) VENV=.venv-kaggle CONSTRAINTS=constraints-kaggle.txt EXTRA=test

test-xla:
	$(MAKE) test VENV=.venv-xla CONSTRAINTS=constraints-xla.txt EXTRA=test-xla TESTS=tests/xla

test-gpu: $(VENV)/.$(EXTRA)
	$(BIN)/python -m pytest -m gpu

# It takes $(PYTHON) as it is if that has a torch with CUDA, and then needs no network.
gpu:
	@$(HAS_GPU) || { echo "make gpu needs an NVIDIA GPU, and nvidia-smi lists none." \
	  "To rehearse on a CPU: $(BIN)/python -m benchmarks.gpu --quick"; exit 1; }
	@if $(PYTHON) -c "import numpy, psutil, pynvml, pytest, torch; assert torch.version.cuda, 'no CUDA'"; \
	  then $(PYTHON) -m benchmarks.gpu; else $(MAKE) gpu-installed; fi

# Kaggle's releases all use CUDA 12. The newest mix 12 and 13, whose packages overwrite each other.
# pip compiles here, so that the ten minutes don't go to that.
gpu-installed: export COMPILE = --compile
gpu-installed:
	$(MAKE) .venv-gpu/.gpu VENV=.venv-gpu CONSTRAINTS=constraints-kaggle.txt
	-$(MAKE) .venv-composer/.composer VENV=.venv-composer CONSTRAINTS=constraints-composer.txt
	.venv-gpu/bin/python -m benchmarks.gpu $$(test -e .venv-composer/.composer \
	  && echo --composer-python .venv-composer/bin/python)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

# One stamp file for each extra that has been installed.
$(VENV)/.%: setup.cfg $(CONSTRAINTS) | $(VENV)/.base
	$(INSTALL) --editable ".[$*]"
	touch $@

# On Linux, PyPI's torch brings gigabytes of CUDA libraries. A CPU build that is there first stays.
$(VENV)/.base: $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@test "$$(uname)" != Linux || $(HAS_GPU) \
	  || $(INSTALL) --no-deps --retries 1 --timeout 10 --index-url $(TORCH_CPU_INDEX) torch \
	  && touch $@ \
	  || echo "No CPU build of torch came from $(TORCH_CPU_INDEX). Taking the usual one, with CUDA."
