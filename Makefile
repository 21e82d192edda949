PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker has a core, so BLAS threads would only wait for each other.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The extra that each benchmark needs, where it is not `bench`.
EXTRA_certified := certified
EXTRA_convergence := peers
EXTRA_gpu_plan := cuda-compiler
EXTRA_moore_minigrid := minigrid
EXTRA_muon_iterations := text
EXTRA_rotations := rotations
EXTRA_solver := solver
EXTRA_solver_grid := solver
EXTRA_sparse_autoencoder := text
EXTRA_step := peers
EXTRA_transformer := text
EXTRA_unitary_rnn := rnn

# Only this benchmark sees the CUDA plugin, which would make every other program warn.
ENVIRONMENT_gpu_plan := PYTHONPATH=$(VENV)/cuda-compiler

# JAX's plugin for the accelerator that this machine shows, if any.
PLUGIN ?= $(if $(wildcard /dev/nvidia[0-9]*),cuda12,$(if $(wildcard /dev/accel[0-9]* /dev/vfio/[0-9]*),tpu))

.PHONY: demo test test-all check bench accelerator notebooks docs
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-demo
	@$(BIN)/python -m stiefax.demo $(ARGS)

# Most tests compile without optimising, which is a setting of the whole process. So
# there are two passes. pytest exits with 5 if it ran no test, which one pass may do.
define run_tests
$(PYTEST) $(1) -m "not optimized" --quick-compile $(ARGS); first=$$?; \
test $$first = 0 || test $$first = 5 || exit $$first; \
$(PYTEST) $(1) -m optimized $(ARGS); second=$$?; \
test $$second = 0 || test $$first$$second = 05
endef

test: $(VENV)/.extra-test
	$(call run_tests,--skip-slow)

test-all: $(VENV)/.extra-test-all $(if $(ARGS),,notebooks)
	$(call run_tests,--no-skips)

check: $(VENV)/.extra-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(if $(NAME),$(VENV)/.extra-$(or $(EXTRA_$(NAME)),bench))
	$(if $(NAME),,$(error Name a benchmark, as in: make bench NAME=step ARGS=--quick))
	$(ENVIRONMENT_$(NAME)) $(BIN)/python -m benchmarks.$(NAME) $(ARGS)

accelerator: $(VENV)/.extra-accelerator
	$(if $(PLUGIN),$(BIN)/python -m pip install --quiet "jax[$(PLUGIN)]")
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

# ARGS=--inplace saves the new outputs.
notebooks: $(VENV)/.extra-notebooks
	ls notebooks/*.ipynb | xargs -n 1 -P 2 $(BIN)/jupyter-execute --timeout 900 $(ARGS)

docs: $(VENV)/.extra-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

# XLA's GPU compiler at jaxlib's version, without the gigabytes of CUDA that run programs.
$(VENV)/.extra-cuda-compiler: $(VENV)/.extra-bench
	version=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)") && \
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/cuda-compiler \
		jax-cuda12-pjrt==$$version jax-cuda12-plugin==$$version nvidia-cuda-nvcc-cu12
	@touch $@
