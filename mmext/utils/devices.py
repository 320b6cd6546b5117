"""Choosing a device, copying to it, and working around one that has no float64."""

import torch
from torch import Tensor

from .errors import UserError


def usable_device(device: str | torch.device) -> torch.device:
    """Check that torch can put a tensor on a device.

    Args:
        device: Any of torch's names, such as ``'cpu'``, ``'cuda:1'``, ``'mps'`` or ``'npu'``.

    Returns:
        The device, with an index only if it was given one.

    Raises:
        UserError: If torch does not know the name, or this machine lacks the device.
    """
    try:
        place = torch.device(device)
        count = torch.get_device_module(place).device_count()
    except RuntimeError as error:
        raise UserError(
            "--device must be cpu, cuda, cuda:N, mps, xpu or a back end that another package has "
            f"added to torch, such as npu, got {str(device)!r}."
        ) from error
    if not 0 <= (place.index or 0) < count:
        hidden = " CUDA_VISIBLE_DEVICES," if place.type == "cuda" else ""
        raise UserError(
            f"There is no {place}: torch {torch.__version__} sees {count} {place.type} device(s). "
            f"Check the driver,{hidden} and that this build of torch is for {place.type}, or pass "
            "--device cpu."
        )
    # The models turn autocast off here and there, which torch 2.4 refuses to do for MPS.
    if not torch.amp.is_autocast_available(place.type):
        raise UserError(
            f"mmext needs autocast, which torch {torch.__version__} lacks for {place.type}. "
            "Upgrade torch, or pass --device cpu."
        )
    try:
        torch.empty(1, device=place)
    except RuntimeError as error:  # A GPU is counted even if its driver is too old.
        raise UserError(
            f"torch cannot use {place}. Pass --device cpu, or mend this: {error}"
        ) from error
    return place


def has_float64(device: torch.device) -> bool:
    """Whether every device of this kind has float64. MPS has none, nor have some XPUs and NPUs."""
    return device.type in ("cpu", "cuda", "meta")


def to_float64(tensor: Tensor) -> Tensor:
    """Convert to float64, on the CPU unless the tensor's own device is sure to have that type."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()


def to_device(tensor: Tensor, device: str | torch.device) -> Tensor:
    """Copy a CPU tensor to a device, without waiting for the work that is queued there."""
    kind = torch.device(device).type
    if kind == "cuda":
        tensor = tensor.pin_memory()
    # MPS would read the memory later, when it may have been freed.
    return tensor.to(device, non_blocking=kind not in ("cpu", "mps"))
