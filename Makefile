# Targets make the environment that they need.
# Name another torch as in: make test TORCH=2.9.1
TORCH ?= 2.13.0
CUDA_TORCH ?= 2.14.1
PYTHON ?= python3
# The benchmark's peers. torchvision must be the release for CUDA_TORCH, whose environment it shares.
TORCHVISION ?= 0.29.1
PADDLE ?= 3.3.1
MMCV ?= 2.2.0
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

BIN := .venv/bin
PIP = $(BIN)/python -m pip --disable-pip-version-check --quiet
# Most installed modules are never imported, so compiling them all would only delay the first run.
INSTALL = $(PIP) install --no-compile
RUNTIME := .venv/.runtime-torch-$(TORCH)
DEV := .venv/.dev
CUDA_ENV := .venv-cuda/.torch-$(CUDA_TORCH)
ECOSYSTEM_ENV := .venv-ecosystem/.torch-$(TORCH)
TORCHVISION_ENV := .venv-cuda/.torchvision-$(TORCHVISION)
PADDLE_ENV := .venv-paddle/.paddle-$(PADDLE)
MMCV_ENV := .venv-mmcv/.mmcv-$(MMCV)
CHECK_INSTALL_ENV := .venv-install/.tools
CASES ?= wheel sdist git mmcv
CPP = $(wildcard csrc/*/* tests/cuda/shim/*)

# Without bytecode files, each of the many processes of the tests would compile torch's Python anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format install benchmark peers check-install check-ecosystem check-cuda check-gpu

demo: $(RUNTIME)
	$(BIN)/python tools/demo.py

# A process for each core. Tests that want more threads ask for them, and must not spin.
# Files run in order, since the default would leave those with a few long tests for the end.
test: $(DEV)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist loadfile --no-loadscope-reorder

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

# Flags go in ARGS, as in ARGS='--full nms'. MMCV_PYTHON names a Python that has a compiled MMCV.
benchmark: peers $(RUNTIME)
	$(BIN)/python tools/benchmark.py --peer 'mmcv=$(or $(MMCV_PYTHON),.venv-mmcv/bin/python)' \
		--peer torchvision=.venv-cuda/bin/python --peer paddle=.venv-paddle/bin/python $(ARGS)

peers: $(if $(MMCV_PYTHON),,$(MMCV_ENV)) $(TORCHVISION_ENV) $(PADDLE_ENV)

# Installs the last commit in new environments. Name some cases, as in CASES='wheel mmcv'.
check-install: $(CHECK_INSTALL_ENV)
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' MMCV='$(MMCV)' CONDA='$(CONDA)' .venv-install/bin/python \
		-m pytest -sv --tb=short $(addprefix tests/install/check_install.py::test_,$(CASES))

# Name some families, and the table in the docs is left alone: FAMILIES='mmrotate/s2anet mmdet/ssd'
check-ecosystem: $(ECOSYSTEM_ENV)
	set -f; .venv-ecosystem/bin/python -m tests.ecosystem.check $(FAMILIES)

# Needs nvcc, but no GPU. CUDA_TORCH must be a release for that toolkit's major version.
check-cuda: $(CUDA_ENV)
	.venv-cuda/bin/python -m pytest -v tests/cuda/check_build.py

# Runs in $(PYTHON) as it is, which needs only torch and pytest. It installs nothing.
check-gpu: export FORCE_CUDA = 1
check-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
check-gpu: export CUBLAS_WORKSPACE_CONFIG = :4096:8
check-gpu: export TORCH_CUDA_ARCH_LIST ?= $(shell $(PYTHON) -c \
	"import torch; torch.cuda.is_available() and print(*torch.cuda.get_device_capability(), sep='.')")
check-gpu:
	$(PYTHON) tools/selfcheck.py --device cuda
	$(PYTHON) -m pytest tests/ops -k cuda
	$(PYTHON) benchmarks/bandwidth.py --device cuda

$(CHECK_INSTALL_ENV):
	$(PYTHON) -m venv --clear .venv-install
	.venv-install/bin/python -m pip --quiet install --no-compile build pytest
	@touch $@

$(CUDA_ENV):
	$(PYTHON) -m venv --clear .venv-cuda
	.venv-cuda/bin/python -m pip --quiet install --no-compile 'torch==$(CUDA_TORCH)' pytest
	@touch $@

$(TORCHVISION_ENV): $(CUDA_ENV)
	.venv-cuda/bin/python -m pip --quiet install --no-compile 'torch==$(CUDA_TORCH)' 'torchvision==$(TORCHVISION)'
	@touch $@

$(PADDLE_ENV):
	$(PYTHON) -m venv --clear .venv-paddle
	.venv-paddle/bin/python -m pip --quiet install --no-compile 'paddlepaddle==$(PADDLE)'
	@touch $@

$(MMCV_ENV):
	@test -n '$(CONDA)' || { echo "The prebuilt MMCV comes from conda-forge. Install micromamba, mamba or" \
		"conda, or name a Python that has a compiled MMCV: make benchmark MMCV_PYTHON=..." >&2; exit 1; }
	rm -rf .venv-mmcv
	'$(CONDA)' create --yes --quiet --prefix '$(CURDIR)/.venv-mmcv' --override-channels --channel conda-forge \
		python=3.11 'mmcv=$(MMCV)=cpu*' pip
	.venv-mmcv/bin/python -m pip --quiet install --no-compile opencv-python-headless matplotlib
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# MMEngine and MMCV ask for opencv-python, which cannot be imported without libGL. The headless
# build has the same module, so it takes that one's place.
define install-runtime
$(INSTALL) 'torch==$(TORCH)' --editable '.[lite]'
$(PIP) uninstall --yes opencv-python
$(INSTALL) --force-reinstall --no-deps opencv-python-headless
endef

$(RUNTIME): pyproject.toml setup.py mmext-autoload.pth | $(BIN)/pip
	@echo "Installing torch $(TORCH), MMDetection and mmext into .venv"
	@rm -f .venv/.runtime-*
	$(install-runtime)
	@touch $@

$(ECOSYSTEM_ENV): BIN := .venv-ecosystem/bin
$(ECOSYSTEM_ENV): pyproject.toml setup.py mmext-autoload.pth
	@echo "Installing torch $(TORCH), MMDetection, MMRotate and mmext into .venv-ecosystem"
	$(PYTHON) -m venv --clear .venv-ecosystem
	$(install-runtime)
	$(INSTALL) mmrotate==1.0.0rc1 mmcls==1.0.0rc6
	@touch $@

$(DEV): $(RUNTIME) requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	@touch $@
