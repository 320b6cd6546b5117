"""The one description of the kernels' build, for ``pip install`` and for the first use.

``torch.utils.cpp_extension`` will not do: it ties a library to one torch, and cannot compile a file
once for each instruction set.
"""

import hashlib
import os
import platform
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mmext.utils import UserError, atomic_write

from .processes import Job, run_together
from .toolkit import Toolkit

_PACKAGE = Path(__file__).resolve().parents[2]

_STANDARD = "-std=c++17"
# No fast-math: the kernels rely on NaN and infinity. Products may fuse with sums.
_COMMON = ("-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast", "-Wall")
_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq")

_REMEDY = "The build needs g++ or clang++ with C++17. Set CXX to one."
_CUDA_REMEDY = (
    "Set CXX to a compiler that this nvcc supports, or CUDA_HOME to another toolkit. "
    "FORCE_CUDA=0 builds the CPU kernels alone."
)


@dataclass(frozen=True)
class Unit:
    """One run of a compiler, over the files in each folder of ``csrc`` that match ``pattern``."""

    pattern: str
    flags: tuple[str, ...]
    by_nvcc: bool = False

    def files(self) -> list[Path]:
        folder = source_folder()
        return [path.relative_to(folder) for path in sorted(folder.glob(f"*/{self.pattern}"))]


def source_folder() -> Path:
    """``csrc``: inside an installed package, or beside the package in a checkout."""
    packaged = _PACKAGE / "csrc"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "csrc"


def packaged_library(*, cuda: bool) -> Path:
    """Where a wheel keeps its library, from the package's folder."""
    return Path("ops", f"libmmext-{'cuda' if cuda else 'cpu'}.so")


def units(*, cuda: bool = False, avx512_on_avx2: bool = False) -> list[Unit]:
    """What to compile: the entries, the CPU kernels for each instruction set, and the CUDA kernels.

    ``avx512_on_avx2`` builds the 64-byte variant from AVX2 instructions, so that a machine without
    AVX-512 can test its logic.
    """
    variants: dict[str, tuple[str, ...]] = {"kBaseline": ()}
    if platform.machine() == "x86_64":
        variants |= {"kAvx2": _AVX2, "kAvx512": _AVX2 if avx512_on_avx2 else _AVX512}
    entries = (
        "-O2",
        *(["-DMMEXT_AVX512_ON_AVX2"] if avx512_on_avx2 else []),
        *(["-DMMEXT_CUDA"] if cuda else []),
    )
    kernels = (("-O3", "-Wno-psabi", f"-DMMEXT_ISA={isa}", *m) for isa, m in variants.items())
    plan = [Unit("op.cpp", entries), *(Unit("cpu.cpp", flags) for flags in kernels)]
    device = Unit("*.cu", ("-O3", "--expt-relaxed-constexpr", "--threads=0"), by_nvcc=True)
    return [*plan, device] if cuda else plan


def stamp(plan: list[Unit]) -> str:
    """A digest of all that a binary must match: the sources, the flags and the kind of machine."""
    digest = hashlib.sha256(repr((plan, _STANDARD, _COMMON, platform.machine())).encode())
    folder = source_folder()
    for path in sorted(folder.glob("*/*")):
        digest.update(f"{path.relative_to(folder)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def find_compiler() -> list[str]:
    """The compiler's command: ``$CXX``, or the first usual name on ``PATH``."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    names = chosen[:1] or ["c++", "g++", "clang++"]
    for name in names:
        if path := shutil.which(name):
            return [path, *chosen[1:]]
    raise UserError(
        f"mmext needs a C++ compiler to build its operators, and found no {' or '.join(names)}. "
        "Install one (on Debian or Ubuntu: apt-get install g++), set CXX to its path, or install "
        "mmext's binary wheel."
    )


def _nvcc(toolkit: Toolkit) -> list[str]:
    """nvcc, over the compiler that builds the rest. With ``CXX='ccache g++'`` that is ``g++``."""
    programs = [word for word in find_compiler() if not word.startswith("-")]
    return [toolkit.nvcc, "-ccbin", programs[-1], *toolkit.architecture_flags()]


def compile_job(
    files: list[Path], flags: tuple[str, ...], output: Path, toolkit: Toolkit | None = None
) -> Job:
    """The job that compiles files as one, by nvcc if a toolkit is given."""
    source = output.with_suffix(".cpp" if toolkit is None else ".cu")
    source.write_text("".join(f'#include "{path}"\n' for path in files))
    rest = [_STANDARD, *flags, f"-I{source_folder()}", "-c", str(source), "-o", str(output)]
    if toolkit is None:
        return Job([*find_compiler(), *_COMMON, *rest], _REMEDY)
    return Job([*_nvcc(toolkit), f"-Xcompiler={','.join(_COMMON)}", *rest], _CUDA_REMEDY)


def link(objects: list[Path], target: Path, toolkit: Toolkit | None = None) -> None:
    """``target`` appears whole or not at all."""
    flags = shlex.split(os.environ.get("LDFLAGS", ""))
    with atomic_write(target) as partial:
        rest = ["-shared", *map(str, objects), "-o", str(partial)]
        if toolkit is None:
            job = Job([*find_compiler(), *rest, *flags], _REMEDY)
        else:
            # nvcc links its runtime statically, so the toolkit is not needed afterwards. Its
            # symbols are hidden, or our calls would reach the runtime that torch has loaded.
            flags.append("-Wl,--exclude-libs,ALL")
            passed = [f'-Xcompiler="{flag}"' for flag in flags]
            job = Job([*_nvcc(toolkit), *rest, f"-L{toolkit.libraries}", *passed], _CUDA_REMEDY)
        run_together([job])


def compile_library(plan: list[Unit], target: Path, toolkit: Toolkit | None = None) -> None:
    """Build the shared library. A plan with CUDA needs the ``toolkit``."""
    with tempfile.TemporaryDirectory(prefix="mmext-build-") as scratch:
        objects = [Path(scratch, f"{index}.o") for index in range(len(plan))]
        run_together(
            compile_job(unit.files(), unit.flags, output, toolkit if unit.by_nvcc else None)
            for unit, output in zip(plan, objects, strict=True)
        )
        link(objects, target, toolkit)
