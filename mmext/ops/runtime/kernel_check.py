"""Running the operators on their specs' samples, and comparing the results with the references."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from mmext import __version__
from mmext.utils import format_table
from mmext.utils.devices import has_float64

from ..spec import Args, OpSpec
from .accuracy import Comparison, check, isolated_check, severity
from .library import compiler_version, instruction_set
from .observers import as_tuple, moved_to

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class KernelResult(NamedTuple):
    """The worst result of one kernel in one type."""

    spec: OpSpec
    dtype: torch.dtype
    worst: Comparison


def _dtypes_of(device: torch.device) -> list[torch.dtype]:
    return [dtype for dtype in DTYPES if dtype != torch.float64 or has_float64(device)]


def _samples(spec: OpSpec, dtype: torch.dtype, device: torch.device) -> Iterable[Args]:
    if has_float64(device):
        return spec.samples(dtype, device)
    # Some samples are worked out in float64.
    return (moved_to(device, args) for args in spec.samples(dtype, torch.device("cpu")))


def check_kernel(
    spec: OpSpec, device: torch.device, samples: int | None = None
) -> list[KernelResult]:
    """Run all samples, or the first few, in each type. The reference runs on the CPU, so that it
    shares nothing with the device under test."""
    whole = dataclasses.replace(spec, shrink=None)
    findings, cpu = [], torch.device("cpu")
    with isolated_check(device):
        for dtype in _dtypes_of(device):
            results = [
                check(
                    whole,
                    moved_to(cpu, args),
                    moved_to(cpu, as_tuple(spec.kernel(*args))),
                    ran_on=device,
                )
                for args in itertools.islice(_samples(spec, dtype, device), samples)
            ]
            findings.append(KernelResult(spec, dtype, max(results, key=severity)))
    return findings


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        cpu = f"CPU ({instruction_set()})"
        return cpu if device.type == "cpu" else f"{device}, through the {cpu}"
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"


def report(findings: list[KernelResult], device: torch.device) -> str:
    """A table with a row for each kernel and a column for each type, under the versions."""
    rows = []
    for spec, group in itertools.groupby(findings, key=lambda finding: finding.spec):
        cells = (f"{'ok' if f.worst.passed else 'FAILED'} {f.worst.diff2:.0e}" for f in group)
        rows.append([spec.name, spec.direction, *cells])
    types = (str(dtype).removeprefix("torch.") for dtype in _dtypes_of(device))
    header = ["operator", "direction", *types]
    failed = sum(not finding.worst.passed for finding in findings)
    return "\n".join(
        [
            f"mmext {__version__}, torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}, "
            f"compiler {compiler_version()}, instruction set {instruction_set()}",
            f"Device: {describe_device(device)}. Each cell has the worst diff2 of its samples.",
            "",
            format_table(header, rows, labels=2),
            "",
            f"{len(findings) - failed} of {len(findings)} checks passed.",
        ]
    )
