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


def cache_folder() -> Path:
    """Where first-use builds go: ``$MMEXT_CACHE``, or ``mmext`` in the user's cache."""
    if chosen := os.environ.get("MMEXT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmext"


def _compiler_key() -> str:
    """Tells compilers apart without the cost of running one at each import."""
    command = build.find_compiler()
    program = Path(command[0]).resolve()
    status = program.stat()
    identity = (program, status.st_size, status.st_mtime_ns, command[1:])
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]


def locate(plan: list[build.Unit]) -> Path:
    """The library that matches the sources and the running torch, built now if there is none."""
    name, here = build.library_name(plan), Path(__file__).parent
    if (here / name).exists():
        return here / name
    cached = cache_folder() / _compiler_key() / name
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
            stale = any(here.glob("libmmext-*.so"))
            reason = "the installed ones are for another torch" if stale else "first use"
            print(
                f"mmext: compiling the operators for torch {torch.__version__} ({reason}) into "
                f"{cached.parent}. This takes about a minute, once.",
                file=sys.stderr,
                flush=True,
            )
            build.compile_library(plan, cached)
    return cached


def load() -> None:
    """Register the kernels with torch, unless a build of them is already loaded."""
    if not hasattr(torch.ops.mmext, "instruction_set"):
        torch.ops.load_library(str(locate(build.units())))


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
