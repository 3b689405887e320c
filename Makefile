# Each target installs what it needs. PYTHON must be 3.15 or later.
PYTHON ?= python3
FUZZ_SECONDS ?= 300
# This should exceed the number of cores, because many tests wait for a scheduler or a timeout.
TEST_WORKERS ?= 4
BIN := .venv/bin

.PHONY: demo test test-accounting lint bench chaos soak fuzz random-input

demo: .venv/installed
	@$(BIN)/gridtui demo

test: .venv/developing .tools/python3.6 .tools/openssh/bin/sshd
	@scripts/system-packages.sh test
	$(BIN)/pytest -n $(TEST_WORKERS) --dist loadgroup

# These need a database server, so `make test` leaves them out.
test-accounting: .venv/developing
	@scripts/system-packages.sh accounting
	$(BIN)/pytest tests/accounting

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/developing
	@scripts/system-packages.sh bench
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks

chaos soak: .venv/developing
	@scripts/system-packages.sh test
	$(BIN)/python -m tests.stress.$@

# It prints the command that replays a failure.
random-input: .venv/developing
	$(BIN)/python -m tests.stress.random_input --seconds $(FUZZ_SECONDS)

# atheris has no build for Python 3.15.
fuzz:
	python3.14 -m venv .tools/fuzz
	.tools/fuzz/bin/pip install --quiet --ignore-requires-python --editable '.[fuzz]'
	for target in placement flow framing; do \
	    .tools/fuzz/bin/python -m tests.stress.fuzz $$target $(FUZZ_SECONDS) || exit; done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
	    echo "gridtui needs Python 3.15 or later, which $(PYTHON) is not." \
	        "Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.15" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/system-packages.sh venv
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/developing: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed

.tools/python3.6: | .venv/developing
	$(BIN)/python scripts/install_test_tool.py $@ || echo "No Python 3.6: its tests will skip." >&2

.tools/openssh/bin/sshd: | .venv/developing
	$(BIN)/python scripts/install_test_tool.py .tools/openssh || \
	    echo "No OpenSSH from conda-forge: its tests will skip." >&2
