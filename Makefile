# Each target sets up what it needs. .venv has no torch; .venv-full adds the oracles and the speed peers.
PYTHON ?= python3
BASE := .venv/bin
FULL := .venv-full/bin
GPU_SITE := $(CURDIR)/build/gpu-site
GPU_PYTHON ?= 3.12
GPU_LOADERS := $(GPU_SITE)/loaders/usr/lib/x86_64-linux-gnu
ON_GPU = PYTHONPATH=$(GPU_SITE) LD_LIBRARY_PATH=$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(GPU_LOADERS) $(PYTHON)
SOURCES := pyproject.toml $(wildcard native/*.* native/*/*.* native/*/*/*.*)
# Tests use only these packages' prompts and models, which need neither their dependencies nor their Python version.
PROMPT_ORACLES := onejev==0.1.1 mlx-decision==1.0.0 clef-finetune==0.1.0 ollajev==0.4.0

# Tests run in a process for each core, so NumPy and torch get one thread in each.
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
PARALLEL = --numprocesses $(JOBS) --maxprocesses 8 --dist loadgroup --no-loadscope-reorder

# Tests start hundreds of processes, and without bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# With ccache, one compilation of the kernels serves both environments and the wheel's tests.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CCACHE_BASEDIR := $(CURDIR)
endif

.PHONY: install demo test test-full lint verify bench gpu-kit test-gpu bench-gpu gpu-site clean

install: .venv/installed

demo: .venv/installed
	$(BASE)/python examples/triage.py

test: .venv/installed
	$(ONE_THREAD) $(BASE)/pytest -q $(PARALLEL) -m "not full and not verify and not gpu"

test-full: test .venv-full/installed
	$(ONE_THREAD) $(FULL)/pytest -q $(PARALLEL) -m "full and not verify and not gpu" --durations=20

lint: .venv-full/installed
	$(FULL)/ruff check
	$(FULL)/ruff format --check
	$(FULL)/mypy
	$(FULL)/lint-imports
	$(FULL)/clang-format --dry-run --Werror $(shell find native -name '*.h' -o -name '*.cpp')

verify: .venv-full/installed
	$(FULL)/pytest -q -raP -m "verify and not gpu"
	ALL_EXAMPLES=1 $(ONE_THREAD) $(FULL)/pytest -q $(PARALLEL) -m "hypothesis and not verify and not gpu"

bench: .venv-full/peers
	$(FULL)/python -m benchmarks.cpu
	$(FULL)/python -m benchmarks.startup
	$(FULL)/python -m benchmarks.serving
	$(FULL)/python -m benchmarks.tables
	$(if $(INTENTS),$(FULL)/python -m benchmarks.training $(INTENTS))
	$(FULL)/python -m benchmarks.generation
	$(FULL)/python -m benchmarks.generation qwen3-small --presets IQ3_S MXFP4 --no-questions
	$(FULL)/python -m benchmarks.families
	$(FULL)/python -m benchmarks.modes
	$(FULL)/python -m benchmarks.speculation
	$(FULL)/python -m benchmarks.precision
	$(FULL)/python -m benchmarks.cluster
	$(if $(INTENTS),$(FULL)/python -m benchmarks.encoders $(INTENTS))
	$(if $(INTENTS),$(FULL)/python -m benchmarks.zero_shot $(INTENTS))
	$(if $(INTENTS),$(FULL)/python -m benchmarks.shortlist $(INTENTS))

# A GPU machine may have no network. `gpu-kit` fills .whl/ beforehand, and the rest use that machine's Python and torch.
gpu-kit: .venv/installed
	$(BASE)/python -m tests.support.gpu_kit pack $(GPU_PYTHON)

test-gpu: gpu-site
	$(ON_GPU) -m tests.backends.on_gpu $(ARGS)

bench-gpu: gpu-site
	$(ON_GPU) -m benchmarks.gpu $(ARGS)

gpu-site:
	$(PYTHON) -m tests.support.gpu_kit unpack $(GPU_SITE)

clean:
	rm -rf .venv .venv-full build dist

.PRECIOUS: %/pyvenv.cfg
%/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "adjudge needs Python 3.11 or newer; set PYTHON")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet "pip>=25.1"

.venv/installed: $(SOURCES) | .venv/pyvenv.cfg
	$(BASE)/pip install --quiet --editable ".[tables]" --group test
	@touch $@

# Few of these packages' modules are ever imported, so they get bytecode on use. .venv may be building meanwhile.
.venv-full/installed: $(SOURCES) | .venv-full/pyvenv.cfg
	$(FULL)/pip install --quiet --no-compile --config-settings build-dir=build/full \
		--editable ".[coreml,mcp,ray,vulkan]" --group test --group lint --group oracles
	$(FULL)/pip install --quiet --no-deps decider-ai==1.10.0  # an oracle, which needs none of its GPU kernels
	$(FULL)/pip install --quiet --no-deps --no-compile --ignore-requires-python $(PROMPT_ORACLES)
	@touch $@

# OpenVINO and its quantizer come without their dependencies, since one is a telemetry client.
.venv-full/peers: .venv-full/installed
	$(FULL)/pip install --quiet --group peers
	$(FULL)/pip install --quiet --no-deps openvino nncf
	@touch $@
