PYTHON ?= python3
PROMPT ?= Explain in one sentence what a compiler does.
WHEELS ?= build/wheels
BIN := .venv/bin
SOURCES := core dialects driver frontends inspection llm lowering passes runtime tools training

# Hundreds of the tests' processes would each compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint docs gpu-wheels gpu-check

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/meshloom generate HuggingFaceTB/SmolLM2-135M-Instruct --mesh tp=2 --precision bf16 \
		--chat --prompt "$(PROMPT)"

QUICK := tests/core tests/dialects tests/test_filecheck.py tests/test_layering.py \
	tests/api/test_compiler.py tests/runtime/saved/test_format.py tests/passes/sharding/test_sharding.py \
	tests/runtime/session/test_session.py tests/tools/test_opt.py

quick: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(QUICK)

# The tests that run again on the mock driver. MOCKED=gpu is all that can.
MOCKED ?= gpu and not slow and not slow_on_mock
WITH_GPU_TESTS = $(shell grep -rlE --include="test_*.py" "mark.gpu|^from targets import" tests)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --mock-follows
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --mock-gpu -m "$(MOCKED)" $(WITH_GPU_TESTS)

docs: .venv/installed
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python docs/pictures/draw.py

# All that `gpu-check` imports, but for torch, Triton and NumPy. To gather them for another
# machine, add such as PIP_FLAGS="--python-version 3.12 --platform manylinux_2_28_x86_64".
gpu-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --constraint constraints.txt --only-binary :all: $(PIP_FLAGS) \
		--dest $(WHEELS) cloudpickle ml_dtypes rich safetensors setuptools transformers xdsl xxhash
	rm $(WHEELS)/numpy-*.whl

# Without those wheels, PYTHON must have Meshloom installed. The globs in STAGES are not the shell's.
gpu-check:
	rm -rf build/gpu-site
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps \
		--find-links $(WHEELS) --target build/gpu-site . $(WHEELS)/*.whl)
	set -f; PYTHONPATH=build/gpu-site:benchmarks$${PYTHONPATH:+:$$PYTHONPATH} \
		exec $(PYTHON) -m gpu_check $(STAGES)

# mypy does not follow the package-dir mapping, so it reads a tree of links with the installed shape.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typing/meshloom
	mkdir -p build/typing/meshloom
	cd build/typing/meshloom && ln -s ../../../api/*.py $(addprefix ../../../,$(SOURCES)) .
	cd build/typing && ../../$(BIN)/mypy --strict --config-file ../../pyproject.toml -p meshloom
	MYPYPATH=build/typing $(BIN)/mypy --strict benchmarks
