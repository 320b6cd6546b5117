"""``mmext selfcheck``. It needs nothing from OpenMMLab."""

from dataclasses import dataclass

import torch

from mmext import ops
from mmext.utils.devices import usable_device

from .runtime.first_use import cache_selfcheck, skip_selfcheck
from .runtime.kernel_check import KernelResult, check_kernel, report


@dataclass(frozen=True)
class SelfCheckResult:
    """What the self-check found. As a string, it is the table that the command prints.

    Attributes:
        device: Where the kernels ran.
        findings: The worst result of each kernel in each data type.
    """

    device: torch.device
    findings: list[KernelResult]

    @property
    def passed(self) -> bool:
        """Whether every kernel agrees with its reference."""
        return all(finding.worst.passed for finding in self.findings)

    def __str__(self) -> str:
        return report(self.findings, self.device)


def selfcheck(device: str | torch.device = "cpu") -> SelfCheckResult:
    """Check every operator against its reference: forward and backward, in four data types.

    Args:
        device: Where to run the kernels. float64 is left out on devices other than a CPU or CUDA.

    Returns:
        The result of each check. A failed check raises nothing.

    Example:
        >>> from mmext.apis import selfcheck
        >>> selfcheck("cpu").passed  # doctest: +SKIP
        True
    """
    place = usable_device(device)
    findings = []
    # The check at first use would stop at the first failure, where the table should show them all.
    with skip_selfcheck():
        for spec in ops.registered_ops():
            findings += (own := check_kernel(spec, place))
            if place.type == "cuda":
                cache_selfcheck(own, place)
    return SelfCheckResult(place, findings)
