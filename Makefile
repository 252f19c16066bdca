# Each target makes the virtual environment, and installs what it needs, on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long bench

demo: $(VENV)/.with-lm
	$(BIN)/evenbatch demo --html demo.html

test: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2

test-long: $(VENV)/.with-dev
	$(BIN)/pytest -n 2 -m long

bench: $(VENV)/.with-bench
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps verl==0.9.1
	$(BIN)/python benchmarks/run.py $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("evenbatch needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 demo")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	touch $@

$(VENV)/.with-%: $(VENV)/.core
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$*]'
	touch $@
