"""Mixed precision on a CPU, where MMEngine's ``AmpOptimWrapper`` refuses to start."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper

from mmext.utils import UserError


class BFloat16OptimWrapper(OptimWrapper):
    """Runs the forward pass under bfloat16 autocast.

    bfloat16 has the exponent range of float32, so the loss needs no scaling.
    """

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(get_device(), dtype=torch.bfloat16):
            yield


def adapt_amp_to_cpu(cfg: Config) -> None:
    """With no accelerator, replace the config's ``AmpOptimWrapper`` by one for bfloat16."""
    wrapper: dict[str, Any] = cfg.get("optim_wrapper") or {}
    if get_device() != "cpu" or wrapper.get("type") not in ("AmpOptimWrapper", AmpOptimWrapper):
        return
    dtype = wrapper.pop("dtype", None)
    if dtype not in (None, "bfloat16", torch.bfloat16):
        raise UserError(
            f"Mixed precision on a CPU is bfloat16, but optim_wrapper.dtype is {dtype}. "
            "Remove that setting, or pass --cfg-options optim_wrapper.dtype=bfloat16."
        )
    wrapper.pop("loss_scale", None)
    # A registry also takes an import path, and a string keeps the saved config readable.
    wrapper["type"] = f"{__name__}.{BFloat16OptimWrapper.__name__}"
