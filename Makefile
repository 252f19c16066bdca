# Each target makes the virtual environment, and installs what it needs, on first use.
PYTHON ?= python3
CONDA ?= micromamba
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo docs test test-long test-oldest test-newest bench

demo: $(VENV)/.with-lm
	$(BIN)/evenbatch demo --html demo.html

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build

test: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build
	$(BIN)/pytest -n 2

test-long: $(VENV)/.with-long $(VENV)/.with-bench $(VENV)/.with-verl
	$(BIN)/pytest -n 2 --dist worksteal -m long $(ARGS)

# The two ends of the versions that we support. PyTorch comes from conda-forge, which has CPU builds of both.
test-oldest: .venv-oldest/.with-dev
	.venv-oldest/bin/python -m pytest -n 2 $(ARGS)

test-newest: .venv-newest/.with-dev
	.venv-newest/bin/python -m pytest -n 2 $(ARGS)

bench: $(VENV)/.with-bench $(VENV)/.with-verl
	$(BIN)/python benchmarks/run.py $(ARGS)

.venv-oldest/.with-dev: pyproject.toml constraints-oldest.txt
	test -x $(@D)/bin/pip || $(CONDA) create --yes --quiet --prefix ./$(@D) -c conda-forge python=3.11 pip pytorch-cpu=2.8
	$(@D)/bin/pip install --quiet --disable-pip-version-check -c constraints-oldest.txt -e '.[dev]' librosa
	touch $@

.venv-newest/.with-dev: pyproject.toml
	test -x $(@D)/bin/pip || $(CONDA) create --yes --quiet --prefix ./$(@D) -c conda-forge python=3.13 pip pytorch-cpu
	$(@D)/bin/pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("evenbatch needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 demo")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	touch $@

# Only its partitioner is used. Its wheel also has a package named tests, which would hide ours.
$(VENV)/.with-verl: $(VENV)/.core
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps verl==0.9.1
	rm -rf $(VENV)/lib/python*/site-packages/tests
	touch $@

$(VENV)/.with-%: $(VENV)/.core
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$*]'
	touch $@
