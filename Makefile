# Each target first sets up .venv. TORCH picks the build, for example `make test TORCH=torch==2.11.0`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: bench test lint

bench: .venv/installed
	$(BIN)/finegemm bench --json bench.json --plot bench.png

test: .venv/installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
