"""``mmext selfcheck``. It needs nothing from OpenMMLab."""

from dataclasses import dataclass

import torch

from mmext import ops
from mmext.utils.devices import usable_device

from .runtime.first_use import put_off, remember
from .runtime.kernel_check import Finding, check_kernel, report


@dataclass(frozen=True)
class SelfCheckResult:
    """What the self-check found. As a string, it is the table that the command prints."""

    device: torch.device
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.worst.passed for finding in self.findings)

    def __str__(self) -> str:
        return report(self.findings, self.device)


def selfcheck(device: str | torch.device = "cpu") -> SelfCheckResult:
    """Hold every operator to its reference on ``device``: both passes, in four types.

    float64 is left out on devices other than a CPU or CUDA.
    """
    place = usable_device(device)
    findings = []
    # The check at first use would stop at the first failure, where the table should show them all.
    with put_off():
        for spec in ops.registered_ops():
            findings += (own := check_kernel(spec, place))
            if place.type == "cuda":
                remember(own, place)
    return SelfCheckResult(place, findings)
