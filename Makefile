# Each target sets up what it needs in .venv. Only Python 3.11 or later and make must be installed.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := hatch_build.py $(shell find agent/native protos -type f)
C_FILES := $(shell find agent/native tests hack -name '*.[ch]')

.PHONY: demo test quick lint format bench bench-density soak gpu-kit clean

demo: .venv/built
	$(BIN)/fairslice demo

test: .venv/built .venv/extra-test .venv/extra-frameworks
	$(BIN)/python -m tests.lanes $(ARGS)

quick: .venv/built .venv/extra-test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m 'not cluster and not slow and not alone' $(ARGS)

bench: .venv/built .venv/extra-frameworks
	$(BIN)/python -m hack.bench $(ARGS)

bench-density: .venv/built
	$(BIN)/python -m hack.bench.density $(ARGS)

soak: .venv/built
	$(BIN)/python -m hack.soak $(ARGS)

gpu-kit: .venv/built
	$(BIN)/python -m hack.gpu_kit.build $(ARGS)

lint: .venv/built .venv/extra-test .venv/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	CFLAGS=-Werror $(BIN)/python hatch_build.py

format: .venv/extra-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

clean:
	rm -rf .venv agent/fairslice/_native agent/fairslice/_proto

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fairslice needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/extra-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("$<", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install --quiet -r $@.txt
	mv $@.txt $@

.venv/built: .venv/extra-build $(SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@
