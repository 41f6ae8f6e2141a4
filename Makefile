PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
OLDEST := .tools/oldest
OLDEST_TESTS := $(addprefix tests/,compatibility core jenkins sagemaker slurm/controller slurm/test_google.py testjobs ui test_dags.py)

.PHONY: install demo up test test-long test-slow test-live test-exhaustive test-oldest lint bench requirements

install: $(INSTALLED)

# uv installs the pinned set in seconds where pip takes minutes. It trusts the system's certificates, as pip does.
$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mlfleet needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python -r requirements.txt --editable .
	touch $@

demo: install
	$(BIN)/mlfleet demo

up: install
	$(BIN)/mlfleet up

test: install
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m "not long" $(ARGS)

test-long: test-slow test-live

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "long and not live and not exhaustive"

test-live: install
	$(BIN)/pytest -m "live and not exhaustive"

test-exhaustive: install
	$(BIN)/pytest -m exhaustive

# Every other package keeps its pin where the old versions allow. The tests are those that lean most on these libraries.
test-oldest: install
	test -x $(OLDEST)/bin/python || $(BIN)/uv venv --quiet --python $(BIN)/python $(OLDEST)
	cp requirements.txt $(OLDEST)/requirements.txt
	$(BIN)/uv pip compile --quiet --system-certs pyproject.toml --extra dev --python $(OLDEST)/bin/python \
		--constraint .ci/oldest.txt --output-file $(OLDEST)/requirements.txt
	$(BIN)/uv pip install --quiet --system-certs --python $(OLDEST)/bin/python -r $(OLDEST)/requirements.txt --editable .
	$(OLDEST)/bin/pytest --numprocesses 2 -m "not long and not live" $(OLDEST_TESTS)
	$(OLDEST)/bin/pytest tests/core/test_commands.py -k exit_code

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	set -e; for bench in $(or $(ONLY),$(basename $(notdir $(wildcard tests/bench/[a-z]*.py)))); do \
		$(BIN)/python -m tests.bench.$$bench; done

requirements: install
	$(BIN)/uv pip compile --quiet --system-certs pyproject.toml --extra dev --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.txt

# No prerequisites: secrets that a database already depends on must never be made anew.
.env:
	umask 077 && $(PYTHON) deploy/make_env.py > .env.new && mv .env.new .env
