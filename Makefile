PYTHON ?= python3
VENV ?= .venv
# The newest torch that the tests have passed on.
PINS ?= "torch<2.15"
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Two workers: each runs multi-threaded kernels, and they would share a GPU.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: help install lint test test-all test-install test-ecosystem test-oldest stress bench bench-full bench-surface bench-sweep \
	bench-host bench-gpu bench-docs

help: ## List these jobs
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-14s %s\n", $$1, $$2 }' Makefile

$(READY): pyproject.toml setup.py $(shell find csrc/cpu -type f)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[dev]" $(PINS)
	touch $@

install: $(READY) ## Make the virtual environment and build the kernels; every other job does this first

lint: $(READY) ## ruff on all code, and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(READY) ## The test suite, on the GPU too if there is one
	$(PYTEST)

test-all: $(READY) ## With the exhaustive tests: every tile on every card, Clang, Arm, huge tensors
	$(PYTEST) --exhaustive

test-install: $(READY) ## Build the sdist and the wheel, and use them outside the checkout
	$(BIN)/python -m pytest --exhaustive tests/test_install.py -k "not git"

test-ecosystem: $(READY) ## The recipes for Lightning, Hugging Face and Opacus; installs those packages
	$(BIN)/python -m pip install -e ".[ecosystem]" $(PINS)
	$(BIN)/python -m pytest --exhaustive tests/integration/test_ecosystem.py

test-oldest: ## The test suite on torch 2.11 with Triton 3.6
	$(MAKE) test VENV=.venv-oldest PINS='torch==2.11.0 "numpy<2.4"'

stress: $(READY) ## 20,000 random problems against the reference
	$(BIN)/python -m tests.stress --count 20000

bench: $(READY) ## A quick benchmark against mask-based convolution, on the GPU if there is one
	$(BIN)/python -m benchmarks quick

bench-full: $(READY) ## Every workload on the CPU
	$(BIN)/python -m benchmarks full --output benchmarks/results/cpu.json

bench-surface: $(READY) ## Every way to call the layer, worst ratio first
	$(BIN)/python -m benchmarks surface --output benchmarks/results/cpu-surface.json

bench-host: $(READY) ## The host's time for a step on tiny tensors; needs no GPU
	$(BIN)/python -m benchmarks host --output benchmarks/results/cpu-host.json

bench-sweep: $(READY) ## Random CPU shapes against a mask
	$(BIN)/python -m benchmarks.sweep

bench-gpu: $(READY) ## The GPU tests and benchmarks, in under 10 minutes
	$(BIN)/python -m benchmarks gpu --output benchmarks/results/gpu.json

bench-docs: $(READY) ## Rewrite the docs' tables and plots from the result files
	$(BIN)/python -m benchmarks.report README.md docs/benchmarks.md
