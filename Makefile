# Every target makes .venv first if it is missing. Name another torch as in: make test TORCH=2.9.1
TORCH ?= 2.13.0
PYTHON ?= python3

BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
# Most installed modules are never imported, so compiling them all would only delay the first run.
INSTALL := $(PIP) install --no-compile
RUNTIME := .venv/.runtime-torch-$(TORCH)
DEV := .venv/.dev
CPP = $(wildcard csrc/*/*.h csrc/*/*.cpp)

.PHONY: demo test lint format install

demo: $(RUNTIME)
	$(BIN)/python tools/demo.py

test: $(DEV)
	$(BIN)/python -m pytest

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(DEV)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

install: $(RUNTIME)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# MMEngine and MMCV ask for opencv-python, which cannot be imported without libGL. The headless
# build has the same module, so it takes that one's place.
$(RUNTIME): pyproject.toml setup.py mmext-autoload.pth | $(BIN)/pip
	@echo "Installing torch $(TORCH), MMDetection and mmext into .venv"
	@rm -f .venv/.runtime-*
	$(INSTALL) 'torch==$(TORCH)' --editable '.[lite]'
	$(PIP) uninstall --yes opencv-python
	$(INSTALL) --force-reinstall --no-deps opencv-python-headless
	@touch $@

$(DEV): $(RUNTIME) requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	@touch $@
