"""Mixed precision on a CPU, MPS or XPU, where MMEngine's ``AmpOptimWrapper`` refuses to start."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper

from mmext.compat.float32_boxes import keep_boxes_in_float32
from mmext.compat.mmengine_patches.devices import MMENGINE_ACCELERATORS
from mmext.utils import UserError


class BFloat16OptimWrapper(OptimWrapper):
    """Runs the forward pass under bfloat16 autocast.

    bfloat16 has the exponent range of float32, so the loss needs no scaling. Boxes, losses and
    RoI pooling stay in float32. The arguments are those of MMEngine's ``OptimWrapper``.
    """

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        """The context of a forward pass.

        Args:
            model: The model that is being trained.

        Yields:
            Nothing, with autocast on.
        """
        keep_boxes_in_float32(model)
        with super().optim_context(model), torch.autocast(get_device(), dtype=torch.bfloat16):
            yield


# Saved configs hold this path, which every release resolves.
WRAPPER_TYPE = "mmext.compat.cpu_amp.BFloat16OptimWrapper"


def adapt_amp_to_cpu(cfg: Config) -> None:
    """Where the config's ``AmpOptimWrapper`` cannot run, replace it by one for bfloat16."""
    wrapper: dict[str, Any] = cfg.get("optim_wrapper") or {}
    wants_amp = wrapper.get("type") in ("AmpOptimWrapper", AmpOptimWrapper)
    if not wants_amp or get_device() in ("dipu", *MMENGINE_ACCELERATORS):
        return
    dtype = wrapper.pop("dtype", None)
    if dtype not in (None, "bfloat16", torch.bfloat16):
        place = "a CPU" if get_device() == "cpu" else get_device()
        raise UserError(
            f"Mixed precision on {place} is bfloat16, but optim_wrapper.dtype is {dtype}. "
            "Remove that setting, or pass --cfg-options optim_wrapper.dtype=bfloat16."
        )
    wrapper.pop("loss_scale", None)
    wrapper["type"] = WRAPPER_TYPE


def warn_of_slow_bfloat16(cfg: Config, logger: logging.Logger) -> None:
    """Warn if the adapted config trains in bfloat16 on a CPU that has to emulate it."""
    wrapper = cfg.get("optim_wrapper") or {}
    if get_device() == "cpu" and wrapper.get("type") == WRAPPER_TYPE and not native_bfloat16():
        logger.warning(
            "This CPU has no bfloat16 instructions, so mixed precision can be several times "
            "slower than float32. Leave out --amp, or the config's AmpOptimWrapper."
        )


def native_bfloat16() -> bool:
    """Whether this CPU has bfloat16 instructions."""
    if hasattr(torch.cpu, "get_capabilities"):
        found = torch.cpu.get_capabilities()
        return any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
    # An older torch can only tell for x86.
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())
