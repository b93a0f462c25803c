PYTHON ?= python3
TOOLCHAINS ?= $(HOME)/.cache/op-builder-toolchains
VERSIONS ?= $(HOME)/.cache/op-builder-versions
BIN := .venv/bin
NATIVE = $(shell git ls-files '*.h' '*.cpp' '*.cu' '*.sycl')
SHELL := bash

.PHONY: demo test test-toolchains test-versions gpu bench lint format toolchains

demo: .venv/runs
	$(BIN)/python examples/demo.py

test: .venv/tests
	$(BIN)/python -m pytest -q -n 2 -m "not toolchains and not slow"

test-toolchains: toolchains
	source $(TOOLCHAINS)/env.sh && $(BIN)/python -m pytest -q -n 2 -m "toolchains or slow"

test-versions: toolchains
	source $(TOOLCHAINS)/env.sh && scripts/test-versions.sh $(VERSIONS)

# On a machine with an NVIDIA GPU, in its own Python. It also runs the AVX-512 paths, which not every CPU has.
gpu:
	$(PYTHON) -m pytest -q -n 8 -m "not toolchains" -k "gpu or avx512"
	$(PYTHON) -m benchmarks --quick

bench: toolchains
	source $(TOOLCHAINS)/env.sh && $(BIN)/python -m benchmarks && $(BIN)/python -m benchmarks.soak

lint: .venv/tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/tests
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

toolchains: .venv/tests
	scripts/install-toolchains.sh $(TOOLCHAINS) $(BIN)/python

.venv/runs: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet $(shell grep '^torch==' requirements-dev.txt) numpy --editable .
	touch $@

.venv/tests: .venv/runs requirements-dev.txt requirements-peers.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --requirement requirements-peers.txt
	touch $@
