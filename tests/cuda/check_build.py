"""`make check-cuda`: what nvcc and a CUDA build of torch can show without a GPU."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CARDS = {"sm_75", "sm_80", "sm_90", "sm_120"}
STRICT = ("-Werror=all-warnings", "-Xcompiler=-Wextra,-Werror", "-Xptxas=-v,-Werror")


@pytest.fixture(scope="module", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMEXT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
        patch.setenv("FORCE_CUDA", "1")
        yield


def test_the_extension_links_and_loads_with_a_cuda_kernel_for_every_operator():
    import torch

    from mmext import ops
    from mmext.apis import selfcheck

    names = [spec.kernel.name() for spec in ops.registered_ops()]
    assert names
    assert [n for n in names if not torch._C._dispatch_has_kernel_for_dispatch_key(n, "CUDA")] == []
    # Loading binds functions lazily, so a missing one would show only on a card.
    library = ops.library.loaded_file()
    report = subprocess.run(
        ["ldd", "-r", library],
        env={**os.environ, "LD_LIBRARY_PATH": str(Path(torch.__file__).with_name("lib"))},
        capture_output=True,
        text=True,
    )
    assert report.returncode == 0
    assert "undefined symbol" not in report.stdout + report.stderr
    assert selfcheck("cpu").passed


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """What ptxas says of every kernel on every card, and the PTX of each kernel by its name."""
    from mmext.ops import build
    from mmext.ops.toolkit import find_toolkit

    folder = tmp_path_factory.mktemp("kernels")
    (unit,) = (unit for unit in build.units(cuda=True) if unit.by_nvcc)
    unit = dataclasses.replace(unit, flags=(*unit.flags, *STRICT, "--keep", f"--keep-dir={folder}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", ";".join(f"{int(c[3:]) / 10}" for c in CARDS))
        log = build.compile_unit(unit, folder / "kernels.o", find_toolkit())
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


def test_an_installed_build_needs_no_toolkit(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "work_dirs", "data", "build"))
    command = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", site]
    site.mkdir()
    subprocess.run(command, cwd=source, check=True)
    code = (
        "import mmext.ops, torch\n"
        "print(mmext.ops.library.loaded_file(), torch.ops.mmext.has_cuda_kernels())"
    )
    bare = {**os.environ, "CUDA_HOME": str(tmp_path), "CXX": "no-compiler"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=site, env=bare, text=True)
    assert printed.startswith(str(site))
    assert printed.split()[-1] == "True"
