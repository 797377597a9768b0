PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
NATIVE := $(shell find csrc -type f) CMakeLists.txt pyproject.toml
CXX_FILES = $(shell find csrc tests benchmarks -name '*.cc' -o -name '*.h')

# The tests start the command hundreds of times, and should not compile it each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu benchmarks lint format install wheel clean

demo: install
	@printf '\n== A real job in which one rank ran out of data\n'
	$(BIN)/nccl-prof diagnose tests/field/torch-hang-uneven
	@printf '\n== A real job with a slow pipeline stage\n'
	$(BIN)/nccl-prof diagnose tests/field/threads-pipe-stage
	@printf '\n== What would a slower network do to Llama 3 70B? This is simulated.\n'
	$(BIN)/nccl-prof simulate llama3-70b --steps 1 --sweep nic=400Gb/s,200Gb/s,100Gb/s
	@printf '\n== A simulated job with a late rank and a slow channel\n'
	rm -rf build/demo
	$(BIN)/nccl-prof simulate 3d --fault straggler,rank=11,cause=gpu,delay=3ms,from_step=10 \
	  --fault slow_channel,channel=6,factor=1.5 -o build/demo
	$(BIN)/nccl-prof report build/demo --html build/demo.html

PYTEST_IN_PARALLEL := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -p no:benchmark

test: $(VENV)/.test
	$(PYTEST_IN_PARALLEL)

# These judge plugins and live runs by the real clock, so they must not share the machine with a compiler.
NEED_A_QUIET_MACHINE := tests/integration/simulator/test_check_plugin.py tests/integration/simulator/test_live.py

test-slow: $(VENV)/.test $(VENV)/.lint
	$(PYTEST_IN_PARALLEL) -m 'slow and not gpu' $(addprefix --ignore ,$(NEED_A_QUIET_MACHINE))
	$(BIN)/python -m pytest -m 'slow and not gpu' $(NEED_A_QUIET_MACHINE)

test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest -m gpu

benchmarks: $(VENV)/.test
	$(BIN)/python -m pytest benchmarks

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	printf '%s\n' $(filter %.cc,$(CXX_FILES)) | xargs -P $$(nproc) -I FILE $(BIN)/clang-tidy --quiet FILE -- \
	  -std=c++17 -Icsrc '-DNCCL_PROF_VERSION="0"' '-DNCCL_PROF_CUPTI_WHEN_BUILT=""' \
	  -isystem $(VENV)/lib/python*/site-packages/nvidia/cu13/include \
	  -isystem "$$($(BIN)/python -m nanobind --include_dir)" \
	  -isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

format: $(VENV)/.lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

install: $(VENV)/.installed

wheel:
	PYTHON=$(PYTHON) tools/build-wheel

clean:
	rm -rf $(VENV) build dist

# The build tools stay in the environment, so that a change to csrc/ rebuilds only what it touches.
# NVIDIA's wheels are there for CUPTI's headers.
$(VENV)/.created: Makefile
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'scikit-build-core>=0.11' 'nanobind>=2.5' cmake ninja 'nvidia-cuda-cupti==13.0.*' 'nvidia-cuda-runtime==13.0.*'
	touch $@

BUILD = PATH="$(abspath $(BIN)):$$PATH" $(PIP) install --no-build-isolation --config-settings=build-dir=$(VENV)/build

$(VENV)/.installed: $(VENV)/.created $(NATIVE)
	@echo "Building nccl-prof in $(VENV); the first time takes a minute or two."
	@$(BUILD) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | install
	@$(BUILD) --editable '.[$*]'
	@touch $@
