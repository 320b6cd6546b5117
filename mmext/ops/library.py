"""Finding the compiled kernels, building them if need be, and choosing their instruction set."""

import fcntl
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mmext.utils import UserError

from . import build
from .toolkit import Toolkit, toolkit_for_build


def cache_folder() -> Path:
    """Where first-use builds go: ``$MMEXT_CACHE``, or ``mmext`` in the user's cache."""
    if chosen := os.environ.get("MMEXT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmext"


def _compiler_key(toolkit: Toolkit | None) -> str:
    """Tells compilers apart without the cost of running one at each import."""
    command = build.find_compiler()
    program = Path(command[0]).resolve()
    status = program.stat()
    identity = (program, status.st_size, status.st_mtime_ns, command[1:], toolkit)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]


def _installed(plan: list[build.Unit]) -> Path:
    return Path(__file__).with_name(build.library_name(plan))


def locate(plan: list[build.Unit], toolkit: Toolkit | None = None) -> Path:
    """The library that matches the sources and the running torch, built now if there is none."""
    installed = _installed(plan)
    if installed.exists():
        return installed
    try:
        cached = cache_folder() / _compiler_key(toolkit) / installed.name
    except UserError:
        # A compute node without a compiler can use what another machine built into its cache.
        for other in sorted(cache_folder().glob(f"*/{installed.name}")):
            return other
        raise
    if cached.exists():
        return cached

    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        lock = cached.with_suffix(".lock").open("w")
    except OSError as error:
        raise UserError(
            f"mmext cannot write its compiled operators to {cached.parent} ({error.strerror}). "
            "Set MMEXT_CACHE to a folder that you can write to."
        ) from None
    # The system frees this lock when its holder dies, so a killed build blocks nobody.
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not cached.exists():
            stale = any(installed.parent.glob("libmmext-*.so"))
            reason = (
                "the installed ones are for another torch, or lack CUDA" if stale else "first use"
            )
            wait = "about a minute" if toolkit is None else "a few minutes with CUDA"
            print(
                f"mmext: compiling the operators for torch {torch.__version__} ({reason}) into "
                f"{cached.parent}. This takes {wait}, once.",
                file=sys.stderr,
                flush=True,
            )
            build.compile_library(plan, cached, toolkit)
    return cached


def load() -> None:
    """Register the kernels with torch, unless a build of them is already loaded."""
    if hasattr(torch.ops.mmext, "instruction_set"):
        return
    # CUDA kernels that were installed need no toolkit, which a deployed machine often lacks.
    path = _installed(build.units(cuda=True)) if torch.version.cuda else None
    if path is None or not path.exists():
        toolkit = toolkit_for_build()
        path = locate(build.units(cuda=toolkit is not None), toolkit)
    torch.ops.load_library(str(path))


def loaded_file() -> Path:
    """The library that the kernels came from."""
    return next(p for p in map(Path, torch.ops.loaded_libraries) if p.name.startswith("libmmext-"))


def operator(name: str) -> Any:
    """``torch.ops.mmext.<name>``, with its one overload already chosen."""
    return getattr(torch.ops.mmext, name).default


def instruction_sets() -> list[str]:
    """Those of ``'baseline'``, ``'avx2'`` and ``'avx512'`` that this CPU can run."""
    return torch.ops.mmext.instruction_sets()


def instruction_set() -> str:
    """The variant in use: torch's choice, which ``ATEN_CPU_CAPABILITY`` lowers."""
    return torch.ops.mmext.instruction_set()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels of the whole process on one variant, for the length of a block."""
    before = instruction_set()
    torch.ops.mmext.set_instruction_set(name)
    try:
        yield
    finally:
        torch.ops.mmext.set_instruction_set(before)


load()
