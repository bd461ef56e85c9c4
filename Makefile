# Each target makes its own virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
# The dependency group to test with: newest or oldest.
VERSIONS ?= newest
# Tests mostly wait for leases, so more of them run at once than there are cores.
JOBS ?= 6
ARGS ?=
# FETCH=--apt lets `make servers` install system packages. Without it, nothing outside the checkout is installed.
FETCH ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint pytest bench faults servers

demo: $(VENV)/.core
	@$(BIN)/python -m benchmarks.demo

test: lint pytest

lint: $(VENV)/.$(VERSIONS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# The tests start hundreds of processes. Where the environment turns bytecode off, each would compile anew.
pytest: servers
	PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=$(abspath $(VENV))/bytecode $(BIN)/pytest -q -n $(JOBS) --dist loadgroup $(ARGS)

bench: servers $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

faults: servers
	$(BIN)/python -m benchmarks.faults $(ARGS)

servers: $(VENV)/.$(VERSIONS)
	$(BIN)/python -m tests.support.programs $(FETCH)

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.newest $(VENV)/.oldest $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) --editable '.[redis,postgres,prometheus]' --group $*
	@touch $@
