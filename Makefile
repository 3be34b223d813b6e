# The fallback is resolved outside the checkout: in it, pyenv's python3 fails unless .python-version's is installed.
PYTHON ?= $(shell python3.14 -c '' 2>/dev/null && echo python3.14 || (cd / && python3 -c 'import sys; print(sys.executable)'))
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu-check

demo: $(VENV)/installed-base
	$(BIN)/python train.py --cfg=demo $(ARGS)

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses=2 $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gpu-check: $(VENV)/installed
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

$(BIN)/pip:
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/installed-base: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed-base
