PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt pyproject.toml $(wildcard native/*.* native/*/*)
INSTALL := $(BIN)/pip install --quiet --config-settings=cmake.define.TAPEFLOW_WERROR=ON --editable
# Where Python is told not to write bytecode, each process would compile every module again.
PRECOMPILE := $(BIN)/python -m compileall -q src
FUZZ_SECONDS ?= 1200

.PHONY: demo test lint race parity docs stubs fuzz sanitize stress dist check-wheel check-dist

demo: .venv/examples.installed
	$(PRECOMPILE)
	$(BIN)/python examples/demo.py

test: lint
	$(PRECOMPILE)
	$(BIN)/pytest --quiet --numprocesses=auto

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

race: .venv/examples.installed
	$(PRECOMPILE)
	bash benchmarks/peers.sh
	for group in eager batched large overheads models field changing; do $(BIN)/python benchmarks/race.py $$group $(RACE) || exit; done

parity: .venv/dev.installed
	bash benchmarks/peers.sh
	$(BIN)/python tests/integration/parity/compare.py $${PEERS:-$$HOME/.cache/tapeflow-peers}/tf/bin/python

docs: .venv/docs.installed
	$(BIN)/mkdocs build

stubs: .venv/dev.installed
	$(BIN)/python tools/stubs.py

fuzz: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m fuzz.run --seconds $(FUZZ_SECONDS)

sanitize: | $(BIN)/pip
	bash tests/integration/sanitize.sh $(BIN)/python

stress: .venv/dev.installed
	$(BIN)/python tests/integration/stress.py

.PHONY: arm no-avx versions oldest newest

# These take pytest's arguments in TESTS. A Python is a path, or a version that uv finds or downloads.
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.14

arm: $(BIN)/uv
	bash tests/integration/emulate.sh $(BIN)/python arm $(TESTS)

no-avx: .venv/dev.installed
	bash tests/integration/emulate.sh $(BIN)/python no-avx $(TESTS)

versions: oldest newest

oldest: $(BIN)/uv
	bash tests/integration/versions.sh $(BIN)/uv oldest $(OLDEST_PYTHON) $(TESTS)

newest: $(BIN)/uv
	bash tests/integration/versions.sh $(BIN)/uv newest $(NEWEST_PYTHON) $(TESTS)

dist: .venv/dev.installed
	rm -rf dist
	$(BIN)/python -m build

check-wheel: dist
	bash tests/integration/check_package.sh $(BIN)/python dist/*.whl

check-dist: check-wheel
	bash tests/integration/check_package.sh $(BIN)/python dist/*.tar.gz
	bash tests/integration/check_package.sh $(BIN)/python "git+file://$(CURDIR)"

# By default these two make environments of their own. `make gpu GPU_PYTHON=...` installs nothing.
.PHONY: gpu jaxlibs
CUDA ?= cuda13
GPU_PYTHON ?= .venv/$(CUDA)/bin/python

gpu: $(if $(filter file,$(origin GPU_PYTHON)),.venv/$(CUDA)/installed)
	$(GPU_PYTHON) benchmarks/gpu.py $(GPU)

jaxlibs: .venv/xla/installed
	bash tests/integration/jaxlibs.sh .venv/xla/bin/python

.venv/%/installed: $(NATIVE)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[image,$*]" pytest pytest-xdist $(if $(filter cuda%,$*),torch)
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv cmake ninja

.venv/%.installed: $(NATIVE) | $(BIN)/pip
	$(INSTALL) ".[$*]"
	touch $@ $(if $(filter dev,$*),.venv/examples.installed)
