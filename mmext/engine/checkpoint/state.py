"""The state of each rank that MMEngine does not save: generators, gradients and buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import broadcast, get_rank, get_world_size
from mmengine.runner import Runner
from torch import distributed

from ..dist import unwrapped
from ..random_state import RandomState

#: The checkpoint's entry, and the version of what is in it.
KEY = "mmext_run"
VERSION = 1

# MMEngine's and MMDetection's hooks that average the processes' buffers for validation.
_AVERAGING_HOOKS = ("SyncBuffersHook", "SyncNormHook")


def gather_ranks(runner: Runner) -> list[dict[str, Any]]:
    """Give the first rank every rank's state, and the others nothing. All must call it."""
    model = unwrapped(runner.model)
    own = {
        "random": RandomState().state_dict(),
        "threads": torch.get_num_threads(),
        # Gradients are left between iterations only while they accumulate.
        "gradients": {
            name: weight.grad.cpu()
            for name, weight in model.named_parameters()
            if weight.grad is not None and weight.grad.any()
        },
        # Rank 0's buffers are in the checkpoint's state_dict.
        "buffers": {name: b.cpu() for name, b in _buffers(model).items()} if get_rank() else {},
    }
    if get_world_size() == 1:
        return [own]
    ranks: list[Any] = [None] * get_world_size() if get_rank() == 0 else []
    distributed.gather_object(own, ranks or None)
    first = _buffers(model)
    for rank in ranks:
        rank["buffers"] = {
            name: buffer
            for name, buffer in rank["buffers"].items()
            if name in first and not torch.equal(buffer, first[name].cpu())
        }
    return ranks


def restore_rank(runner: Runner, ranks: list[Mapping[str, Any]]) -> None:
    """Give this process its part of what :func:`gather_ranks` returned."""
    if len(ranks) != get_world_size():
        warn_of_drift(runner, f"it ran on {len(ranks)} process(es), and now on {get_world_size()}")
        return
    own, model = ranks[get_rank()], unwrapped(runner.model)
    if own["threads"] != (threads := torch.get_num_threads()):
        warn_of_drift(runner, f"it ran on {own['threads']} thread(s), and now on {threads}")
    if len(ranks) > 2:
        # DDP regroups the gradients after a run's first step, and the groups decide the order.
        warn_of_drift(runner, "over two processes may add up its first gradients in another order")
    RandomState.from_state_dict(own["random"]).restore()
    for name, weight in model.named_parameters():
        if name in own["gradients"] and weight.requires_grad:
            weight.grad = torch.empty_like(weight).copy_(own["gradients"][name])
    _assign(model, own["buffers"])


def warn_of_drift(runner: Runner, reason: str) -> None:
    """Log why this resumed run will not be exact."""
    runner.logger.warning(
        f"The run goes on, but will not reach the very weights of an unbroken one: {reason}."
    )


@contextmanager
def buffers_of_first_rank(runner: Runner) -> Iterator[None]:
    """Give every rank the batch-norm statistics of rank 0, which a checkpoint holds, in a block."""
    kinds = {kind.__name__ for hook in runner.hooks for kind in type(hook).__mro__}
    if get_world_size() == 1 or kinds.intersection(_AVERAGING_HOOKS):
        yield
        return
    model = unwrapped(runner.model)
    own = {name: buffer.clone() for name, buffer in _buffers(model).items()}
    first = {name: b.clone(memory_format=torch.contiguous_format) for name, b in own.items()}
    for buffer in first.values():
        broadcast(buffer)
    _assign(model, first)
    try:
        yield
    finally:
        _assign(model, own)


def _buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    stored = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


@torch.no_grad()
def _assign(model: torch.nn.Module, buffers: Mapping[str, torch.Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if name in buffers and not torch.equal(buffer, value := buffers[name].to(buffer.device)):
            buffer.copy_(value)
