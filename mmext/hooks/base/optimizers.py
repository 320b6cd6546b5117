"""Wrapping methods of MMEngine's optimiser wrappers, which call no hook between their stages."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from mmengine.optim import OptimWrapperDict

from mmext.compat.patching import patch


def each_wrapper(wrapper: Any) -> list[Any]:
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def scales_loss(wrapper: Any) -> bool:
    scaler = getattr(wrapper, "loss_scaler", None)
    return scaler is not None and bool(scaler.is_enabled())


def wrap_method(
    wrapper: Any,
    name: str,
    *,
    before: Callable[..., None] | None = None,
    after: Callable[..., None] | None = None,
) -> ExitStack:
    """Call ``before`` and ``after`` with the arguments of the method ``name``, until closed.

    Keep the patch for the whole run, since each change would make a compiled step compile
    again. torch.compile traces the method, and neither callback.
    """
    method = getattr(wrapper, name)
    first = torch.compiler.disable(before) if before else None
    last = torch.compiler.disable(after) if after else None

    @functools.wraps(method)  # MMEngine's schedulers look for a mark that they left on `step`.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if first:
            first(*args, **kwargs)
        result = method(*args, **kwargs)
        if last:
            last(*args, **kwargs)
        return result

    return patch("optimizer_stages", wrapper, **{name: wrapped})
