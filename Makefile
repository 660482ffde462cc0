PYTHON ?= python3
TORCH ?= torch==2.13.0
EXTRAS ?= dev,frameworks
VENV ?= .venv
BIN := $(VENV)/bin

# Pip would take a minute to compile every file. Python caches the few that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-frameworks test-versions lint bench chaos

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	$(BIN)/pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	$(BIN)/python -c "import torch._dynamo"
	touch $@

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/pytest -n 4 $(ARGS)

test-slow: $(VENV)/installed
	$(BIN)/pytest -n 4 -m slow

test-all: $(VENV)/installed
	$(BIN)/pytest -n 4 -m ""

test-frameworks: $(VENV)/installed
	$(BIN)/pytest -n 2 -m "" tests/jobs/test_frameworks.py

# The oldest and the newest of torch and Python. Each pair downloads some gigabytes.
CORE := tests/unit tests/jobs/group tests/jobs/test_cases.py tests/jobs/cli/test_flags.py \
	$(addprefix tests/jobs/launch/test_,new_interpreters.py spawn.py standbys.py standby_call.py)
test-versions:
	$(MAKE) test VENV=.venv-oldest PYTHON=python3.10 TORCH=torch==2.9.0 EXTRAS=dev ARGS="-m '' $(CORE)"
	$(MAKE) test VENV=.venv-newest PYTHON=python3.13 TORCH=torch==2.16.0 EXTRAS=dev ARGS="-m '' $(CORE)"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-compile "$(TORCH)" numpy
	.venv-peers/bin/pip install --quiet nvidia-resiliency-ext==0.4.1 torchft==0.2.0 opentelemetry-sdk==1.39.1
	touch $@

bench: $(VENV)/installed .venv-peers/installed
	$(BIN)/pip install --quiet matplotlib
	$(BIN)/python benchmarks/run.py $(ARGS)

chaos: $(VENV)/installed
	$(BIN)/python chaos/storm.py $(ARGS)
