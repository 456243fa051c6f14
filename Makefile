PYTHON ?= python3
BIN := .venv/bin
FAULTS ?= 120
SEED ?= 1
COMPOSITIONS ?= 500
# Not ?=, so that only the command line can name a cluster.
CONTEXT =
IMAGE =
SELECT = not thorough

.PHONY: setup demo test test-services test-cluster test-slurm test-gpu test-all lint chaos bench bench-gpu bench-memory bench-nodes bench-operator bench-serving bench-staging

# Where Python may not write bytecode, every process would compile the package anew.
setup: .venv/.ready
	@$(BIN)/python -m compileall -q src tests/support

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.ready: pyproject.toml constraints.txt | .venv/bin/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/paceline run examples/fashion_mnist/const.yaml examples/fashion_mnist \
		--config searcher.max_length.epochs=1

test: setup
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal -m "$(SELECT)" \
		--ignore tests/cluster --ignore tests/services --ignore tests/slurm --ignore tests/gpu

test-services: setup
	tools/services $(BIN)/python -m pytest tests/services --numprocesses 2 -m "$(SELECT)"

# With CONTEXT=NAME IMAGE=NAME it uses that cluster of your kubeconfig, and otherwise starts its own.
test-cluster: setup
	tools/testcluster/bed "$(CONTEXT)" "$(IMAGE)" \
		$(BIN)/python -m pytest tests/cluster --numprocesses 3 --dist loadgroup --timeout 900 -m "$(SELECT)"

test-slurm: setup
	tools/testslurm/bed $(BIN)/python -m pytest tests/slurm -m "$(SELECT)"

test-gpu: setup
	$(BIN)/python -m pytest tests/gpu --numprocesses auto --maxprocesses 8 $(ARGS)

test-all:
	$(MAKE) test test-services test-cluster test-slurm test-gpu SELECT=

bench-operator: setup
	tools/testcluster/bed "" "" $(BIN)/python tools/operator/bench.py

bench: setup
	$(BIN)/python tools/bench/run.py $(ARGS)

bench-gpu: setup
	$(BIN)/python tools/bench/gpu.py $(ARGS)

bench-memory: setup
	$(BIN)/python tools/bench/memory.py

bench-nodes: setup
	$(BIN)/python tools/bench/nodes.py $(ARGS)

bench-serving: setup
	$(BIN)/python tools/bench/serving.py $(ARGS)

bench-staging: setup
	tools/services --s3-only $(BIN)/python tools/bench/staging.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: setup
	$(BIN)/python tools/chaos/campaign.py --faults $(FAULTS) --seed $(SEED) $(ARGS)
ifneq ($(COMPOSITIONS),0)
	COMPOSITIONS=$(COMPOSITIONS) $(BIN)/python -m pytest -q --numprocesses 2 tests/trainer/test_compositions.py
endif
