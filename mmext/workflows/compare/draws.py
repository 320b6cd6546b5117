"""Random numbers that depend on neither the device nor the precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LIKE = (torch.rand_like, torch.randn_like, torch.randint_like)
_DRAWS = (torch.rand, torch.randn, torch.randint, torch.randperm)


class SameDraws(TorchFunctionMode):
    """Draws on the CPU and in float32, since each device and type has a sequence of its own."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and not (kwargs.get("generator") or kwargs.get("out") is not None):
            dtype = kwargs.get("dtype")
            drawn_as = torch.float32 if func in (torch.rand, torch.randn) else dtype
            drawn = func(*args, **{**kwargs, "device": "cpu", "dtype": drawn_as})
            return drawn.to(kwargs.get("device"), dtype)
        if func in _LIKE and args:
            drawn = func(torch.empty(args[0].shape), *args[1:], **_without_type(kwargs))
            return drawn.to(
                kwargs.get("device", args[0].device), kwargs.get("dtype", args[0].dtype)
            )
        if func is F.dropout and kwargs["training"]:
            mask = func(torch.ones(args[0].shape), kwargs["p"]).to(args[0])
            return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask
        return func(*args, **kwargs)


def _without_type(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key not in ("device", "dtype")}
