# Each target sets up its own virtual environment. PYTHON picks the interpreter, 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France, and what is it known for?
PYTEST_ARGS ?= --numprocesses=auto --maxprocesses=8 --dist=loadfile

HAS_GPU := $(shell nvidia-smi --list-gpus 2>/dev/null)
HAS_COMPILER := $(shell $(CXX) --version 2>/dev/null)
CUDA := $(if $(HAS_GPU),cuda$(shell printf ,))
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake ffi -type f)

.PHONY: demo test test-transformers test-libraries lint

demo: $(VENV)-demo/installed
	$(VENV)-demo/bin/jax-nvfp4 generate "$(MODEL)" --prompt "$(PROMPT)" --max-new-tokens 48

test: $(VENV)/installed
	$(VENV)/bin/pytest $(PYTEST_ARGS)

test-transformers: $(VENV)/installed $(VENV)-torch/installed
	TORCH_PYTHON=$(abspath $(VENV)-torch/bin/python) TRANSFORMERS_4=$(abspath $(VENV)-torch/transformers4) \
		$(VENV)/bin/pytest tests/checkpoint/in_transformers.py

# Packs models of other libraries, on the CPU.
test-libraries: $(VENV)-libraries/installed
	$(VENV)-libraries/bin/python -m pytest compatibility

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	find ffi benchmarks/floor -type f ! -name CMakeLists.txt | xargs $(VENV)/bin/clang-format --dry-run --Werror

# With no GPU, the demo builds only the CPU's kernels, and with no compiler none. The tests build them all.
$(VENV)-demo/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(if $(HAS_GPU),,JAX_NVFP4_CUDA_ARCHS=$(if $(HAS_COMPILER),cpu,none)) $(@D)/bin/pip install --no-compile --editable ".[$(CUDA)models]"
	touch $@

$(VENV)/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile --editable ".[$(CUDA)test,lint]"
	touch $@

$(VENV)-torch/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0 peft==0.22.0 accelerate
	$(@D)/bin/pip install --no-compile --upgrade --target $(@D)/transformers4 transformers==4.57.6
	touch $@

$(VENV)-libraries/installed: compatibility/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile --requirement $<
	touch $@
