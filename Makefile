PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench bench-all test lint

bench: $(VENV)/.bench
	$(BIN)/python -m asvtools.bench

bench-all: $(VENV)/.bench
	$(BIN)/python -m asvtools.bench --all

test: $(VENV)/.test
	$(BIN)/python -m pytest

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.bench: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@

$(VENV)/.test: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bench,test]"
	touch $@ $(VENV)/.bench
