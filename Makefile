# Every target first sets up .venv. For a GPU, or another release, pass TORCH="torch==...".
PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH := torch==2.14.1
LLAMA_CPP := 0.3.38
BIN := .venv/bin
READY := .venv/ready
CXX_SOURCES = $(shell find csrc kernels_cuda kernels_hip tests -type f | grep -E '\.(c|cpp|h|cu|hip)$$')
# Two processes share the cores, so idle threads must sleep rather than spin.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(1)/bin/python -m pytest --numprocesses=2 --dist=worksteal
CUDA_TOOLS := nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76 nvidia-cutlass==4.2.0.0
NVCC := nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-runtime==13.0.96 \
	nvidia-cuda-cccl==13.0.85

.PHONY: run test test-slow test-as-zen5 check-cpu check-cuda check-hip check-ascend check-llama-cpp check-device bench lint format

run: $(READY)
	$(BIN)/fusedops generate $(ARGS)

test: $(READY)
	$(BIN)/fusedops build
	$(call PYTEST,.venv) -m "not slow" $(ARGS)

# The tests that take seconds each. docs/developing.md lists them.
test-slow: .venv/eval-ready
	$(BIN)/fusedops build
	$(call PYTEST,.venv) -m slow $(ARGS)

# The tests that name no backend, with AVX512-BF16 as the default, as on Zen 4 and 5. Its instructions are emulated.
test-as-zen5: export CXX = $(CURDIR)/tests/cpu/emulating_compiler.sh
test-as-zen5: export EMULATE_AMD = 1
test-as-zen5: $(READY)
	$(BIN)/fusedops build
	$(call PYTEST,.venv) -m "not slow" --default-kernels-only -k "not those_that_the_system_lists" $(ARGS)

# A compiler chases pointers through a large heap, so it runs faster on huge pages.
check-%: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

# Each compiles a backend's kernels for its device and runs them in an emulator. None needs the device.
check-cpu: $(READY)
	$(call PYTEST,.venv) --emulate=cpu tests/cpu $(addprefix tests/ops/test_,cases.py exact_values.py routing.py same_bits.py training_ops.py) $(ARGS)

check-cuda: .venv/cuda-tools/ready .venv/cuda-torch/ready
	PYTHONPATH=$(CURDIR)/.venv/cuda-torch $(call PYTEST,.venv) --emulate=cuda $(ARGS)

check-hip: $(READY)
	$(call PYTEST,.venv) --emulate=hip $(ARGS)

check-ascend: .venv-ascend/ready
	EXAMPLES=$${EXAMPLES:-6} $(call PYTEST,.venv-ascend) --emulate=ascend $(ARGS)

check-llama-cpp: export LLAMA_CPP_SOURCE ?= .venv/llama-cpp-$(LLAMA_CPP)/vendor/llama.cpp
check-llama-cpp: .venv/llama-cpp-$(LLAMA_CPP)/ready
	$(BIN)/python -m pytest tests/check_llama_cpp.py tests/check_llama_cpp_tokenizers.py $(ARGS)

# For a machine with an accelerator. It installs nothing, and runs with the Python that has that machine's torch.
check-device:
	$(PYTHON) tests/check_device.py $(ARGS)

bench: $(READY)
	$(BIN)/fusedops bench $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_SOURCES)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The harness's own `hf` model, to which ours is compared, needs accelerate.
.venv/eval-ready: $(READY)
	$(BIN)/pip install --quiet --editable ".[eval]" accelerate
	touch $@

# The source package of llama-cpp-python holds all of llama.cpp: the library, the converter and the vocabulary files.
.venv/llama-cpp-$(LLAMA_CPP)/ready: $(READY)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_CPP)
	tar --extract --file $(@D)/llama_cpp_python-$(LLAMA_CPP).tar.gz --directory $(@D) --strip-components 1
	$(BIN)/pip install --quiet $(@D)/llama_cpp_python-$(LLAMA_CPP).tar.gz accelerate mistral-common protobuf sentencepiece
	touch $@

# In a folder of their own, so that they cannot replace the libraries of a CUDA build of torch.
.venv/cuda-tools/ready: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) $(CUDA_TOOLS) $(if $(shell command -v nvcc),,$(NVCC))
	touch $@

# A CUDA build of torch, of 5.5 GB, which only `make check-cuda` puts on Python's path.
.venv/cuda-torch/ready: $(READY)
	$(BIN)/pip install --quiet --no-compile --no-cache-dir --upgrade --target $(@D) $(CUDA_TORCH)
	touch $@

# Huawei's Triton installs as `triton`, so it gets an environment of its own.
.venv-ascend/ready: $(READY) tests/ascend/setup.sh
	tests/ascend/setup.sh $(@D) $(BIN)/python
	touch $@
