PYTHON ?= python3
TORCH ?= torch==2.13.0
EXTRAS ?= dev,frameworks
VENV ?= .venv
BIN := $(VENV)/bin

# Pip would take a minute to compile every file. Python caches the few that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-frameworks test-tools test-kubernetes test-versions lint bench bench-keep chaos differential
.PHONY: apart room-for-nccl simgpu test-nccl test-gpu test-gpu-all bench-gpu chaos-nccl chaos-keep chaos-loops chaos-stragglers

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

APART := $(addprefix $(VENV)/,deepspeed torchao trackers oldest)
apart: $(APART)

test-slow: $(VENV)/installed $(APART)
	$(BIN)/pytest -n 4 -m "slow and not extra" $(ARGS)

test-all: $(VENV)/installed $(APART)
	$(BIN)/pytest -n 4 -m ""

test-frameworks: $(VENV)/installed $(VENV)/deepspeed
	$(BIN)/pytest -n 2 -m "" tests/jobs/test_frameworks.py tests/jobs/test_recipes.py

test-tools: $(VENV)/installed $(VENV)/trl .venv-llamafactory/installed
	$(BIN)/pytest -n 2 tests/tools

test-kubernetes: $(VENV)/installed $(VENV)/kubernetes
	PATH=$(abspath $(VENV))/kubernetes/bin:$$PATH $(BIN)/pytest tests/tools/test_kubernetes.py

$(VENV)/kubernetes: | $(VENV)/installed
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge kubernetes-server kubernetes-client etcd

# LLaMA-Factory imports torchaudio, of which torch's CPU build has no match. Text needs none of it.
.venv-llamafactory/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile "$(TORCH)"
	$(@D)/bin/pip install --quiet --no-compile --editable . "accelerate<=1.11.0" "av<=16" "datasets<=4.0.0" \
	peft==0.18.1 transformers==5.6.0 trl==0.24.0 "tyro<0.9" einops fastapi fire matplotlib omegaconf pillow \
	protobuf scipy sentencepiece sse-starlette tiktoken torchdata uvicorn
	$(@D)/bin/pip install --quiet --no-compile --no-deps llamafactory==0.9.5
	touch "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/torchaudio.py" $@

# These have folders of their own, since other frameworks import them wherever they find them.
$(VENV)/deepspeed: | $(VENV)/installed
	$(BIN)/pip install --quiet --target $@.new einops hjson msgpack ninja py-cpuinfo pydantic
	$(BIN)/pip install --quiet --target $@.new --upgrade --no-deps deepspeed
	mv $@.new $@

$(VENV)/torchao: | $(VENV)/installed
	$(BIN)/pip install --quiet --target $@.new --no-deps torchao==0.18.0
	mv $@.new $@

$(VENV)/trackers: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --target $@.new tensorboard wandb "jsonargparse[signatures]==4.39.0"
	mv $@.new $@

$(VENV)/trl: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --target $@.new datasets
	$(BIN)/pip install --quiet --no-compile --target $@.new --upgrade --no-deps peft trl
	mv $@.new $@

# The oldest frameworks that `--keep` knows.
$(VENV)/oldest: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --target $@.new --no-deps transformers==4.57.6 \
	"huggingface_hub<1" "tokenizers<0.23" lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0
	mv $@.new $@

# NCCL on simulated GPUs, in an environment of its own with torch's CUDA build.
NCCL_VENV ?= .venv-nccl
NCCL_TORCH ?= torch==2.14.1
NCCL_GIGABYTES := 10
SIMULATED := SIMGPU_BUILD=$(abspath $(NCCL_VENV))/simgpu tests/simgpu/run $(NCCL_VENV)/bin/python

room-for-nccl:
	@test -e $(NCCL_VENV)/installed || test $$(df -Pk . | awk 'END { print int($$4 / 2^20) }') -ge $(NCCL_GIGABYTES) \
	|| { echo "The NCCL tests cannot run: $(NCCL_TORCH) needs $(NCCL_GIGABYTES) GB of free disk. Free some, and run make test-nccl." >&2; exit 1; }

simgpu: room-for-nccl
	$(MAKE) $(NCCL_VENV)/installed VENV=$(NCCL_VENV) TORCH=$(NCCL_TORCH) EXTRAS=dev,frameworks,simgpu
	$(MAKE) -s -j2 -C tests/simgpu PYTHON=$(abspath $(NCCL_VENV))/bin/python BUILD=$(abspath $(NCCL_VENV))/simgpu

test-nccl: simgpu
	$(SIMULATED) -m pytest -n 4 tests/nccl $(ARGS)

# The same tests on real GPUs, and some timings. These use $(PYTHON) as it is, and install nothing.
test-gpu test-gpu-all bench-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) tests/nccl/quick_check.py $(ARGS)

test-gpu-all:
	$(PYTHON) -m pytest -v -m "" tests/nccl $(ARGS)

bench-gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

# The oldest and the newest of torch and Python. Each pair downloads some gigabytes.
CORE := tests/unit tests/jobs/group tests/jobs/keep tests/jobs/test_cases.py tests/jobs/cli/test_flags.py \
	tests/project/test_contract.py \
	$(addprefix tests/jobs/launch/test_,new_interpreters.py spawn.py standbys.py standby_call.py standby_effects.py wrappers.py)
test-versions:
	$(MAKE) test VENV=.venv-oldest PYTHON=python3.10 TORCH=torch==2.9.0 EXTRAS=dev ARGS="-m '' $(CORE)"
	$(MAKE) test VENV=.venv-newest PYTHON=python3.13 TORCH=torch==2.16.0 EXTRAS=dev,frameworks,simgpu ARGS="-m '' $(CORE)"
	$(MAKE) test-nccl NCCL_VENV=.venv-newest PYTHON=python3.13 NCCL_TORCH=torch==2.16.0

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-compile "$(TORCH)" numpy
	.venv-peers/bin/pip install --quiet nvidia-resiliency-ext==0.4.1 torchft==0.2.0 opentelemetry-sdk==1.39.1
	.venv-peers/bin/pip install --quiet transformers==5.27.1 dlrover==0.6.1 grpcio==1.86.1
	touch $@

bench: $(VENV)/installed .venv-peers/installed
	$(BIN)/pip install --quiet matplotlib
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-keep: $(VENV)/installed .venv-peers/installed
	$(BIN)/python benchmarks/keep.py $(ARGS)

chaos: $(VENV)/installed
	grep -v -e nccl -e '^#' chaos/storm/plan.txt | xargs -L 1 -P 5 $(BIN)/python chaos/storm

differential: $(VENV)/installed
	$(BIN)/python chaos/differential.py $(ARGS)

chaos-keep: $(VENV)/installed
	$(BIN)/python chaos/kept.py $(ARGS)

chaos-loops: $(VENV)/installed
	$(BIN)/python chaos/loops.py $(ARGS)

chaos-stragglers: $(VENV)/installed
	$(BIN)/python chaos/stragglers.py $(ARGS)

chaos-nccl: simgpu
	grep nccl chaos/storm/plan.txt | xargs -L 1 -P 4 env $(SIMULATED) chaos/storm
