"""Agreeing among the processes of a training run. Every rank must make the same calls."""

import torch
from mmengine.dist import all_gather_object, all_reduce, is_distributed


def first_message(message: str | None) -> str | None:
    """The message of the lowest rank that has one."""
    return next((text for text in all_gather_object(message) if text is not None), None)


def on_any_rank(flag: bool) -> bool:
    """Whether some rank's ``flag`` is set. It is cheap enough for every step."""
    if not is_distributed():
        return flag
    flags = torch.tensor([int(flag)])
    all_reduce(flags, op="max")
    return bool(flags)
