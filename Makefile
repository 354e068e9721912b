# Each target does its own set-up. It uses the active Python if that has torch, and otherwise
# creates $(VENV). PYTHON=... names another.
VENV ?= .venv
ifndef PYTHON
HAS_TORCH := $(shell python3 -c "import importlib.util as u; print(u.find_spec('torch') and 1)")
PYTHON := $(if $(filter 1,$(HAS_TORCH)),python3,$(abspath $(VENV))/bin/python)
endif
SHELL := bash
.SHELLFLAGS := -o pipefail -c
.DELETE_ON_ERROR:
JOBS := $(shell nproc)
export MAX_JOBS ?= $(JOBS)
# An install builds for every usual card, which takes several times as long.
export TORCHCLOSE_ARCH_LIST_WITHOUT_GPU ?= 9.0+PTX
# Finds the tools of an environment that is not activated.
export PATH := $(if $(findstring /,$(PYTHON)),$(dir $(PYTHON)):)$(PATH)

CXX_FILES = $(shell find csrc tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: demo build test test-quick test-large test-sweep bench gpu-check lint tidy clean
.PHONY: requirements auditwheel wheel wheel-check source-check python-check test-devices

demo: build
	$(PYTHON) examples/attention.py

ENVIRONMENT = $(filter %/bin/python,$(PYTHON))
requirements: $(ENVIRONMENT)
	$(PYTHON) -m pip install --quiet --requirement requirements-dev.txt

build: requirements
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable .

$(abspath $(VENV))/bin/python:
	python3 -m venv $(VENV)

ON_STRICT_DEVICE = $(PYTHON) -m pytest --strict-device --numprocesses=$(JOBS) --maxprocesses=8

# xdist would start test_docs.py late, for its few tests, although it takes the longest.
test: build googletest
	$(MAKE) --silent --jobs=$(JOBS) native
	$(NATIVE)/core_test --gtest_brief=1
	$(PYTHON) -m pytest --numprocesses=$(JOBS) --maxprocesses=8 --dist=loadfile --no-loadscope-reorder
	$(ON_STRICT_DEVICE)

# Without the tests that start a process or a compiler, or take over a second.
QUICK = -m 'not (slow or large or sweep)'
test-quick: build
	$(PYTHON) -m pytest $(QUICK) --numprocesses=$(JOBS) --maxprocesses=8

test-devices: build
	$(ON_STRICT_DEVICE)

test-large: build
	$(PYTHON) -m pytest -m large

# SWEEP=tests/kernel leaves out the gradient check's, which takes half an hour.
test-sweep: build
	$(PYTHON) -m pytest -m sweep --numprocesses=$(JOBS) $(SWEEP)

bench: build
	$(PYTHON) benchmarks/run.py $(BENCH)

# Installs nothing, so that it runs offline.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(GPU_CHECK)

# A manylinux wheel in dist. WHEEL=--help lists the options.
wheel: auditwheel
	$(PYTHON) tools/build_wheel.py $(WHEEL)

wheel-check: auditwheel requirements
	$(PYTHON) tools/wheel_check.py wheel $(WHEEL_CHECK)

source-check: requirements
	$(PYTHON) tools/wheel_check.py source $(WHEEL_CHECK)

python-check: build
	$(PYTHON) tools/python_check.py $(PYTHON_CHECK)

auditwheel: $(ENVIRONMENT)
	$(PYTHON) -m pip install --quiet 'auditwheel>=6.2'

lint: build
	$(PYTHON) -m pip install --quiet 'ruff==0.17.*' 'mypy==2.5.*' 'import-linter==2.*' types-tqdm
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	lint-imports --no-cache
	clang-format --dry-run --Werror $(CXX_FILES)
	$(MAKE) --no-print-directory --jobs=$(JOBS) --keep-going tidy

# For an editor, and for clang-tidy. Without nvcc, there are no headers for the CUDA runtime.
compile_commands.json: $(CXX_FILES) csrc/flags.mk tools/compile_commands.py
	$(PYTHON) tools/compile_commands.py $(UNITS) > $@

UNITS = $(filter %.cpp %.cu,$(CXX_FILES))
tidy: $(UNITS:%=tidy/%)

tidy/%: compile_commands.json
	@echo clang-tidy $*
	@clang-tidy --quiet -p . $*

clean:
	rm -rf build dist *.egg-info compile_commands.json torchclose/{_lib,_build.py,*.so}

include tests/native.mk
