"""The parts that build the kernels and check their results."""

import os
import shutil
from functools import partial
from pathlib import Path

from tests.gpu.box import CommandFailure, last_match
from tests.gpu.report import CannotRun, NotApplicable

_BUILD = """
import sys, torch
from mmext.ops.runtime import fallback, library
if sys.argv[1] == "cuda" and (why := fallback.why_no_kernels(torch.device("cuda", 0))):
    sys.exit(f"mmext would run its operators on the CPU. {why}")
print(f"Loaded {library.PATH.name}, compiler {library.compiler_version()}")
"""
# torch's own kernels are left out of the slow tools.
_OURS = ("--kernel-name", "kns=mmext")
_TOOLS = {"memcheck": ("--padding", "256"), "racecheck": _OURS, "synccheck": _OURS}


def build(box):
    yield "kernels", lambda: last_match(r"^Loaded (.*)", box.python("-c", _BUILD, box.device))


def operators(box):
    yield "self-check", lambda: last_match(r"^\d+ of \d+ checks passed", box.mmext("selfcheck"))
    yield "tests", partial(_test, box)


def _test(box):
    box.require("pytest")
    chosen = "cuda or baseline" if box.rehearsal else "cuda"
    output = box.python("-m", "pytest", "tests/ops", "-q", "--color=no", "-k", chosen)
    return last_match(r"^\d+ passed(?:, \d+ skipped)?", output)


def sanitizer(box):
    if box.rehearsal:
        yield "compute-sanitizer", partial(_launch_unwatched, box)
    else:
        yield from ((tool, partial(_sanitize, box, tool)) for tool in _TOOLS)


def _launch(box, under=()):
    # Within one of the caching allocator's blocks, a stray access would go unseen.
    words = ("-m", "tests.gpu.launch_kernels", box.device)
    output = box.python(*words, under=under, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    return last_match(r"^[1-9]\d* calls", output), output


def _launch_unwatched(box):
    raise NotApplicable(f"it needs a GPU, so its {_launch(box)[0]} ran without it")


def _sanitize(box, tool):
    home = Path(box.variables.get("CUDA_HOME") or "/usr/local/cuda")
    path = os.pathsep.join([box.variables.get("PATH", ""), str(home / "bin")])
    if (program := shutil.which("compute-sanitizer", path=path)) is None:
        raise CannotRun("compute-sanitizer, of CUDA's toolkit, is not on PATH or in CUDA_HOME")
    flags = ["--tool", tool, *_TOOLS[tool], "--error-exitcode", "1"]
    flags += ["--launch-timeout", "0"]  # Importing torch can outlast the default.
    flags += ["--report-api-errors", "no"]  # Real ones raise, and torch expects some others.
    try:
        calls, output = _launch(box, [program, *flags])
    except CommandFailure as failure:
        if "Device not supported" in failure.output:
            raise CannotRun("compute-sanitizer does not support this card or sandbox") from None
        raise
    summary = last_match(r"SUMMARY: (.*\b0 errors.*)", output)
    return f"{summary} in {calls}"
