PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt pyproject.toml $(wildcard native/*)
INSTALL := $(BIN)/pip install --quiet --config-settings=cmake.define.TAPEFLOW_WERROR=ON --editable

.PHONY: demo test lint race parity docs

demo: .venv/examples.installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --quiet --numprocesses=auto

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

race: .venv/examples.installed
	bash benchmarks/peers.sh
	for group in eager batched large; do $(BIN)/python benchmarks/race.py $$group $(RACE) || exit; done

parity: .venv/dev.installed
	bash benchmarks/peers.sh
	$(BIN)/python tests/parity/compare.py $${PEERS:-$$HOME/.cache/tapeflow-peers}/tf/bin/python

docs: .venv/docs.installed
	$(BIN)/mkdocs build

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/%.installed: $(NATIVE) | $(BIN)/pip
	$(INSTALL) ".[$*]"
	touch $@
