"""A GPU kernel proves itself before its first use, once for each build and kind of card.

``route`` in ``csrc/common/route_op.cpp`` calls :func:`prove` until that returns True.
"""

import hashlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

import torch

from mmext.utils import UserError, write_whole

from . import library
from .observers import PYTHON_SIDE
from .selfcheck import Finding, check_kernel, describe_device
from .spec import OpSpec, registered_ops
from .toolkit import NoToolkitError, find_toolkit

_SAMPLES = 2
_put_off = ContextVar("put_off", default=False)


class SelfCheckError(UserError):
    """A kernel gave wrong results on this device."""


@contextmanager
def put_off() -> Iterator[None]:
    """Let this thread use kernels that have not proved themselves, for the length of a block."""
    token = _put_off.set(True)
    try:
        yield
    finally:
        _put_off.reset(token)


def _record_of(spec: OpSpec, device: torch.device) -> Path:
    binary = library.loaded_file()
    status = binary.stat()
    identity = (binary, status.st_size, status.st_mtime_ns, describe_device(device))
    folder = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    # Deterministic backward passes are other kernels.
    mode = "-deterministic" * torch.are_deterministic_algorithms_enabled()
    return library.cache_folder() / "proved" / folder / f"{spec.name}-{spec.direction}{mode}"


def remember(findings: list[Finding], device: torch.device) -> None:
    """Spare later processes the check of one kernel if it passed, and else make them repeat it."""
    record = _record_of(findings[0].spec, device)
    try:
        if all(finding.worst.passed for finding in findings):
            with write_whole(record) as partial:
                partial.write_text(f"{describe_device(device)}\n")
        else:
            record.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"mmext cannot note its self-check in {record.parent} ({error.strerror}), so each "
            "process repeats it. Set MMEXT_CACHE to a folder that you can write to.",
            stacklevel=1,
        )


def _inside_compiled_code() -> bool:
    """Whether torch.compile is tracing, or running what it made."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "compile_wrapper" or module.startswith(
            ("torch._functorch._aot_autograd", "torch._inductor")
        ):
            return True
        frame = frame.f_back
    return torch.compiler.is_compiling()


def _why_no_kernels() -> str:
    try:
        find_toolkit()
    except NoToolkitError as error:
        return str(error)
    return "The toolkit was not there when mmext was imported. Start the program again."


def prove(name: str, device: torch.device) -> bool:
    """Check the kernel of ``torch.ops.mmext.<name>``. False puts that off to a later call."""
    if not torch.ops.mmext.has_cuda_kernels():
        raise UserError(
            f"{name} was called on {device}, but mmext was built without its CUDA kernels. "
            f"{_why_no_kernels()} mmext builds them when it is next imported."
        )
    if _put_off.get():
        return False
    if os.environ.get("MMEXT_NO_SELFCHECK", "") not in ("", "0"):
        return True
    (spec,) = (spec for spec in registered_ops() if spec.kernel is library.operator(name))
    if _record_of(spec, device).exists():
        return True
    if _inside_compiled_code():
        warnings.warn(
            f"mmext does not check {name} on {device} inside torch.compile. "
            f"Run `mmext selfcheck --device {device}` once.",
            stacklevel=1,
        )
        return False

    findings = check_kernel(spec, device, _SAMPLES)
    remember(findings, device)
    for _, dtype, worst in findings:
        if not worst.passed:
            raise SelfCheckError(
                f"{spec.name} {spec.direction} gives wrong results in {dtype} on "
                f"{describe_device(device)}: diff2 is {worst.diff2:.1e} and diff3 "
                f"{worst.diff3:.1e}, against a threshold of {worst.threshold:g}. Please report "
                f"this with the output of `mmext selfcheck --device {device}`. To go on with the "
                "kernel all the same, set MMEXT_NO_SELFCHECK=1."
            )
    return True


PYTHON_SIDE.define("prove(str name, Device device) -> bool")
PYTHON_SIDE.impl("prove", prove, "CompositeExplicitAutograd")
