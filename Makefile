PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: benchmark demo docs test

demo: $(VENV)/installed
	$(BIN)/python -m experiments.elu --methods genuq --out results/demo

benchmark: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[peers]'
	$(BIN)/python -m experiments.benchmark $(if $(DATA),--data $(DATA))

docs: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[docs]'
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs/api build/api

test: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
