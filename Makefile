# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml $(wildcard minilow/kernels/cpu/*.* minilow/kernels/formulas/*.h)

.PHONY: mnist test test-native test-installs test-gpu lint docs bench bench-firmware bench-finn bench-gpu clean

mnist: $(VENV)/built $(VENV)/extra-plot  ## train the binary MLP; ARGS="--download" uses the full data set
	$(BIN)/python examples/mnist_bnn.py $(ARGS)

# Many tests start a Python. Where it writes no bytecode, each would compile the package again.
test: $(VENV)/built $(VENV)/extra-test
	$(BIN)/python -m compileall -q minilow
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not native" $(ARGS)

# With worksteal, the workers start far apart in the list of tests, and so compile different builds.
test-native: $(VENV)/built $(VENV)/extra-test  ## other instruction sets, sanitizers, Clang and exported C
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m native $(ARGS)

test-installs:  ## installs the last commit from a wheel, an sdist and a git URL
	bash .ci/installs

lint: $(VENV)/built $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy minilow

docs: $(VENV)/built $(VENV)/extra-docs  ## the manual and the API reference, in build/docs
	$(BIN)/python -m mkdocs build --strict

bench: $(VENV)/built $(VENV)/extra-bench $(if $(CMSIS_NN),bench-firmware)  ## rewrites this kind of CPU's figures in docs/benchmarks.md
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(or $(ARGS),--write)

# CMSIS_NN is a checkout of Arm's library, and TFLITE a folder of int8 models, such as MLPerf Tiny's.
bench-firmware: $(VENV)/built $(VENV)/extra-test  ## rewrites the instruction counts in docs/hardware.md
	$(if $(and $(CMSIS_NN),$(TFLITE)),,$(error set CMSIS_NN to a checkout of CMSIS-NN, and TFLITE to a folder of int8 models))
	$(BIN)/python -m benchmarks.firmware "$(CMSIS_NN)" "$(TFLITE)"/*.tflite --write

# FINN is a checkout of Xilinx/finn, and MNIST a folder with that data set.
bench-finn: $(VENV)/built $(VENV)/extra-onnx $(VENV)/finn/built  ## compares FINN's scores with the frozen models'
	$(if $(and $(FINN),$(MNIST)),,$(error set FINN to a checkout of FINN, and MNIST to a folder with that data set))
	$(BIN)/python -m benchmarks.finn_networks "$(MNIST)" "$(FINN)" --python $(VENV)/finn/bin/python $(ARGS)

# These two install nothing, so they work with no network: they use the first Python that has CuPy.
HAS_CUPY = import importlib.util as u, sys; sys.exit(not u.find_spec("cupy"))
GPU_PYTHON = $(or $(shell for p in $(BIN)/python $(PYTHON); do $$p -c '$(HAS_CUPY)' 2>/dev/null && echo $$p && break; done),\
	$(error CuPy is missing: run make $(VENV)/extra-cuda13 (or cuda12), or set PYTHON to a Python that has it))

test-gpu:  ## fails if there is no GPU
	MINILOW_REQUIRE_GPU=1 $(GPU_PYTHON) -m pytest -q -m cuda --maxfail 20 $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info minilow/kernels/_native*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: $(SOURCES) | $(BIN)/python
	@echo "Building minilow, which takes a minute or two"
	$(BIN)/python -m pip install -q -e .
	@touch $@

# FINN needs an older NumPy and qonnx than minilow does, so it has an environment of its own.
# FINN's own protobuf comes last, since this qonnx asks for an older one that is much slower.
$(VENV)/finn/built: benchmarks/finn_requirements.txt | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/finn
	$(VENV)/finn/bin/python -m pip install -q -r $<
	$(VENV)/finn/bin/python -m pip install -q --no-deps protobuf==5.29.6
	@touch $@

# The peer llama.cpp is built for this CPU.
$(VENV)/extra-bench: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF

# pip would compile the kernels again for `.[extra]`, so it is given the extra's own requirements.
$(VENV)/extra-%: pyproject.toml | $(VENV)/built
	$(BIN)/python -c 'from importlib.metadata import requires; print(*(r.split(";")[0] for r in requires("minilow") \
		if r.endswith("\"$*\"")), sep="\n")' > $@.txt
	$(BIN)/python -m pip install -q -r $@.txt
	@mv $@.txt $@
