# Every target installs what it needs first. Python 3.11 or newer is all it starts from.

UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
READY := .venv/.synced
# Tests start the real pyinfra command hundreds of times, and it is slow to compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup rig-tools lint test test-faults test-guests test-lab test-lab-full test-lab-join test-lab-workstation test-lab-years test-real test-real-windows test-real-years test-real-workstation test-real-copies demo demo-real demo-quick bench docs

setup: $(READY)

$(READY): pyproject.toml uv.lock
	@command -v $(UV) >/dev/null || { echo "Installing uv into .tools/"; \
		python3 -m venv .tools && .tools/bin/pip install --quiet uv; }
	$(UV) sync --locked --compile-bytecode
	@touch $@

rig-tools: setup
	@$(BIN)/python -m lab.rig tools

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: rig-tools
	$(BIN)/pytest -n 6 --dist loadfile --no-loadscope-reorder $(ARGS)

test-faults: rig-tools
	$(BIN)/pytest -m faults -n 3 --dist loadfile tests/rig $(ARGS)

test-guests: setup
	@$(BIN)/python -m lab.rig guest-tools
	$(BIN)/pytest -m guests -x --durations=0 tests/guests $(ARGS)

test-lab: setup
	$(BIN)/pytest -m lab -x -s tests/lab $(ARGS)

test-lab-full: setup
	$(BIN)/pytest -m 'lab or lab_full' -s tests/lab $(ARGS)

test-lab-join: setup
	$(BIN)/pytest -m lab_join -s tests/lab $(ARGS)

test-lab-workstation: setup
	$(BIN)/pytest -m lab_workstation -x -s -v --durations=0 tests/lab $(ARGS)

test-lab-years: setup
	$(BIN)/pytest -m lab_years -x -s -v --durations=0 tests/lab $(ARGS)

test-real: setup
	$(BIN)/pytest -m real -x -s -v --durations=0 tests/real $(ARGS)

test-real-windows: setup
	$(BIN)/pytest -m real_windows -x -s -v --durations=0 tests/real $(ARGS)

test-real-years: setup
	$(BIN)/pytest -m real_years -x -s -v --durations=0 tests/real $(ARGS)

test-real-copies: setup
	$(BIN)/pytest -m real_copies -x -s -v --durations=0 tests/real $(ARGS)

test-real-workstation: setup
	$(BIN)/pytest -m real_workstation -x -s -v --durations=0 tests/real $(ARGS)

demo-real: setup
	$(BIN)/python -m lab.real demo

demo: setup
	$(BIN)/python -m lab.guest demo

demo-quick: rig-tools
	$(BIN)/python -m lab.rig demo

bench: rig-tools
	@$(UV) sync --quiet --locked --compile-bytecode --group bench
	@$(BIN)/python -m benchmarks $(ARGS)

docs: setup
	$(BIN)/python -m tests.settings_page
