# Every target sets up what it needs in $(VENV). For example:
#   make test TORCH=torch==2.11.0 VENV=.venv-2.11
#   make bench ARGS="--groups unfused --modes inference training"
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
ARGS ?=

BIN := $(VENV)/bin
TORCH_STAMP := $(VENV)/.torch-$(shell printf %s '$(TORCH)' | cksum | cut -d' ' -f1)
TRITON_DIR := $(VENV)/triton-$(shell printf %s '$(TRITON)' | cksum | cut -d' ' -f1)

.PHONY: docs/rules.md demo test test-long test-recipes test-torch fuzz lint bench bench-compile check-install test-triton gpu

demo: $(VENV)/.with-base
	$(BIN)/eqsat-fx demo

test: $(VENV)/.with-dev
	$(BIN)/pytest -n 2 $(ARGS)

# The slowest tests, which `make test` leaves out.
test-long: $(VENV)/.with-dev
	$(BIN)/pytest -n 2 -m long $(ARGS)

# The code blocks of docs/recipes.md. timm's is skipped unless timm is installed.
test-recipes: $(VENV)/.with-recipes
	$(BIN)/pytest tests/recipes $(ARGS)

# The tests against another torch, in a venv of its own: make test-torch VERSION=2.11.0
# With no VERSION, against the newest release.
test-torch:
	$(MAKE) test TORCH=$(if $(VERSION),torch==$(VERSION),torch) VENV=.venv-torch-$(or $(VERSION),newest)

# 20,000 random programs, 100 through Inductor, 100 as stacks of layers, and every rule on twenty times the inputs.
# For other programs: make fuzz ARGS="--seed 50000"
fuzz: $(VENV)/.with-dev
	$(BIN)/python -m tests.soundness.fuzz $(ARGS)
	$(BIN)/python -m tests.soundness.fuzz --count 100 --inductor 1 $(ARGS)
	$(BIN)/python -m tests.soundness.fuzz --count 100 --stacked --hostile 0 --inductor 0.3 $(ARGS)
	EQSAT_ROUNDS=20 $(BIN)/pytest -n 2 tests/soundness/test_rules.py

# With no GPU: builds the kernels for sm_80 and sm_90, then runs them under Triton's interpreter.
test-triton: $(VENV)/.with-dev $(TRITON_DIR)/triton
	PYTHONPATH=$(TRITON_DIR) $(BIN)/python -c "import triton"
	PYTHONPATH=$(TRITON_DIR) $(BIN)/pytest tests/kernels/test_builds.py $(ARGS)
	PYTHONPATH=$(TRITON_DIR) TRITON_INTERPRET=1 $(BIN)/pytest -n 2 -m triton tests/kernels $(ARGS)

# Installs nothing, so $(PYTHON) must have a CUDA build of torch and the project's dependencies.
gpu:
	$(PYTHON) -m bench.gpu $(ARGS)

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd build/staged && $(abspath $(BIN))/lint-imports --no-logo --no-cache ../../pyproject.toml

bench: $(VENV)/.with-bench
	$(BIN)/python -m bench $(ARGS)

# Cold and warm compile time, beside Inductor's.
bench-compile: $(VENV)/.with-bench
	$(BIN)/python -m bench --modes inference training --peers inductor eqsat --measure warm first \
		--cases deep_llama deep_bert deep_gpt2 feature_towers split_norm_stack $(ARGS)

docs/rules.md: $(VENV)/.with-base
	$(BIN)/python -m eqsat_fx.cli.catalogue > $@.new
	mv $@.new $@

# Installs the last commit in every way that users do, and runs it there.
check-install: $(VENV)/.with-dev
	PYTHON=$(abspath $(BIN))/python .ci/check-install

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Beside the venv's packages and not among them, because Inductor changes when it finds Triton.
$(TRITON_DIR)/triton: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $(TRITON_DIR) '$(TRITON)'

# torch goes in first, so that pip keeps this build and does not choose one for "torch>=2.11".
$(TORCH_STAMP): | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH)
	rm -f $(VENV)/.torch-*
	touch $@

# $(VENV)/.with-EXTRA stands for the project installed with that extra; "base" is none.
$(VENV)/.with-%: pyproject.toml $(TORCH_STAMP)
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
