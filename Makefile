PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
COMPAT_BIN := .venv-compat/bin
COMPAT_READY := .venv-compat/.ready
TEST_WORKERS ?= 2

# A run starts many Python processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-compat soak gpu lint docs constraints

install: $(READY)

$(READY): .python-version pyproject.toml constraints.txt
	scripts/create-venv .venv "$$(cat .python-version)"
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/stillroom demo

# The tests of one file stay in one process, where they share its fixtures.
test: $(READY)
	$(BIN)/pytest -n $(TEST_WORKERS) --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -m slow

soak: $(READY)
	$(BIN)/pytest -m soak

# Uses the machine's own Python and torch, and needs no network.
gpu:
	$(PYTHON) -m pytest -m gpu -n 8 tests/gpu
	$(PYTHON) -m benchmarks.gpu

# The oldest versions that `make gpu` supports. As on a GPU machine, Stillroom itself is not installed.
$(COMPAT_READY): pyproject.toml constraints.txt
	scripts/create-venv .venv-compat 3.12
	grep -E '^(deepspeed|onnx|onnxruntime|pydantic|pytest|ray|wandb)==' constraints.txt | \
		$(COMPAT_BIN)/uv pip install --quiet --compile-bytecode --python $(COMPAT_BIN)/python -c - -r pyproject.toml \
		'torch==2.11.*' 'transformers==5.17.*' accelerate hypothesis pytest
	touch $@

# Runs what `make gpu` imports with those versions, on the CPU.
test-compat: $(COMPAT_READY)
	$(COMPAT_BIN)/python -m pytest -m compat tests/test_compatibility.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m stillroom.cli.recipe_reference > docs/recipe.md
	$(BIN)/python -m stillroom.cli.command_reference > docs/cli.md
	$(BIN)/python -m stillroom.cli.api_reference > docs/api.md

# Pins the latest release of every dependency that the others allow.
constraints:
	scripts/create-venv .venv "$$(cat .python-version)"
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --upgrade --all-extras --no-annotate \
		--custom-compile-command 'make constraints' -o constraints.txt pyproject.toml
