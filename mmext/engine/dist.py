"""Agreeing among the processes of a training run. Every rank must make the same calls."""

from typing import cast

import torch
from mmengine.dist import all_gather_object, all_reduce, get_comm_device, is_distributed
from mmengine.model import is_model_wrapper
from torch import Tensor


def first_message(message: str | None) -> str | None:
    """The message of the lowest rank that has one."""
    return next((text for text in all_gather_object(message) if text is not None), None)


def largest_of_ranks(values: Tensor) -> list[float]:
    """Each element's maximum over the ranks. The host waits for a GPU once."""
    if is_distributed():
        values = values.to(get_comm_device())  # Or all_reduce would copy there and back.
        all_reduce(values, op="max")
    return values.tolist()


def on_any_rank(flag: bool) -> bool:
    """Whether some rank's ``flag`` is set."""
    return bool(largest_of_ranks(torch.tensor([int(flag)]))[0])


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside a wrapper such as DDP."""
    return cast(torch.nn.Module, model.module) if is_model_wrapper(model) else model
