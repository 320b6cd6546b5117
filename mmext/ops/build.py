"""The one description of the kernels' build, for ``pip install`` and for the first use.

``setup.py`` loads this file by its path, so it imports nothing from ``mmext.ops``.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from mmext.utils import UserError, write_whole

_PACKAGE = Path(__file__).resolve().parents[1]
_TORCH = Path(torch.__file__).parent

# No fast-math: the kernels rely on NaN and infinity. Products may fuse with sums.
_COMMON = ("-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast", "-Wall")
_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq")


@dataclass(frozen=True)
class Unit:
    """One run of the compiler, over every operator's file of this name."""

    file_name: str
    flags: tuple[str, ...]


def source_folder() -> Path:
    """``csrc``: inside an installed package, or beside the package in a checkout."""
    packaged = _PACKAGE / "csrc"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "csrc"


def units(*, avx512_on_avx2: bool = False) -> list[Unit]:
    """What to compile. Torch's headers are read once, which is most of the build's time.

    ``avx512_on_avx2`` builds the 64-byte variant from AVX2 instructions, so that a machine without
    AVX-512 can test its logic.
    """
    variants: dict[str, tuple[str, ...]] = {"kBaseline": ()}
    if platform.machine() == "x86_64":
        variants |= {"kAvx2": _AVX2, "kAvx512": _AVX2 if avx512_on_avx2 else _AVX512}
    glue = (
        "-O2",
        "-fopenmp",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(["-DMMEXT_AVX512_ON_AVX2"] if avx512_on_avx2 else []),
    )
    kernels = (("-O3", "-Wno-psabi", f"-DMMEXT_ISA={isa}", *m) for isa, m in variants.items())
    return [Unit("op.cpp", glue), *(Unit("cpu.cpp", flags) for flags in kernels)]


def stamp(plan: list[Unit]) -> str:
    """A digest of all that a binary must match: the sources, the flags and torch."""
    versions = (torch.__version__, torch.version.git_version, torch.version.cuda)
    digest = hashlib.sha256(repr((plan, _COMMON, versions, platform.machine())).encode())
    folder = source_folder()
    for path in sorted(folder.glob("*/*")):
        digest.update(f"{path.relative_to(folder)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def library_name(plan: list[Unit]) -> str:
    return f"libmmext-{stamp(plan)}.so"


def find_compiler() -> list[str]:
    """The compiler's command: ``$CXX``, or the first usual name on ``PATH``."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    names = chosen[:1] or ["c++", "g++", "clang++"]
    for name in names:
        if path := shutil.which(name):
            return [path, *chosen[1:]]
    raise UserError(
        f"mmext needs a C++ compiler to build its operators, and found no {' or '.join(names)}. "
        "Install one (on Debian or Ubuntu: apt-get install g++), or set CXX to its path."
    )


def _standard() -> str:
    """The C++ standard that torch asks of programs that include its headers."""
    config = (_TORCH / "share/cmake/Torch/TorchConfig.cmake").read_text()
    return "-std=c++" + re.findall(r"CXX_STANDARD\s+(\d+)", config)[0]


def _run(command: list[str], source: str = "") -> None:
    result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise UserError(
            f"mmext could not build its operators. This command failed:\n{shlex.join(command)}\n"
            f"{result.stderr[-4000:]}\n"
            "The build needs GCC or Clang, with OpenMP, new enough for torch's headers. "
            "Set CXX to such a compiler."
        )


def compile_library(plan: list[Unit], target: Path) -> None:
    """Build the shared library. ``target`` appears whole or not at all."""
    compiler, folder = find_compiler(), source_folder()
    shared = [*compiler, _standard(), *_COMMON, f"-I{folder}", "-isystem", str(_TORCH / "include")]
    with tempfile.TemporaryDirectory(prefix="mmext-build-") as scratch:
        objects = [f"{scratch}/{index}.o" for index in range(len(plan))]

        def compile_unit(unit: Unit, output: str) -> None:
            files = sorted(folder.glob(f"*/{unit.file_name}"))
            source = "".join(f'#include "{path.relative_to(folder)}"\n' for path in files)
            _run([*shared, *unit.flags, "-x", "c++", "-c", "-", "-o", output], source)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_unit, plan, objects))
        with write_whole(target) as partial:
            libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
            _run([*compiler, "-shared", "-fopenmp", *objects, *libraries, "-o", str(partial)])
