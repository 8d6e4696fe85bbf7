PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-integration lint docs bench

demo: $(VENV)/.demo
	$(BIN)/python -m benchmarks.datasets patches build/patches.npy
	$(BIN)/gpu-birch fit build/patches.npy -k 20 --seed 0 -o build/patches.model

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

# The real PyTorch, JAX and BERTopic take several GB, so they get a separate environment.
test-integration:
	$(MAKE) VENV=.venv-integration .venv-integration/.integration
	.venv-integration/bin/pytest -q --fail-on-skip . -m "not gpu" -k "torch or jax or tensor or recipes"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# Recreate an environment that belongs to another Python version.
ifneq ($(shell $(BIN)/python -V 2>&1 || true),$(shell $(PYTHON) -V 2>&1 || true))
.PHONY: $(VENV)/pyvenv.cfg
endif

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -V >/dev/null 2>&1 || { echo "$(PYTHON) not found: install it from python.org, or run 'uv python install' here."; exit 1; }
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/.%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
