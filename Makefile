# Every target first sets up .venv. For a GPU, or another release, pass TORCH="torch==...".
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/ready
CXX_SOURCES = $(shell find csrc kernels_cuda kernels_hip tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.hip')

.PHONY: run test bench lint format

run: $(READY)
	$(BIN)/fusedops generate $(ARGS)

# Two processes share the cores, so idle threads must sleep rather than spin.
test: $(READY)
	$(BIN)/fusedops build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=2 --dist=worksteal $(ARGS)

bench: $(READY)
	$(BIN)/fusedops bench $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
