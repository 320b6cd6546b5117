"""`make check-cuda`: what nvcc can show without a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mmext.ops.build import compiler
from mmext.ops.build.processes import run_together
from mmext.ops.build.toolkit import find_toolkit

ROOT = Path(__file__).parents[2]
CARDS = {"sm_75", "sm_80", "sm_90", "sm_120"}
STRICT = ("-Werror=all-warnings", "-Xcompiler=-Wextra,-Werror", "-Xptxas=-v,-Werror")


@pytest.fixture(scope="module", autouse=True)
def _environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
        patch.setenv("FORCE_CUDA", "1")
        yield


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """mmext as pip installs it when it builds ahead of time."""
    source, site = (tmp_path_factory.mktemp(name) for name in ("source", "site"))
    left_out = shutil.ignore_patterns(".*", "work_dirs", "data", "dist")
    shutil.copytree(ROOT, source, ignore=left_out, dirs_exist_ok=True)
    command = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", site]
    subprocess.run(command, cwd=source, check=True)
    return site


def test_the_library_lacks_no_symbol_and_needs_no_part_of_cuda_or_torch(site):
    (library,) = site.rglob("*.so")
    report = subprocess.check_output(["ldd", "-r", library], stderr=subprocess.STDOUT, text=True)
    assert "libc.so" in report
    assert not re.search("undefined symbol|libcu|libtorch|libc10|omp\\.so|libpython", report)
    exported = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert "mmext_gpu_problem" in exported
    assert not re.search(r" _*cuda", exported)


def test_an_installed_build_needs_no_toolkit_and_no_driver(site):
    code = (
        "import mmext.apis, torch\n"
        "from mmext.ops.runtime.library import PATH\n"
        "print(PATH, torch.ops.mmext.has_cuda_kernels(), mmext.apis.selfcheck('cpu').passed)"
    )
    bare = {**os.environ, "CUDA_HOME": str(site), "CXX": "no-compiler", "PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=site, env=bare, text=True)
    assert printed.startswith(str(site))
    assert printed.split()[-2:] == ["True", "True"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """What ptxas says of every kernel on every card, and the PTX of each kernel by its name."""
    folder = tmp_path_factory.mktemp("kernels")
    (unit,) = (unit for unit in compiler.units(cuda=True) if unit.by_nvcc)
    flags = (*unit.flags, *STRICT, "--keep", f"--keep-dir={folder}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", ";".join(f"{int(c[3:]) / 10}" for c in CARDS))
        job = compiler.compile_job(unit.files(), flags, folder / "kernels.o", find_toolkit())
    (log,) = run_together([job])
    (ptx,) = folder.glob("*compute_80.ptx")
    bodies = re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx.read_text(), flags=re.S)
    return log, {readable(name): body for name, body in bodies}


def readable(name):
    return subprocess.run(["c++filt", name], capture_output=True, text=True, check=True).stdout


def test_all_compile_without_warnings_and_only_float64_may_spill(compiled):
    log, kernels = compiled
    entries = re.findall(
        r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores", log, flags=re.S
    )
    assert {card for _, card, _ in entries} == CARDS
    assert len(entries) == len(kernels) * len(CARDS)
    spilling = [(readable(name), card) for name, card, spilled in entries if int(spilled)]
    assert [entry for entry in spilling if "<double" not in entry[0]] == []


def test_bandwidth_bound_kernels_move_16_bytes_at_a_time_without_atomics(compiled):
    wide = r"\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)"
    rotations = [body for name, body in compiled[1].items() if "mmext::arf::" in name]
    (priors,) = (body for name, body in compiled[1].items() if "mmext::prior::" in name)
    assert len(rotations) == 7
    for body in rotations:
        assert re.search(f"ld{wide}", body)
        assert re.search(f"st{wide}", body)
        assert not re.search(r"\b(atom|red)\.", body)
    assert len(re.findall(f"st{wide}", priors)) == priors.count("st.global") > 0
