PYTHON ?= python3
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE  # Tests start many processes, and each would compile anew.
# The python3.N with the highest N on PATH.
NEWEST ?= $(shell for n in $$(seq 20 -1 11); do command -v python3.$$n && break; done)
FUZZED ?= urls documents messages challenges arguments shown_text tool_patterns conditions server_files logins replies times
RELEASES := .venv-0.1.0/.ready .venv-0.2.0/.ready
COMMIT_0.1.0 := 72782c8
COMMIT_0.2.0 := 00e9847
PYTEST := $(BIN)/pytest -q

.PHONY: run demo test lint format conformance check-install mutations test-postgres faults bench node
.PHONY: test-slow test-lowest test-newest fuzz bench-share release-check

run: .venv/.run
	$(BIN)/authsrv serve $(ARGS)

demo: .venv/.examples
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/.dev node
	$(PYTEST) -n 2 -m 'not slow' $(ARGS)

test-slow: .venv/.dev .venv-mcp1/.ready $(RELEASES) node
	$(PYTEST) -n 3 -m slow $(ARGS)

test-postgres: .venv/.dev .venv-mcp1/.ready $(RELEASES) node
	$(BIN)/python -m tests.support.postgres $(PYTEST) -n 3 $(ARGS)

test-lowest: .venv-lowest/.ready .venv-mcp1/.ready $(RELEASES) node
	.venv-lowest/bin/python -m tests.support.postgres .venv-lowest/bin/pytest -q -n 3 $(ARGS)

test-newest: .venv-mcp1/.ready $(RELEASES) node
	$(NEWEST) -m venv --clear .venv-newest
	.venv-newest/bin/pip install --quiet --editable '.[dev]'
	.venv-newest/bin/python --version
	.venv-newest/bin/pytest -q -n 3 $(ARGS)

fuzz: .venv/.dev
	$(BIN)/pip install --quiet atheris
	for target in $(FUZZED); do $(BIN)/python -m tests.fuzz $$target $(or $(SECONDS_EACH),180) || exit; done

faults: .venv/.dev
	$(PYTEST) -n 2 -rP --show-capture=stdout tests/check_faults.py

bench: .venv/.dev node
	$(BIN)/python -m benchmarks.peer

bench-share: .venv/.dev .venv-mcp-proxy/.ready node
	$(BIN)/python -m benchmarks.share

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

conformance: .venv/.dev node
	FORBID_SKIPS=1 $(PYTEST) -n 2 tests/conformance/test_*.py tests/conformance/check_*.py

check-install: .venv/.dev
	$(PYTEST) -n 2 tests/check_install.py

mutations: .venv/.dev .venv-mcp1/.ready node
	$(BIN)/python -m tests.mutations $(ARGS)

# What is too slow for every change. Run it, and .ci/run, before a release.
release-check: export FORBID_SKIPS = 1
release-check: check-install faults test-lowest mutations

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "authsrv needs Python 3.11+: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@ .venv/.run

# Every dependency of the server at the lowest version that pyproject.toml allows.
.venv-lowest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/lowest.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable '.[dev]'
	@touch $@

# mcp 1.x and 2.x cannot share an environment. The published SQLite and time servers need 1.x.
.venv-mcp1/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-mcp1
	.venv-mcp1/bin/pip install --quiet --editable . 'mcp>=1.30,<2' mcp-server-sqlite mcp-server-time
	@touch $@

# The bridge that `share` is measured against. It needs mcp 1.x.
.venv-mcp-proxy/.ready:
	$(PYTHON) -m venv .venv-mcp-proxy
	.venv-mcp-proxy/bin/pip install --quiet mcp-proxy 'mcp<2'
	@touch $@

# Earlier releases, whose guards and data must work with this one.
# pip 23 takes a URL after @ only if it has a host.
$(RELEASES): .venv-%/.ready:
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/pip install --quiet 'authsrv[postgres] @ git+file://localhost$(CURDIR)@$(COMMIT_$*)' 'mcp>=2.2'
	@touch $@

# npm brings its own Node 24. Without npm, the tests that need Node skip and say so.
node: $(if $(shell command -v npm),tests/node/node_modules/.ready)

tests/node/node_modules/.ready: tests/node/package.json
	cd tests/node && npm install --no-package-lock --no-audit --no-fund --loglevel=error
	@touch $@
