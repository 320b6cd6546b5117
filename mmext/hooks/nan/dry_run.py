"""A dry run of a training step: on one rank alone, and with no side effects."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mmext.compat.patching import patch
from mmext.compat.torch_versions import force_eager
from mmext.engine.eval_context import random_state_kept, restore_dict, tensors_replaced

from ..base.optimizers import each_wrapper


@contextmanager
def dry_run_step(
    model: torch.nn.Module, optim_wrapper: Any, backward: Callable[..., None]
) -> Iterator[None]:
    """In this block a step calls ``backward`` in place of the wrapper's, and updates nothing.

    The model's parameters are replaced by aliases that share their memory and start with no
    gradient. Afterwards the weights, the modules' buffers and attributes, and the random generators
    are as before.
    """
    with ExitStack() as undo:
        undo.enter_context(random_state_kept())
        # DDP would count a gradient that reached a real weight as part of its next step.
        aliases: dict[Tensor, Tensor] = {w: _detached_alias(w) for w in model.parameters()}
        undo.enter_context(tensors_replaced(model, aliases))
        for buffer in model.buffers():
            undo.callback(_restore_buffer, buffer, buffer.detach().clone())
        for weight in aliases:  # A model may hold its weights elsewhere too.
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        for wrapper in each_wrapper(optim_wrapper):
            undo.callback(restore_dict, vars(wrapper), dict(vars(wrapper)))
            undo.enter_context(
                patch("dry_run", wrapper, backward=backward, step=_noop, zero_grad=_noop)
            )
        # SyncBatchNorm, MMEngine and MMDetection all ask this before a collective.
        undo.enter_context(patch("single_process", torch.distributed, is_initialized=lambda: False))
        undo.enter_context(force_eager())
        yield


def _detached_alias(weight: Parameter) -> Parameter:
    twin = Parameter(weight.detach(), weight.requires_grad)
    vars(twin).update(vars(weight))
    if weight.requires_grad:
        for hook in (weight._backward_hooks or {}).values():  # They may make or remove a NaN.
            twin.register_hook(hook)
    return twin


def _restore_buffer(buffer: Tensor, before: Tensor) -> None:
    if not torch.equal(buffer, before):
        buffer.detach().copy_(before)


def _noop(*args: Any, **kwargs: Any) -> None:
    pass
