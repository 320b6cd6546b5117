"""Running MMEngine on a device other than the one that it chose when it was imported."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.device import utils as device_utils
from mmengine.runner import Runner
from mmengine.structures import instance_data

from ..patching import patch

#: The accelerators for which MMEngine has mixed precision, launchers and index types.
MMENGINE_ACCELERATORS = ("cuda", "npu", "mlu", "musa")


@contextmanager
def running_on(device: torch.device | None) -> Iterator[str]:
    """Make ``device`` MMEngine's for the length of a block.

    Args:
        device: A device that exists, or ``None`` to keep MMEngine's choice.

    Yields:
        A line for the log, which names the device and what was changed for it.
    """
    default = get_device()
    kind = default if device is None else device.type
    changes = []
    with ExitStack() as patches:
        if kind != default:
            patches.enter_context(patch("device", device_utils, DEVICE=kind))
            changes.append(f"MMEngine's device is {kind} in place of {default}")
            # The logger, the optimisers and the samplers ask these, and not get_device().
            flag = f"IS_{default.upper()}_AVAILABLE"
            if hasattr(device_utils, flag):
                patches.enter_context(patch("device", device_utils, **{flag: False}))
        if kind != "cuda" and torch.cuda.is_available():
            patches.enter_context(patch("device", torch.cuda, is_available=lambda: False))
            changes.append("torch.cuda.is_available() is False")
        if device is not None and device.index is not None:
            module = torch.get_device_module(device)
            if module.device_count() > 1:
                patches.enter_context(module.device(device.index))
        if patches.enter_context(indexing_on(kind)):
            changes.append(f"InstanceData takes indices on {kind}")
        if kind not in ("cpu", "cuda"):
            # A checkpoint's history of losses is in float64, which the device may lack.
            resume = partialmethod(Runner.resume, map_location="cpu")
            patches.enter_context(patch("resume_on_cpu", Runner, resume=resume))
            changes.append("Runner.resume reads to the CPU")
        meanwhile = f" Until it ends, {'; '.join(changes)}." if changes else ""
        yield f"The run is on {device or default}.{meanwhile}"


@contextmanager
def indexing_on(kind: str) -> Iterator[bool]:
    """Let ``InstanceData`` take index tensors of a kind of device, and yield if that took a patch.

    It tests for classes such as ``torch.cuda.LongTensor``, which MPS and XPU do not have.
    """
    if kind == "cpu" or kind in MMENGINE_ACCELERATORS:
        yield False
        return
    index = instance_data.IndexType | _LongTensor | _BoolTensor
    mask = instance_data.BoolTypeTensor | _BoolTensor
    with patch("index_types", instance_data, IndexType=index, BoolTypeTensor=mask):
        yield True


def active_accelerator() -> Any:
    """The module, such as ``torch.cuda``, of MMEngine's device, if that is in use and no CPU."""
    module = None if get_device() == "cpu" else getattr(torch, get_device(), None)
    # torch.mps has nothing to initialise.
    return module if getattr(module, "is_initialized", lambda: True)() else None


class _OfDtype(type):
    dtype: torch.dtype

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == cls.dtype


class _LongTensor(metaclass=_OfDtype):
    dtype = torch.long


class _BoolTensor(metaclass=_OfDtype):
    dtype = torch.bool
