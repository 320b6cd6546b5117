"""Running a model in the middle of its training, and leaving no trace."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from mmext.compat.torch_versions import force_eager
from mmext.ops.runtime.observers import unobserved

from .random_state import RandomState


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Put back the generators of Python, NumPy, torch and the current GPU after the block."""
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


@contextmanager
def attributes_kept(model: torch.nn.Module) -> Iterator[None]:
    """Put back each module's attributes after the block.

    Meanwhile a module has copies of its lists, dicts, sets and plain tensors, such as Dynamic
    R-CNN's history of IoUs, since it may change them in place. Modules that share one, as DDQ's
    share a dict, share its copy.
    """
    states = [(vars(module), dict(vars(module))) for module in model.modules()]
    copies: dict[int, Any] = {}
    try:
        for state, earlier in states:
            for name, value in earlier.items():
                if type(value) in (list, dict, set):
                    state[name] = copies.setdefault(id(value), value.copy())
                elif type(value) is Tensor and not value.requires_grad:
                    state[name] = copies.setdefault(id(value), value.clone())
        yield
    finally:
        for state, earlier in states:
            restore_dict(state, earlier)


@contextmanager
def tensors_replaced(model: torch.nn.Module, twins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """As :func:`attributes_kept`, and meanwhile these twins stand for parameters and buffers."""
    with attributes_kept(model), ExitStack() as undo:
        for module in model.modules():
            tensors: Any
            for tensors in (module._parameters, module._buffers):
                # Entry by entry, since TorchScript keeps them in C++.
                for name, tensor in list(tensors.items()):
                    undo.callback(tensors.__setitem__, name, tensor)
                    tensors[name] = twins.get(tensor, tensor)
        yield


def restore_dict(entries: dict[str, Any], earlier: dict[str, Any]) -> None:
    """Make a dict what it was, in place."""
    for name in entries.keys() - earlier.keys():
        del entries[name]
    entries.update(earlier)


@contextmanager
def inference(model: torch.nn.Module) -> Iterator[None]:
    """Evaluate in this block: eagerly, with no gradient, unseen by the operator hooks."""
    modes = [(module, module.training) for module in model.modules()]
    learning = [(weight, weight.requires_grad) for weight in model.parameters()]
    was_training = model.training
    try:
        # Some modules prepare in train(), so it is called. Others stay in training mode there.
        model.eval()
        for module, _ in modes:
            module.training = False
        # Not inference_mode: training could not use a tensor that a module cached meanwhile.
        with torch.no_grad(), force_eager(), unobserved():
            yield
    finally:
        model.train(was_training)
        # A backbone's train() also freezes stages, which a user's hook may have thawed.
        for module, training in modes:
            module.training = training
        for weight, requires_grad in learning:
            weight.requires_grad_(requires_grad)
