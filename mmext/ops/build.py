"""The one description of the kernels' build, for ``pip install`` and for the first use."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from mmext.utils import UserError, write_whole

from .toolkit import Toolkit

_PACKAGE = Path(__file__).resolve().parents[1]
_TORCH = Path(torch.__file__).parent

# No fast-math: the kernels rely on NaN and infinity. Products may fuse with sums.
_COMMON = ("-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast", "-Wall")
_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq")

_REMEDY = "The build needs GCC with OpenMP, new enough for torch's headers. Set CXX to one."
_CUDA_REMEDY = (
    "Set CXX to a GCC that this nvcc supports, or CUDA_HOME to another toolkit. "
    "FORCE_CUDA=0 builds the CPU kernels alone."
)


@dataclass(frozen=True)
class Unit:
    """One run of a compiler, over the files in each folder of ``csrc`` that match ``pattern``."""

    pattern: str
    flags: tuple[str, ...]
    by_nvcc: bool = False


def source_folder() -> Path:
    """``csrc``: inside an installed package, or beside the package in a checkout."""
    packaged = _PACKAGE / "csrc"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "csrc"


def units(*, cuda: bool = False, avx512_on_avx2: bool = False) -> list[Unit]:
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
        *(["-DMMEXT_CUDA"] if cuda else []),
    )
    kernels = (("-O3", "-Wno-psabi", f"-DMMEXT_ISA={isa}", *m) for isa, m in variants.items())
    plan = [Unit("*op.cpp", glue), *(Unit("cpu.cpp", flags) for flags in kernels)]
    # The longest job goes first. It is one job for each architecture.
    device = Unit("*.cu", ("-O3", "--expt-relaxed-constexpr", "--threads=0"), by_nvcc=True)
    return [device, *plan] if cuda else plan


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


def torch_headers() -> Path:
    """pip's torch has its headers in the package, and conda's in the environment's ``include``."""
    folders = [Path(root, "include") for root in (_TORCH, sys.base_prefix)]
    for folder in folders:
        if (folder / "ATen/core/Tensor.h").exists():
            return folder
    raise UserError(
        "mmext needs torch's C++ headers to build its operators, and they are neither in "
        f"{folders[0]} nor in {folders[1]}. Install torch again, with pip or conda."
    )


def _standard() -> str:
    """The C++ standard that torch asks of programs that include its headers."""
    config = (_TORCH / "share/cmake/Torch/TorchConfig.cmake").read_text()
    return "-std=c++" + re.findall(r"CXX_STANDARD\s+(\d+)", config)[0]


def _run(command: list[str], remedy: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise UserError(
            f"mmext could not build its operators. This command failed:\n{shlex.join(command)}\n"
            f"{(result.stdout + result.stderr)[-4000:]}\n{remedy}"
        )
    return result.stdout + result.stderr


def _nvcc(toolkit: Toolkit) -> list[str]:
    """nvcc, over the compiler that builds the rest. With ``CXX='ccache g++'`` that is ``g++``."""
    programs = [word for word in find_compiler() if not word.startswith("-")]
    return [toolkit.nvcc, "-ccbin", programs[-1], *toolkit.architecture_flags()]


def compile_files(
    files: list[Path], flags: tuple[str, ...], output: Path, toolkit: Toolkit | None = None
) -> str:
    """Compile files as one, by nvcc if a toolkit is given. Returns what the compiler printed."""
    source = output.with_suffix(".cpp" if toolkit is None else ".cu")
    source.write_text("".join(f'#include "{path}"\n' for path in files))
    rest = [_standard(), *flags, f"-I{source_folder()}", "-isystem", str(torch_headers())]
    rest += ["-c", str(source), "-o", str(output)]
    if toolkit is None:
        return _run([*find_compiler(), *_COMMON, *rest], _REMEDY)
    return _run([*_nvcc(toolkit), f"-Xcompiler={','.join(_COMMON)}", *rest], _CUDA_REMEDY)


def compile_unit(unit: Unit, output: Path, toolkit: Toolkit | None = None) -> str:
    folder = source_folder()
    files = [path.relative_to(folder) for path in sorted(folder.glob(f"*/{unit.pattern}"))]
    return compile_files(files, unit.flags, output, toolkit if unit.by_nvcc else None)


def link(objects: list[Path], target: Path, toolkit: Toolkit | None = None) -> None:
    """``target`` appears whole or not at all."""
    with write_whole(target) as partial:
        rest = ["-shared", *map(str, objects), f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        rest += ["-o", str(partial)]
        if toolkit is None:
            _run([*find_compiler(), "-fopenmp", *rest], _REMEDY)
        else:  # nvcc links its runtime statically, so the toolkit is not needed afterwards.
            _run([*_nvcc(toolkit), "-Xcompiler=-fopenmp", *rest, "-ltorch_cuda"], _CUDA_REMEDY)


def compile_library(plan: list[Unit], target: Path, toolkit: Toolkit | None = None) -> None:
    """Build the shared library. A plan with CUDA needs the ``toolkit``."""
    with tempfile.TemporaryDirectory(prefix="mmext-build-") as scratch:
        objects = [Path(scratch, f"{index}.o") for index in range(len(plan))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_unit, plan, objects, [toolkit] * len(plan)))
        link(objects, target, toolkit)
