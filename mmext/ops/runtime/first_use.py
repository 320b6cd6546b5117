"""The self-check of a GPU kernel before its first use, once for each build and GPU model."""

import hashlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from mmext.utils import UserError, atomic_write

from ..build.cache import cache_folder
from ..spec import OpSpec
from . import library
from .kernel_check import KernelResult, check_kernel, describe_device
from .registry import spec_of

_SAMPLES = 2
_skipping = ContextVar("skip_selfcheck", default=False)
# By operator, device and whether algorithms are deterministic: whether the GPU kernel is used.
_verdicts: dict[tuple[Any, torch.device, bool], bool] = {}


class SelfCheckError(UserError):
    """A kernel gave wrong results on this device."""


@contextmanager
def skip_selfcheck() -> Iterator[None]:
    """Let this thread use GPU kernels without their self-check, inside a ``with`` block."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def _cache_file(spec: OpSpec, device: torch.device) -> Path:
    binary = library.PATH
    status = binary.stat()
    identity = (binary, status.st_size, status.st_mtime_ns, describe_device(device))
    folder = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    # Deterministic backward passes are other kernels.
    mode = "-deterministic" if torch.are_deterministic_algorithms_enabled() else ""
    return cache_folder() / "proved" / folder / f"{spec.name}-{spec.direction}{mode}"


def cache_selfcheck(findings: list[KernelResult], device: torch.device) -> None:
    """Cache a kernel's pass on disk, so later processes skip its check. A failure clears it."""
    record = _cache_file(findings[0].spec, device)
    try:
        if all(finding.worst.passed for finding in findings):
            with atomic_write(record) as partial:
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
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "compile_wrapper" or module.startswith(
            ("torch._functorch._aot_autograd", "torch._inductor")
        ):
            return True
    return torch.compiler.is_compiling()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def passes_selfcheck(operator: Any, device: torch.device) -> bool:
    """Whether to use an operator's GPU kernel, and not the CPU's. The first call checks it."""
    if _skipping.get():
        return True
    key = (operator, device, torch.are_deterministic_algorithms_enabled())
    if key not in _verdicts:
        verdict = selfcheck_kernel(spec_of(operator), device)
        if verdict is None:
            return True
        _verdicts[key] = verdict
    return _verdicts[key]


def selfcheck_kernel(spec: OpSpec, device: torch.device) -> bool | None:
    """Whether a kernel passes its self-check, or None if that must wait for a later call."""
    if _is_set("MMEXT_NO_SELFCHECK") or _cache_file(spec, device).exists():
        return True
    if library.is_capturing(device):
        return None
    if _inside_compiled_code():
        warnings.warn(
            f"mmext does not check {spec.name} {spec.direction} on {device} inside torch.compile. "
            f"Run `mmext selfcheck --device {device}` once.",
            stacklevel=1,
        )
        return None

    with skip_selfcheck():
        findings = check_kernel(spec, device, _SAMPLES)
    cache_selfcheck(findings, device)
    for _, dtype, worst in findings:
        if worst.passed:
            continue
        fault = (
            f"{spec.name} {spec.direction} gives wrong results in {dtype} on "
            f"{describe_device(device)}: diff2 is {worst.diff2:.1e} and diff3 "
            f"{worst.diff3:.1e}, against a threshold of {worst.threshold:g}. Please report "
            f"this with the output of `mmext selfcheck --device {device}`."
        )
        if not _is_set("MMEXT_CPU_FALLBACK"):
            raise SelfCheckError(
                f"{fault} To run such a kernel on the CPU, set MMEXT_CPU_FALLBACK=1. To go on with "
                "the kernel all the same, set MMEXT_NO_SELFCHECK=1."
            )
        warnings.warn(f"{fault} It runs on the CPU, as MMEXT_CPU_FALLBACK asks.", stacklevel=1)
        return False
    return True
