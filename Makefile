# Every target sets up what it needs in .venv and brings the kernels up to date.
# `make TARGET PYTHON=python3` instead takes that interpreter, and the kernels already built, as they are.
VENV := .venv
ifeq ($(origin PYTHON),command line)
needs =
else
PYTHON := $(VENV)/bin/python
needs = $(patsubst %,$(VENV)/.has-%,$(1)) $(2)
endif
only = $(if $(ONLY),--only $(foreach glob,$(ONLY),'$(glob)'))
# A file's tests stay in one worker, where they share fixtures that compile. tests/conftest.py counts the workers.
parallel = --numprocesses auto --dist loadfile
transformers_tests = $(wildcard tests/integrations/huggingface/test_transformers*.py)

.PHONY: setup demo test test-fast test-gpu test-rocm test-slim test-transformers test-full memcheck build audit lint clean
.PHONY: test-engines wheel wheel-cuda wheel-rocm
.NOTPARALLEL:

setup: $(call needs,build audit lint test)

demo: $(call needs,,build)
	$(PYTHON) -m attnmux demo

test: $(call needs,test,build)
	$(PYTHON) -m pytest $(parallel) $(ARGS)

# Builds nothing. Naming folders spares collecting the rest, which would import transformers.
fast_tests = tests/backends tests/dispatch tests/tooling tests/test_import.py \
  $(wildcard tests/accuracy/test_*.py) tests/accuracy/serving tests/accuracy/dense/test_hard_inputs.py
test-fast: $(call needs,test)
	$(PYTHON) -m pytest $(parallel) -m 'not slow and not gpu and not exhaustive' $(fast_tests) $(ARGS)

test-gpu: $(call needs,test,build)
	ATTNMUX_REQUIRE_GPU=1 $(PYTHON) -m pytest -m gpu $(ARGS)

# Builds `ck` and `aotriton` into build/emulated with the pinned toolchain, and runs their machine code on the CPU.
ROCM_ARCHITECTURES = $(or $(PYTORCH_ROCM_ARCH),$(shell $(PYTHON) -m tools.targets hip --main))
test-rocm: $(call needs,build test)
	ROCM_PATH=$$($(PYTHON) -m tools.rocm_toolchain) && export ROCM_PATH USE_ROCM=1 PYTORCH_ROCM_ARCH='$(ROCM_ARCHITECTURES)' && \
	  $(PYTHON) -m tools.native --emulated && $(PYTHON) -m tools.audit
	ATTNMUX_REQUIRE_ROCM=1 $(PYTHON) -m pytest $(parallel) tests/rocm $(ARGS)

# Builds a slim wheel for NVIDIA and a slim `ck`, apart from the kernels in place, and tests what each refuses.
test-slim: $(call needs,build test)
	@$(if $(call needs,build),USE_ROCM=0 TORCH_CUDA_ARCH_LIST=9.0 $(PYTHON) -m tools.provision nvcc)
	$(PYTHON) -m tools.rocm_toolchain >/dev/null
	$(PYTHON) -m pytest -m slim tests/slim $(ARGS)

# The tests of `attn_implementation="attnmux"` on the oldest transformers that we allow; `test` has the newest.
# It brings its own huggingface_hub, which lacks the pytest plugin that the newer one in .venv announces.
OLDEST_TRANSFORMERS := 5.17.0
test-transformers: $(call needs,test,build) build/transformers-$(OLDEST_TRANSFORMERS)
	PYTHONPATH=build/transformers-$(OLDEST_TRANSFORMERS) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  $(PYTHON) -m pytest -p xdist.plugin $(parallel) $(transformers_tests) $(ARGS)

build/transformers-%: | $(call needs,test)
	$(PYTHON) -m pip install --quiet --upgrade --target $@.partial 'transformers==$*'
	mv $@.partial $@

# The real engines on the CPU, each in an environment of its own under build/engines.
ENGINES := vllm sglang
test-engines: $(call needs,test)
	$(foreach engine,$(ENGINES),$(PYTHON) -m tests.engines.run $(engine) $(ARGS) &&) true

# Every architecture and every test that needs no GPU, and those that do if there is one.
test-full:
	USE_ROCM=0 TORCH_CUDA_ARCH_LIST=All $(MAKE) audit
	$(MAKE) test ARGS='--ignore=tests/rocm'
	$(MAKE) test ARGS='-m exhaustive $(transformers_tests) tests/accuracy/eight_bit'
	$(MAKE) test-transformers ARGS="-m ''"
	$(MAKE) test-engines ARGS="-m ''"
	PYTORCH_ROCM_ARCH="$$($(PYTHON) -m tools.targets hip)" ATTNMUX_CK_VARIANTS='*' ATTNMUX_AOTRITON_VARIANTS='*' \
	  $(MAKE) test-rocm ARGS="-m ''"

# Without the caching allocator every tensor is an allocation of its own, so an overrun cannot hide in a pool.
memcheck: $(call needs,test,build)
	@command -v compute-sanitizer >/dev/null || \
	  { echo "attnmux: compute-sanitizer not found: put the CUDA toolkit's bin folder on PATH" >&2; exit 1; }
	ATTNMUX_REQUIRE_GPU=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	  compute-sanitizer --tool memcheck --error-exitcode 1 $(PYTHON) -m pytest -m memcheck $(ARGS)

build: $(call needs,build)
	@$(if $(call needs,build),$(PYTHON) -m tools.provision nvcc)
	$(PYTHON) -m tools.native $(only)

audit: $(call needs,audit,build)
	$(PYTHON) -m tools.audit $(only)

wheel: wheel-cuda wheel-rocm

wheel-cuda wheel-rocm: wheel-%: $(call needs,build) build/auditwheel
	@$(if $(call needs,build),$(if $(filter cuda,$*),USE_ROCM=0 TORCH_CUDA_ARCH_LIST=All $(PYTHON) -m tools.provision nvcc))
	PATH="$(CURDIR)/build/auditwheel/bin:$$PATH" PYTHONPATH="$(CURDIR)/build/auditwheel" $(PYTHON) -m tools.wheel $*

build/auditwheel: | $(call needs,build)
	$(PYTHON) -m pip install --quiet --upgrade --target $@.partial 'auditwheel>=6.3' patchelf
	mv $@.partial $@

lint: $(call needs,lint test)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	PATH="$(VENV)/bin:$$PATH" lint-imports --no-cache --no-logo
	find aotriton cuda hip -type f \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print0 | \
	  PATH="$(VENV)/bin:$$PATH" xargs -0 clang-format --dry-run --Werror

clean:
	rm -rf build dist attnmux/lib

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m tools.provision $*
	@touch $@
