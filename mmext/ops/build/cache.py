"""Finding the library that a wheel brought or an earlier use built, and building it if need be."""

import hashlib
import os
import sys
from pathlib import Path

from mmext.utils import UserError

from . import compiler
from .toolkit import Toolkit, toolkit_for_build


def cache_folder() -> Path:
    """Where first-use builds go: ``$MMEXT_CACHE``, or ``mmext`` in the user's cache."""
    if chosen := os.environ.get("MMEXT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmext"


def find_library(*, torch_has_cuda: bool) -> Path:
    """``$MMEXT_LIBRARY``, or the installed library unless a build would add CUDA, or a build."""
    if chosen := os.environ.get("MMEXT_LIBRARY"):
        return Path(chosen).expanduser().absolute()
    package = Path(__file__).parents[2]
    if (whole := package / compiler.packaged_library(cuda=True)).exists():
        return whole
    toolkit = toolkit_for_build(torch_has_cuda=torch_has_cuda)
    if toolkit is None and (plain := package / compiler.packaged_library(cuda=False)).exists():
        return plain
    return cached_library(compiler.units(cuda=toolkit is not None), toolkit)


def _compiler_key(toolkit: Toolkit | None) -> str:
    """Tells compilers apart without the cost of running one at each import."""
    command = compiler.find_compiler()
    program = Path(command[0]).resolve()
    status = program.stat()
    identity = (program, status.st_size, status.st_mtime_ns, command[1:], toolkit)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]


def cached_library(plan: list[compiler.Unit], toolkit: Toolkit | None = None) -> Path:
    """The library that matches the sources, built now if the cache has none."""
    name = f"libmmext-{compiler.stamp(plan)}.so"
    try:
        cached = cache_folder() / _compiler_key(toolkit) / name
    except UserError:
        # A compute node without a compiler can use what another machine built into its cache.
        for other in sorted(cache_folder().glob(f"*/{name}")):
            return other
        raise
    if cached.exists():
        return cached

    from filelock import FileLock  # It imports asyncio, which most starts can do without.

    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        # The system frees this lock when its holder dies, so a killed build blocks nobody.
        lock = FileLock(cached.with_suffix(".lock")).acquire()
    except OSError as error:
        raise UserError(
            f"mmext cannot write its compiled operators to {cached.parent} ({error.strerror}). "
            "Set MMEXT_CACHE to a folder that you can write to."
        ) from None
    with lock:
        if not cached.exists():
            wait = "about half a minute" if toolkit is None else "a few minutes with CUDA"
            print(
                f"mmext: compiling the operators into {cached.parent}. This takes {wait}, once.",
                file=sys.stderr,
                flush=True,
            )
            compiler.compile_library(plan, cached, toolkit)
    return cached
