"""Running the CPU kernel on copies, for a device that has no kernel of its own."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..build.toolkit import NoToolkitError, find_toolkit
from . import library
from .observers import moved_to

_CPU = torch.device("cpu")


def on_cpu_copies(kernel: Callable[..., Any], device: torch.device, *args: Any) -> Any:
    token = library.CPU_KERNELS_CHOSEN.set(True)
    try:
        result = kernel(*moved_to(_CPU, args))
    finally:
        library.CPU_KERNELS_CHOSEN.reset(token)
    return result.to(device) if isinstance(result, Tensor) else moved_to(device, result)


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """The cause and the remedy, or None if the library has kernels for a device."""
    if device.type != "cuda" and not (library.GPU_ON_HOST and device.type == "cpu"):
        return "It has kernels for CPUs and CUDA. If the copies cost too much, use one of those."
    if torch.version.hip:
        return "It has none for ROCm. If the copies cost too much, use the CPU or a CUDA device."
    if not library.HAS_GPU_KERNELS:
        try:
            find_toolkit()
        except NoToolkitError as error:
            return f"It was built without its CUDA kernels. {error}"
        return "It was loaded without its CUDA kernels. Start the program again to build them."
    problem = library.gpu_problem(device)
    return problem and (
        f"Its CUDA kernels cannot run there: {problem}. Update the driver, or install mmext from "
        "source with CUDA_HOME set to a toolkit that suits the driver and the card."
    )


@functools.cache
def warn_once(device_type: str, why: str) -> None:
    warnings.warn(
        f"mmext runs its operators for {device_type} tensors on the CPU, on copies. {why}",
        stacklevel=1,
    )
