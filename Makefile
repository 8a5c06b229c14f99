# Every target installs what it needs first. Python 3.11 or newer is all it starts from.

UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
READY := .venv/.synced

.PHONY: setup lint test test-lab test-lab-full demo demo-quick docs

setup: $(READY)

$(READY): pyproject.toml uv.lock
	@command -v $(UV) >/dev/null || { echo "Installing uv into .tools/"; \
		python3 -m venv .tools && .tools/bin/pip install --quiet uv; }
	$(UV) sync --locked --compile-bytecode
	@touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-lab: setup
	$(BIN)/pytest -m lab -x -s tests/lab $(ARGS)

test-lab-full: setup
	$(BIN)/pytest -m 'lab or lab_full' -s tests/lab $(ARGS)

demo: setup
	$(BIN)/python -m lab.guest demo

demo-quick: setup
	$(BIN)/python -m lab.rig demo

docs: setup
	$(BIN)/python -m tests.settings_page
