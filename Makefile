# Targets make the environment that they need.
# Name another torch as in: make test TORCH=2.9.1
TORCH ?= 2.13.0
PYTHON ?= python3
# The benchmark's peers. torchvision must be the release for CUDA_TORCH.
CUDA_TORCH ?= 2.14.1
TORCHVISION ?= 0.29.1
PADDLE ?= 3.3.1
MMCV ?= 2.2.0
# The binary wheel's toolkit. 12.8 is the first that knows sm_120, and 13 would need driver 580.
WHEEL_CUDA ?= 12.8
WHEEL_CARDS ?= 7.5;8.0;9.0;10.0;12.0+PTX
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

BIN := .venv/bin
PIP = $(BIN)/python -m pip --disable-pip-version-check --quiet
# Most installed modules are never imported, so compiling them all would only delay the first run.
INSTALL = $(PIP) install --no-compile
RUNTIME := .venv/.runtime-torch-$(TORCH)
DEV := .venv/.dev
# The packages that check-ecosystem tries: release, dev-1.x or onedl. See docs/reference/ecosystem.md.
STACK ?= release
MMROTATE_DEV ?= git+https://github.com/open-mmlab/mmrotate@3ff004eb21ea040455b5585db229edba4037f1bf
ECOSYSTEM := .venv-ecosystem-$(STACK)
ECOSYSTEM_ENV := $(ECOSYSTEM)/.torch-$(TORCH)
TORCHVISION_ENV := .venv-cuda/.torchvision-$(TORCHVISION)
PADDLE_ENV := .venv-paddle/.paddle-$(PADDLE)
MMCV_ENV := .venv-mmcv/.mmcv-$(MMCV)
CHECK_INSTALL_ENV := .venv-install/.build-pytest-uv
NEWEST_ENV := .venv-newest/.installed
WHEEL_ENV := .venv-wheel/.cuda-$(WHEEL_CUDA)
ACTIONLINT := .venv-actionlint/bin/actionlint
CPP = $(wildcard csrc/*/* tests/cuda/shim/*)

# Without bytecode files, each of the many processes of the tests would compile torch's Python anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo nvcc test test-newest lint lint-workflows docs format install wheel benchmark peers \
	check-install check-ecosystem check-cuda check-gpu gpu-kit

demo: nvcc
	$(BIN)/python tools/demo.py

# Installs the extra `cuda` on a machine with a GPU and no toolkit.
nvcc: $(RUNTIME)
	@if tools/needs_nvcc.sh .venv /usr/local/cuda; then $(INSTALL) 'torch==$(TORCH)' --editable '.[cuda]'; fi

# A process for each core. Tests that want more threads ask for them, and must not spin.
# Files run in order, since the default would leave those with a few long tests for the end.
test: $(DEV)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist loadfile --no-loadscope-reorder

# The library depends on no torch, so this loads the one that `make test` built for the CPU.
test-newest: export FORCE_CUDA = 0
test-newest: export OMP_WAIT_POLICY = passive
test-newest: $(NEWEST_ENV)
	OMP_NUM_THREADS=1 .venv-newest/bin/python -m pytest -n logical --maxprocesses 8 tests/ops
	.venv-newest/bin/mmext demo --work-dir .venv-newest/demo --cfg-options train_cfg.max_iters=10

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	$(BIN)/mypy

lint-workflows: $(ACTIONLINT)
	$(ACTIONLINT) -shellcheck $(dir $(ACTIONLINT))shellcheck .github/workflows/*.yml

# Builds the manual into build/site. A broken link or an undescribed public name fails it.
docs: $(DEV)
	$(BIN)/mkdocs build

format: $(DEV)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

install: $(RUNTIME)

# The C++ runtime is linked in and hidden, since this GCC's is newer than manylinux allows.
# auditwheel refuses too new a symbol, but would mend a foreign library by copying it to mmext.libs.
wheel: export PATH := $(CURDIR)/.venv-wheel/bin:$(PATH)
wheel: $(WHEEL_ENV)
	rm -rf build/wheel dist/*manylinux*.whl
	MMEXT_PREBUILD=1 FORCE_CUDA=1 CUDA_HOME='$(CURDIR)/.venv-wheel' CXX=x86_64-conda-linux-gnu-g++ \
		TORCH_CUDA_ARCH_LIST='$(WHEEL_CARDS)' LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL -s' \
		.venv-wheel/bin/python -m build --outdir build/wheel
	.venv-wheel/bin/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
		--wheel-dir build/wheel/audited build/wheel/*.whl
	! .venv-wheel/bin/python -m zipfile --list build/wheel/audited/*.whl | grep '^mmext\.libs/'
	mkdir -p dist
	mv build/wheel/audited/*.whl dist

# Flags go in ARGS, as in ARGS='--full nms'. MMCV_PYTHON names a Python that has a compiled MMCV.
benchmark: peers $(RUNTIME)
	$(BIN)/python tools/benchmark.py --peer 'mmcv=$(or $(MMCV_PYTHON),.venv-mmcv/bin/python)' \
		--peer torchvision=.venv-cuda/bin/python --peer paddle=.venv-paddle/bin/python $(ARGS)

peers: $(if $(MMCV_PYTHON),,$(MMCV_ENV)) $(TORCHVISION_ENV) $(PADDLE_ENV)

# Installs the last commit in new environments. Name some cases, as in CASES='wheel mmcv'.
# WHEEL names a file that `make wheel` made of this commit, which saves building another.
check-install: $(CHECK_INSTALL_ENV)
	$(need-conda)
	MMCV='$(MMCV)' CONDA='$(CONDA)' WHEEL='$(abspath $(WHEEL))' .venv-install/bin/python -m pytest -sv --tb=short \
		$(or $(addprefix tests/install/check_install.py::test_,$(CASES)),tests/install/check_install.py)

# Name some families, and the table in the docs is left alone: FAMILIES='mmrotate/s2anet mmdet/ssd'
# glibc keeps its freed memory, since faulting pages in again would take longer than a small step.
check-ecosystem: export GLIBC_TUNABLES = glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000
check-ecosystem: $(ECOSYSTEM_ENV)
	set -f; $(ECOSYSTEM)/bin/python -m tests.ecosystem.check --work-dir work_dirs/ecosystem/$(STACK) \
		$(if $(filter release,$(STACK)),--write-table) $(FAMILIES)

# Needs nvcc, but no GPU.
check-cuda: $(DEV)
	$(BIN)/python -m pytest -v tests/cuda/check_build.py

# Runs in $(PYTHON) as it is, and installs nothing. Name some parts, as in PARTS='training demo'.
# DEVICE=cpu rehearses without a GPU.
check-gpu:
	$(PYTHON) -m tests.gpu.check $(PARTS) $(addprefix --device ,$(DEVICE)) $(ARGS)

# The wheels that check-gpu needs on a machine without a network.
gpu-kit:
	$(PYTHON) -m tests.gpu.kit $(ARGS)

need-conda = @test -n '$(CONDA)' || { echo "This needs packages from conda-forge." \
	"Install micromamba, mamba or conda. $(1)" >&2; exit 1; }

# Makes the environment that the target lies in, with these packages.
define conda-create
$(call need-conda,$(2))
rm -rf $(firstword $(subst /, ,$@))
'$(CONDA)' create --yes --quiet --prefix '$(CURDIR)/$(firstword $(subst /, ,$@))' \
	--override-channels --channel conda-forge $(1)
endef

# conda's GCC would write its own folder into the library, as a place to load others from.
$(WHEEL_ENV):
	$(call conda-create,python=3.12 python-build auditwheel patchelf \
		cuda-nvcc=$(WHEEL_CUDA) cuda-cuobjdump=$(WHEEL_CUDA) gxx_linux-64=13 sysroot_linux-64=2.28)
	sed -i 's/%{!static:-rpath [^}]*}//' .venv-wheel/lib/gcc/*/*/specs
	@touch $@

$(ACTIONLINT):
	$(call conda-create,actionlint=1.7.12 shellcheck=0.11.0)

$(CHECK_INSTALL_ENV):
	$(PYTHON) -m venv --clear .venv-install
	.venv-install/bin/python -m pip --quiet install --no-compile build pytest uv
	@touch $@

# uv, since it unpacks this torch's gigabytes several times as fast as pip.
$(NEWEST_ENV): BIN := .venv-newest/bin
$(NEWEST_ENV): requirements-newest.txt pyproject.toml setup.py mmext-autoload.pth
	$(PYTHON) -m venv --clear .venv-newest
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirement requirements-newest.txt --editable '.[lite]'
	$(use-headless-opencv)
	@touch $@

$(TORCHVISION_ENV):
	$(PYTHON) -m venv --clear .venv-cuda
	.venv-cuda/bin/python -m pip --quiet install --no-compile 'torch==$(CUDA_TORCH)' 'torchvision==$(TORCHVISION)'
	@touch $@

$(PADDLE_ENV):
	$(PYTHON) -m venv --clear .venv-paddle
	.venv-paddle/bin/python -m pip --quiet install --no-compile 'paddlepaddle==$(PADDLE)'
	@touch $@

$(MMCV_ENV):
	$(call conda-create,python=3.11 'mmcv=$(MMCV)=cpu*' pip,Or name a Python that has a compiled MMCV: make benchmark MMCV_PYTHON=...)
	.venv-mmcv/bin/python -m pip --quiet install --no-compile opencv-python-headless matplotlib
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# MMEngine and MMCV ask for opencv-python, which cannot be imported without libGL. The headless
# build has the same module, so it takes that one's place.
define use-headless-opencv
$(PIP) uninstall --yes opencv-python
$(INSTALL) --force-reinstall --no-deps opencv-python-headless
endef

define install-runtime
$(INSTALL) 'torch==$(TORCH)' --editable '.[lite]'
$(use-headless-opencv)
endef

$(RUNTIME): pyproject.toml setup.py mmext-autoload.pth | $(BIN)/pip
	@echo "Installing torch $(TORCH), MMDetection and mmext into .venv"
	@rm -f .venv/.runtime-*
	$(install-runtime)
	@touch $@

release-packages := --editable '.[lite]' mmrotate==1.0.0rc1 mmyolo==0.6.0
dev-1.x-packages := --editable '.[lite]' 'mmrotate @ $(MMROTATE_DEV)' torchvision
onedl-packages := --editable . onedl-mmcv onedl-mmengine onedl-mmdetection onedl-mmrotate torchvision

$(ECOSYSTEM_ENV): BIN := $(ECOSYSTEM)/bin
$(ECOSYSTEM_ENV): pyproject.toml setup.py mmext-autoload.pth
	$(if $($(STACK)-packages),,$(error STACK must be release, dev-1.x or onedl))
	@echo "Installing torch $(TORCH), MMDetection, MMRotate and mmext into $(ECOSYSTEM)"
	$(PYTHON) -m venv --clear $(ECOSYSTEM)
	$(INSTALL) 'torch==$(TORCH)' $($(STACK)-packages) $(if $(filter onedl,$(STACK)),,mmcls==1.0.0rc6)
	$(use-headless-opencv)
	@touch $@

$(DEV): $(RUNTIME) requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	@touch $@
