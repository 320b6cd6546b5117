"""Running a training step once more, on one rank alone, and leaving no trace of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mmext.compat.patching import patch
from mmext.compat.torch_versions import force_eager
from mmext.engine.eval_context import random_state_kept

from ..base.optimizers import each_wrapper


@contextmanager
def rehearsing(
    model: torch.nn.Module, optim_wrapper: Any, backward: Callable[..., None]
) -> Iterator[None]:
    """In this block a step calls ``backward`` in place of the wrapper's, and updates nothing.

    The model's weights are stand-ins that share their memory and start with no gradient.
    Afterwards the weights, the modules' buffers and attributes, and the random generators are as
    before.
    """
    with ExitStack() as undo:
        undo.enter_context(random_state_kept())
        # DDP would count a gradient that reached a real weight as part of its next step.
        stand_ins = {weight: _stand_in(weight) for weight in model.parameters()}
        for module in model.modules():
            undo.callback(_put_back, vars(module), dict(vars(module)))
            undo.callback(_put_back, module._buffers, dict(module._buffers))
            weights = module._parameters
            undo.callback(_put_back, weights, dict(weights))
            weights.update({name: stand_ins[w] for name, w in weights.items() if w is not None})
        for buffer in model.buffers():
            undo.callback(_refill, buffer, buffer.detach().clone())
        for weight in stand_ins:  # A model may hold its weights elsewhere too.
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        for wrapper in each_wrapper(optim_wrapper):
            undo.callback(_put_back, vars(wrapper), dict(vars(wrapper)))
            undo.enter_context(
                patch("dry_run", wrapper, backward=backward, step=_nothing, zero_grad=_nothing)
            )
        # SyncBatchNorm, MMEngine and MMDetection all ask this before a collective.
        undo.enter_context(patch("single_process", torch.distributed, is_initialized=lambda: False))
        undo.enter_context(force_eager())
        yield


def _stand_in(weight: Parameter) -> Parameter:
    twin = Parameter(weight.detach(), weight.requires_grad)
    vars(twin).update(vars(weight))
    if weight.requires_grad:
        for hook in (weight._backward_hooks or {}).values():  # They may make or mend a NaN.
            twin.register_hook(hook)
    return twin


def _put_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update(before)


def _refill(buffer: Tensor, before: Tensor) -> None:
    if not torch.equal(buffer, before):
        buffer.detach().copy_(before)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
