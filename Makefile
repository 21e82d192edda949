PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker has a core, so BLAS threads would only wait for each other.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The extra that each benchmark needs, where it is not `bench`.
EXTRA_step := peers
EXTRA_convergence := peers
EXTRA_moore_minigrid := minigrid
EXTRA_rotations := rotations
EXTRA_transformer := text
EXTRA_solver := solver
EXTRA_transformer := llm
EXTRA_unitary_rnn := rnn

# JAX's plugin for the accelerator that this machine shows, if any.
PLUGIN ?= $(if $(wildcard /dev/nvidia[0-9]*),cuda12,$(if $(wildcard /dev/accel[0-9]* /dev/vfio/[0-9]*),tpu))

.PHONY: demo test check bench accelerator notebooks docs
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-demo
	@$(BIN)/python -m stiefax.demo $(ARGS)

test: $(VENV)/.extra-test
	$(PYTEST) -m "not optimized" --quick-compile $(ARGS)
	$(PYTEST) -m optimized $(ARGS) || test $$? = 5  # ARGS may select none of these.

check: $(VENV)/.extra-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(if $(NAME),$(VENV)/.extra-$(or $(EXTRA_$(NAME)),bench))
	$(if $(NAME),,$(error Name a benchmark, as in: make bench NAME=step ARGS=--quick))
	$(BIN)/python -m benchmarks.$(NAME) $(ARGS)

accelerator: $(VENV)/.extra-accelerator
	$(if $(PLUGIN),$(BIN)/python -m pip install --quiet "jax[$(PLUGIN)]")
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

# ARGS=--inplace saves the new outputs.
notebooks: $(VENV)/.extra-notebooks
	$(BIN)/jupyter-execute --timeout 900 $(ARGS) notebooks/*.ipynb

docs: $(VENV)/.extra-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
