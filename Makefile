PYTHON ?= python3
BIN := .venv/bin
FAULTS ?= 120
SEED ?= 1

.PHONY: setup demo test lint chaos

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/paceline run examples/fashion_mnist/const.yaml examples/fashion_mnist \
		--config searcher.max_length.epochs=1

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: setup
	$(BIN)/python tools/chaos/campaign.py --faults $(FAULTS) --seed $(SEED)
